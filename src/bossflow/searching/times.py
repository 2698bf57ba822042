"""Choosing when to call the model, from the recording's Gram matrices alone."""

import numpy as np

from bossflow import schedules
from bossflow.plan import Plan
from bossflow.reference import Recording
from bossflow.schedules import Array
from bossflow.searching.bellman import cheapest_paths, jump_costs

ATTEMPTS = ((0.7, 0.5), (0.7, 0.0), (1.0, 0.5), (1.0, 0.0))  # the gain's power, and how late to start


def candidate_times(recording: Recording) -> Array:
    """The recording's grid, cut finer by interpolation."""
    intervals = recording.solver.steps
    return schedules.resampled(recording.grid, intervals * max(2, round(96 / intervals)))


def bellman_times(recording: Recording, most: int) -> dict[int, Array]:
    """The paper's schedules for every K up to `most`, on this recording in place of the paper's."""
    grid = candidate_times(recording)
    costs = jump_costs(recording.gram.sum(0), grid, *recording.rows(grid))
    return {steps: grid[path] for steps, path in cheapest_paths(costs, most).items()}


def fitted_times(recording: Recording, most: int, power: float) -> dict[int, Array]:
    """Schedules for the fitted solver, for every K up to `most`.

    This is Bellman's recursion with a better predictor than Euler's: a jump costs what least squares on x_0 and the
    velocities so far leaves of the next state, each ring weighted by its gain to some `power`. The cost depends on
    the whole path, so this is a beam search, with one path kept for each time.
    """
    grid = candidate_times(recording)
    n, gain = len(grid), recording.gain(grid) ** power
    rows = np.concatenate(recording.rows(grid))  # n states, then n velocities
    products = rows @ recording.gram @ rows.T
    squares = products.diagonal(axis1=1, axis2=2)
    # factors[path, ring] is a partial Cholesky factor of `products`, pivoted on what the path has seen.
    factors = (products[:, 0] / np.sqrt(squares[:, :1].clip(min=1e-30)))[None, :, None]
    left = squares - factors[:, :, 0] ** 2
    paths, totals, best = np.zeros((1, 1), dtype=int), np.zeros(1), {}
    for steps in range(1, most + 1):
        beam, pivots = np.arange(len(paths)), n + paths[:, -1]
        column = products[:, pivots].swapaxes(0, 1) - (factors[beam, :, None, :, pivots] @ factors)[:, :, 0]
        norms = left[beam, :, pivots].clip(min=0) + 1e-10 * squares[:, pivots].T + 1e-30
        column /= np.sqrt(norms)[..., None]
        factors, left = np.concatenate([factors, column[:, :, None]], 2), left - column**2
        costs = totals[:, None] + (left[..., :n].clip(min=0) * gain).sum(1)
        costs[np.arange(n) <= paths[:, -1:]] = np.inf
        best[steps] = grid[[*paths[costs[:, -1].argmin()], n - 1]]
        ends = np.arange(steps, n - 1)
        parents = costs[:, ends].argmin(0)
        paths, totals = np.c_[paths[parents], ends], costs[parents, ends]
        factors, left = factors[parents], left[parents]
    return best


def schedules_to_try(recording: Recording, steps: list[int]) -> dict[int, list[Array]]:
    """For each K, schedules in the order in which they deserve a fit. Only real calls can tell them apart.

    They differ in two ways. Later steps repair part of an early error, so a gain may count for less than in full.
    And a call at pure noise tells little, so it may pay to show the model the noise at a later time: half-way to the
    schedule of K+1 calls without its first.
    """
    times = {power: fitted_times(recording, max(steps) + 1, power) for power in {power for power, _ in ATTEMPTS}}
    return {
        k: [(1 - late) * times[power][k] + late * times[power][k + 1][1:] for power, late in ATTEMPTS] for k in steps
    }


def predicted_error(recording: Recording, plan: Plan) -> float:
    """A one-band plan's endpoint error, guessed without a model call, to choose which rivals to run.

    Off the recorded path, the velocity changes by its mean slope, which is its regression on the state in each ring.
    """
    states, velocities = recording.rows(np.array(plan.sigmas))
    slopes = ((states @ recording.gram) * velocities).sum(-1) / recording.energy(states).clip(min=1e-30)
    scale = recording.draws.flow.convention.scale
    history = np.zeros((len(slopes), plan.steps + 1, states.shape[1]))
    history[:, 0, 0] = scale(plan.sigmas[0]) / scale(recording.grid[0])
    x = history[:, 0]
    for k, row in enumerate(plan.table[:, 0].numpy()):
        history[:, k + 1] = velocities[k] + slopes[:, k, None] * (x - states[k])
        x = row @ history
    return float(np.einsum("bi,bij,bj->", x - states[-1], recording.gram, x - states[-1]))
