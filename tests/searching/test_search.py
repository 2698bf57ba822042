from dataclasses import replace

import pytest
import torch
from problems import Counted, error, flow_of, gaussian_velocity, mixture_velocity

import bossflow
from bossflow import BossflowError, schedules, solvers
from bossflow.draws import PROBE_CALLS, condition_pool
from bossflow.stock import stock_plans


def test_a_linear_flow_is_solved_in_one_call():
    flow = flow_of(lambda x, t: gaussian_velocity(x, t, mean=0.0))
    z = torch.randn(4, 6)
    assert torch.allclose(bossflow.sample(flow, bossflow.search(flow, 1), noise=z), 0.4 * z, atol=5e-3)


def test_channels_of_different_scales_get_their_own_weights():
    spreads = torch.tensor([[2.0], [0.2]])
    flow, z = flow_of(lambda x, t: gaussian_velocity(x, t, 0.0, spreads), (2, 64)), torch.randn(4, 2, 64)
    assert (bossflow.sample(flow, bossflow.search(flow, 1), noise=z) - spreads * z).square().mean() < 1e-3


def test_the_plan_beats_every_stock_solver_on_new_noise():
    flow = flow_of(shape=(64,))
    seeds = range(4)
    assert error(flow, bossflow.search(flow, 4), seeds=seeds) < min(
        error(flow, plan, seeds=seeds) for plan in stock_plans(flow.convention, 4)[::3]
    )


@pytest.mark.parametrize("steps", [1, 4, 6, 10])
def test_a_search_keeps_to_its_stated_cost(steps):
    model = Counted()
    plan = bossflow.search(flow_of(model), steps)
    assert len(model.sigmas) <= plan.provenance["calls"] <= 2500
    assert plan.provenance["search_calls"] <= 1500
    assert min(model.sigmas) > 0


@pytest.mark.parametrize("method", ["auto", "bellman"])
@pytest.mark.parametrize("budget", [400, 500, 5000])
def test_a_budget_is_kept_and_used(budget, method):
    model = Counted()
    bossflow.search(flow_of(model), [3, 6], budget=budget, method=method)
    assert 0.7 * budget < len(model.sigmas) <= budget


def test_a_rival_that_wins_is_returned_and_the_user_is_told(caplog):
    flow = flow_of()
    fine = solvers.adams(schedules.uniform(8), 2, corrector=True).but(name="The maker's")
    plan = bossflow.search(replace(flow, own_solver=lambda steps: fine), 8, samples=1)
    errors = plan.provenance["validation"]["errors"]
    assert errors[plan.name] == min(errors.values()) < errors["Fitted"]
    assert "beat the fitted solver" in caplog.text


def test_the_references_own_error_is_measured():
    flow = flow_of(shape=(200,))
    plan = bossflow.search(flow, 2, grid=schedules.uniform(6))
    actual = error(flow, solvers.adams(schedules.uniform(6), 2, corrector=True))
    assert plan.provenance["validation"]["reference_error"] == pytest.approx(actual, rel=0.6)


def test_a_cache_makes_a_rerun_free_and_another_k_cheap(tmp_path):
    model = Counted()
    first = bossflow.search(flow_of(model), 4, cache=tmp_path)
    model.sigmas.clear()
    assert bossflow.search(flow_of(model), 4, cache=tmp_path) == first
    assert len(model.sigmas) == PROBE_CALLS
    second = bossflow.search(flow_of(model), 5, cache=tmp_path)
    assert len(model.sigmas) < second.provenance["calls"] - 32 * 24
    assert bossflow.search(flow_of(Counted()), [4, 5]) == {4: first, 5: second}


@pytest.mark.parametrize("change", [{"scale": 1.001}, {"conditions": [1.0, 2.0, 4.0]}])
def test_a_cache_is_never_stale(tmp_path, change):
    def flow(scale=1.0, conditions=(1.0, 2.0, 3.0)):
        return flow_of(lambda x, t, c: mixture_velocity(x, t, scale) + torch.tensor(c)[:, None], conditions=conditions)

    bossflow.search(flow(), 2, cache=tmp_path)
    assert bossflow.search(flow(**change), 2, cache=tmp_path) == bossflow.search(flow(**change), 2)


def test_the_batch_size_does_not_change_the_plan():
    small, large = (bossflow.search(flow_of(shape=(2, 16), batch_size=size), 3) for size in (3, 64))
    assert small.sigmas == pytest.approx(large.sigmas, abs=1e-5)
    assert torch.allclose(small.table, large.table, atol=1e-3)


def test_prompts_are_held_out_and_class_labels_are_not():
    prompts = [str(i) for i in range(20)]
    pools = [condition_pool(prompts, split) for split in ("fit", "validation", "test")]
    assert all(pools)
    assert sorted(index for pool in pools for index in pool) == list(range(20))
    assert sorted(condition_pool(torch.arange(20), "test")) == list(range(20))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"steps": 0}, "steps must be"),
        ({"steps": 2.5}, "steps must be"),
        ({"steps": 10**9}, "from 1 to 100"),
        ({"steps": []}, "empty"),
        ({"steps": 4, "method": "best"}, "method must be"),
        ({"steps": 4, "grid": 3}, "do not fit"),
        ({"steps": 4, "samples": 0}, "samples must be"),
        ({"steps": 4, "budget": 20}, "too small"),
        ({"steps": 4, "noise": torch.zeros(3, 2)}, "noise must be"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(BossflowError, match=cause):
        bossflow.search(flow_of(), **arguments)
