"""Each hard case gives a plan no worse than uniform Euler, on noise that it never saw, or names the cause."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import Trainable, error, flow_of, mixture_velocity, uniform, wide

import bossflow
from bossflow import BossflowError


def check(flow, steps, floor=1e-10, **options):
    plan = bossflow.search(flow, steps, **options)
    assert plan.steps == steps
    assert error(flow, plan) <= 1.001 * error(flow, uniform(steps, flow.convention.start)) + floor


@pytest.mark.parametrize("steps", range(1, 13))
def test_every_k_up_to_the_grids_size(steps):
    check(flow_of(shape=(32,)), steps, grid=12)


@pytest.mark.parametrize("velocity", [lambda x, t: torch.ones_like(x), lambda x, t: 0 * x, lambda x, t: x / wide(t, x)])
@pytest.mark.parametrize("steps", [1, 5])
def test_a_perfectly_straight_flow(velocity, steps):
    check(flow_of(velocity, (2, 5)), steps)


def test_a_velocity_that_is_infinite_at_the_data():
    check(flow_of(lambda x, t: mixture_velocity(x, t) + 0.1 / wide(t, x).sqrt()), 5)


def test_a_velocity_that_is_infinite_at_the_noise():
    def velocity(x, t):
        return mixture_velocity(x, t) + 0.1 / (1 - wide(t, x)).sqrt()

    with pytest.raises(BossflowError, match=r"start=0\.999"):
        bossflow.search(flow_of(velocity), 5)
    check(flow_of(velocity, start=0.999), 5)


@settings(max_examples=12)
@given(st.sampled_from([1e-4, 1e-2, 1e2, 1e4]), st.integers(1, 8))
def test_data_of_any_scale(scale, steps):
    check(flow_of(partial(mixture_velocity, scale=scale), (32,)), steps, floor=0)


@settings(max_examples=12)
@given(st.lists(st.sampled_from([1, 1, 2, 3, 7]), min_size=1, max_size=4), st.sampled_from([1, 2, None]))
def test_odd_shapes_and_very_few_samples(shape, samples):
    check(flow_of(shape=shape), 3, samples=samples)


def test_float16_overflow_is_named():
    with pytest.raises(BossflowError, match="float16 may have overflowed"):
        bossflow.search(flow_of(lambda x, t: 300 * x * 300, dtype=torch.float16), 4)


def test_a_stochastic_model_is_named():
    with pytest.raises(BossflowError, match="stochastic"):
        bossflow.search(flow_of(lambda x, t: x + 0.01 * torch.randn_like(x)), 4)


def test_a_model_left_in_training_mode_is_evaluated_and_given_back():
    model = Trainable().train()
    assert bossflow.search(flow_of(model, (2,)), 3) == bossflow.search(flow_of(Trainable().eval(), (2,)), 3)
    assert all(layer.training for layer in model.modules())


def test_a_model_that_writes_into_its_input():
    plan = bossflow.search(flow_of(lambda x, t: x.copy_(mixture_velocity(x, t))), 3)
    assert plan.weights == bossflow.search(flow_of(), 3).weights
