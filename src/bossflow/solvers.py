"""The classical solvers as plans. A row holds weights on [x_0, v_0, …, v_{K−1}]."""

from collections.abc import Iterable

import numpy as np

from bossflow import schedules
from bossflow.errors import whole_number
from bossflow.plan import MAX_STEPS, Plan
from bossflow.schedules import Array


def _polynomial(grid: Array, last: int, order: int, origin: float, sigma: float) -> tuple[Array, Array]:
    """Through the `order` velocities up to `last`: rows for its integral from `origin` to `sigma`, and its value."""
    nodes = np.arange(max(last - order + 1, 0), last + 1)
    powers, unit = np.arange(len(nodes)), (grid[nodes[0]] - grid[last]) or 1.0
    inverse = np.linalg.inv(((grid[nodes, None] - origin) / unit) ** powers)
    monomials = ((sigma - origin) / unit) ** powers
    rows = np.zeros((2, len(grid)))
    rows[:, nodes + 1] = np.stack([(sigma - origin) * monomials / (powers + 1), monomials]) @ inverse
    return rows[0], rows[1]


def _steps(grid: Array, order: int, ahead: int) -> Array:
    """The row that each interval adds. With `ahead` = 1 it also uses the velocity at the interval's end."""
    return np.stack(
        [_polynomial(grid, k + ahead, order + ahead, grid[k], grid[k + 1])[0] for k in range(len(grid) - 1 - ahead)]
    )


def _corrected(grid: Array, order: int) -> Array:
    """Rows of the Adams–Moulton states at the times of the calls."""
    rows = np.eye(1, len(grid))
    return np.concatenate([rows, _steps(grid, order, 1)]).cumsum(0) if len(grid) > 2 else rows


def adams(sigmas: Iterable[float], order: int = 2, *, corrector: bool = False) -> Plan:
    """Adams–Bashforth. The `corrector` revises each step with the next call, which adds an order for free."""
    grid = schedules.checked(sigmas)
    whole_number("The number of steps", len(grid) - 1, most=MAX_STEPS)
    steps = _steps(grid, whole_number("order", order, most=4), 0)
    table = steps + _corrected(grid, order) if corrector else steps.cumsum(0) + np.eye(1, len(grid))
    return Plan.of_table(f"Adams-{order}", grid, table)


def adams_dense(grid: Array, order: int, sigmas: Array) -> tuple[Array, Array]:
    """Rows for the state and the velocity at any `sigmas`, from a run of `adams(grid, order, corrector=True)`."""
    corrected, final = _corrected(grid, order), len(grid) - 2
    states, velocities = np.zeros((2, len(sigmas), len(grid)))
    for i, sigma in enumerate(sigmas):
        k = int(np.clip(np.searchsorted(-grid, -sigma, side="right") - 1, 0, final))
        step, velocities[i] = _polynomial(grid, k + (k < final), order + (k < final), grid[k], sigma)
        states[i] = corrected[k] + step
    return states, velocities


def euler(sigmas: Iterable[float]) -> Plan:
    return adams(sigmas, 1).but(name="Euler")


def is_euler(plan: Plan) -> bool:
    """Whether a stock Euler sampler at the plan's sigmas would do the same."""
    falls = (np.diff(plan.sigmas) < 0).all()
    return bool(falls) and plan.bands.count == 1 and np.allclose(plan.table, euler(plan.sigmas).table, atol=1e-5)


def heun(sigmas: Iterable[float], *, euler_last: bool = False) -> Plan:
    """Two calls a stage. A model is never called at σ = 0, so the last stage takes the midpoint rule, of the same
    order; with `euler_last` it takes one Euler call, which makes the count odd."""
    grid = schedules.checked(sigmas)
    calls = whole_number("The number of steps", 2 * (len(grid) - 1) - euler_last, most=MAX_STEPS)
    x, *v = np.eye(calls + 1)
    times, rows = [], []
    for stage, (sigma, h) in enumerate(zip(grid, np.diff(grid), strict=False)):
        k, reach = 2 * stage, 1.0 if sigma + h > 0 or euler_last else 0.5
        times.append(sigma)
        rows.append(x + reach * h * v[k])
        if k + 1 < calls:
            x = x + h * (v[k] + (v[k + 1] - v[k]) / (2 * reach))
            times.append(sigma + reach * h)
            rows.append(x)
    return Plan.of_table("Heun", [*times, 0.0], np.stack(rows))
