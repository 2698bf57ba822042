import subprocess
import sys

import pytest
import torch
from problems import MEAN, SPREAD, flow_of, gaussian_velocity, mixture_velocity, uniform

import bossflow
from bossflow import BossflowError


def test_a_sample_depends_on_its_seed_and_not_on_the_batch():
    together = bossflow.sample(flow_of(batch_size=5), uniform(3), seeds=range(7))
    assert torch.allclose(bossflow.sample(flow_of(batch_size=1), uniform(3), seeds=[6, 2]), together[[6, 2]])
    assert not torch.allclose(together[0], together[1])


@pytest.mark.parametrize("shape", [(1,), (2, 9), (3, 5, 4), (2, 3, 4, 5)])
def test_time_may_run_from_noise_at_zero(shape):
    flow = bossflow.from_callable(lambda x, t: -gaussian_velocity(x, 1 - t), shape, noise_at=0)
    z = torch.randn(3, *shape)
    assert torch.allclose(bossflow.sample(flow, uniform(500), noise=z), MEAN + SPREAD * z, atol=0.02)


@pytest.mark.parametrize("conditions", [torch.tensor([1.0, 2.0, 3.0]), [1.0, 2.0, 3.0]])
def test_conditions_follow_the_seed_unless_given(conditions):
    flow = flow_of(lambda x, t, c: x - torch.as_tensor(c)[:, None], (1,), conditions=conditions, batch_size=2)
    assert bossflow.sample(flow, uniform(1), seeds=[0, 2, 4]).flatten().tolist() == pytest.approx([1, 3, 2])
    given = bossflow.sample(flow, uniform(1), seeds=range(3), conditions=[7.0, 8.0, 9.0])
    assert given.flatten().tolist() == pytest.approx([7, 8, 9])


def test_a_model_that_writes_into_its_arguments_does_no_harm():
    z = torch.randn(2, 6)
    kept, flow = z.clone(), flow_of(lambda x, t: x.copy_(mixture_velocity(x, t)).add_(t.zero_()[:, None]))
    assert torch.equal(bossflow.sample(flow, uniform(4), noise=z), bossflow.sample(flow_of(), uniform(4), noise=kept))
    assert torch.equal(z, kept)


@pytest.mark.parametrize(
    ("velocity", "cause"),
    [
        (lambda x, t: x * float("nan"), "NaN or infinity"),
        (lambda x, t: x[:, :1], r"shape \(1, 1\)"),
        (lambda x, t: (x,), "returned a tuple"),
        (lambda x, t: torch.empty(2**60, dtype=torch.uint8), "Out of memory"),
    ],
)
def test_a_faulty_model_is_named(velocity, cause):
    with pytest.raises(BossflowError, match=cause):
        bossflow.sample(flow_of(velocity), uniform(2), seeds=[0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either noise"),
        ({"seeds": 3}, "list of seeds"),
        ({"seeds": []}, "empty"),
        ({"seeds": [-1]}, "A seed"),
        ({"noise": torch.zeros(6)}, r"shape \(batch, 6\)"),
        ({"noise": torch.full((1, 6), torch.nan)}, "NaN"),
        ({"seeds": [0], "conditions": [1]}, "takes no conditions"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(BossflowError, match=cause):
        bossflow.sample(flow_of(), uniform(2), **arguments)


def test_importing_stays_light():
    check = "import sys, bossflow.cli; assert 'torch' not in sys.modules; "
    check += "bossflow.search, bossflow.sample; assert not {'diffusers', 'transformers', 'matplotlib'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
