import numpy as np
import pytest
import torch
from problems import MEAN, SPREAD, Counted, flow_of, gaussian_velocity

import bossflow
from bossflow import schedules, solvers
from bossflow.evaluation.rivals import rk45

NOISE = torch.linspace(-2, 2, 6, dtype=torch.float64)[None]


def miss(plan):
    return (bossflow.sample(flow_of(gaussian_velocity), plan, noise=NOISE) - MEAN - SPREAD * NOISE).abs().max().item()


@pytest.mark.parametrize("warp", [1.0, 1.3])
@pytest.mark.parametrize(
    ("solver", "order"),
    [
        (solvers.euler, 1),
        (solvers.heun, 2),
        (lambda grid: solvers.heun(grid, euler_last=True), 2),
        (lambda grid: solvers.adams(grid, 2), 2),
        (lambda grid: solvers.adams(grid, 1, corrector=True), 2),
        (lambda grid: solvers.adams(grid, 2, corrector=True), 3),
    ],
)
def test_solver_converges_at_its_order(solver, order, warp):
    coarse, fine = (miss(solver(schedules.uniform(n) ** warp)) for n in (200, 400))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.35)


@pytest.mark.parametrize("order", [2, 3, 4])
def test_adams_is_exact_on_a_polynomial_once_it_has_started(order):
    grid = np.array([1, 0.9, 0.7, 0.6, 0.45, 0.2, 0])
    rows = solvers.adams(grid, order).table[:, 0].numpy()
    assert (rows[-1] - rows[-2])[1:] @ grid[:-1] ** (order - 1) == pytest.approx(-(0.2**order) / order)


@pytest.mark.parametrize("solver", [solvers.euler, solvers.heun, solvers.adams])
def test_a_step_is_one_call_and_none_is_at_zero(solver):
    model, plan = Counted(), solver(schedules.uniform(3))
    bossflow.sample(flow_of(model), plan, seeds=[0])
    assert model.sigmas == pytest.approx(plan.sigmas[:-1])
    assert min(model.sigmas) > 0


def test_rk45_reaches_the_exact_answer_and_counts_its_calls():
    model = Counted(gaussian_velocity)
    x, calls = rk45(flow_of(model), NOISE, None)
    assert torch.allclose(x, MEAN + SPREAD * NOISE, atol=1e-3)
    assert calls == len(model.sigmas)


@pytest.mark.parametrize("sigmas", [[1], [1, 0.5], [0.5, 1, 0], [1, 1, 0], [2, 0], [1, float("nan"), 0], ["a", 0]])
def test_a_bad_schedule_is_refused(sigmas):
    with pytest.raises(bossflow.BossflowError, match="schedule"):
        solvers.euler(sigmas)
