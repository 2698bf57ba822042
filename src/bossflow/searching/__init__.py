"""Finding a K-call plan for a flow."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor

from bossflow import reference, schedules, solvers
from bossflow.bands import Bands
from bossflow.draws import PROBE_CALLS, Draws, holds_out, open_draws
from bossflow.errors import BossflowError, one_of, whole_number
from bossflow.files import PathLike
from bossflow.flow import Flow
from bossflow.plan import MAX_STEPS, Plan
from bossflow.progress import log
from bossflow.reference import Recording
from bossflow.sampling import checked_noise
from bossflow.schedules import Array
from bossflow.searching.bellman import cheapest_paths, jump_costs
from bossflow.searching.budget import Effort, default_effort, within
from bossflow.searching.fit import bands_for, fit
from bossflow.searching.times import bellman_times, predicted_error, schedules_to_try
from bossflow.stock import family, stock_plans
from bossflow.trials import Arena, Trial

Method = Literal["auto", "bellman"]
MAX_FITTED_STEPS = 100
MAX_INTERVALS = MAX_STEPS // 2  # the reference is checked on twice as many
PAPER_SAMPLES = PAPER_INTERVALS = 100


@dataclass(frozen=True)
class Outcome:
    """One K's plan, and the validation that it won."""

    plan: Plan
    trials: list[Trial]
    arena: Arena
    floor: float
    recording: Recording


def checked_steps(steps: int | Iterable[int], method: Method) -> list[int]:
    one_of("method", method, Method)
    most = MAX_FITTED_STEPS if method == "auto" else MAX_INTERVALS
    wanted = [steps] if isinstance(steps, str) or not isinstance(steps, Iterable) else list(steps)
    if not wanted:
        raise BossflowError("steps is empty. Give a number of model calls, such as 6.")
    return sorted({whole_number("steps", k, most=most) for k in wanted})


def checked_sizes(samples: int | None, budget: int | None) -> tuple[int | None, int | None]:
    return (
        None if samples is None else whole_number("samples", samples),
        None if budget is None else whole_number("budget", budget),
    )


def _checked_grid(flow: Flow, grid: int | Sequence[float] | None, steps: int) -> tuple[int | None, Array | None]:
    """The number of intervals, and the grid itself if the user gave one."""
    if grid is None:
        return None, None
    sigmas = schedules.checked(grid) if isinstance(grid, Iterable) else None
    intervals = whole_number("grid", grid if sigmas is None else len(sigmas) - 1, most=MAX_INTERVALS)
    if steps > intervals:
        raise BossflowError(f"{steps} steps do not fit on a grid of {intervals} intervals. Raise grid.")
    if sigmas is not None and sigmas[0] > flow.convention.start + 1e-6:
        raise BossflowError(
            f"The grid starts at σ={sigmas[0]}, past this model's largest, {flow.convention.start:.6f}."
        )
    return intervals, sigmas


def _provenance(draws: Draws, method: Method, intervals: int, calls: int) -> dict[str, Any]:
    seed = draws.seed if draws.noise is None else None
    return {"method": method, "seed": seed, "trajectories": draws.count, "intervals": intervals, "calls": calls}


def bellman_plans(
    draws: Draws,
    steps: list[int],
    samples: int | None = None,
    grid: int | Sequence[float] | None = None,
    budget: int | None = None,
) -> dict[int, Plan]:
    """The paper's search: Euler trajectories on a uniform grid, and one table for every K."""
    flow = draws.flow
    intervals, sigmas = _checked_grid(flow, PAPER_INTERVALS if grid is None else grid, max(steps))
    assert intervals is not None
    sigmas = schedules.uniform(intervals, flow.convention.start) if sigmas is None else sigmas
    affordable = PAPER_SAMPLES if budget is None else max((budget - PROBE_CALLS) // intervals, 1)
    draws = draws.of("fit", samples or affordable, draws.noise)
    calls = draws.count * intervals
    if budget is not None and calls + PROBE_CALLS > budget:
        raise BossflowError(f"This search needs {calls + PROBE_CALLS} calls, over the budget. Lower grid.")
    log.info(f"Recording {draws.count} trajectories of {intervals} Euler steps: {calls:,} model calls.")
    recording = Recording(draws, solvers.euler(sigmas), Bands())
    vectors = np.eye(intervals + 1)
    states = np.concatenate([vectors[:1], recording.solver.table[:, 0].numpy()])
    paths = cheapest_paths(jump_costs(recording.gram[0], sigmas, states, vectors[1:]), max(steps))
    found = {
        "name": "Bellman Euler",
        "model": flow.describe(),
        "provenance": _provenance(draws, "bellman", intervals, calls),
    }
    return {k: solvers.euler(sigmas[paths[k]]).but(**found) for k in steps}


def shortlists(recording: Recording, steps: int, length: int) -> list[list[Plan]]:
    """The most promising settings of each stock family. The guess ranks one family's settings well, but it does not
    rank the families: that takes real calls."""
    distinct = {(family(plan.name), plan.key()): plan for plan in stock_plans(recording.draws.flow.convention, steps)}
    found: dict[str, list[Plan]] = {}
    for plan in sorted(distinct.values(), key=lambda plan: predicted_error(recording, plan)):
        found.setdefault(family(plan.name), []).append(plan)
    return [plans[:length] for plans in found.values()]


def uniform_euler(flow: Flow, steps: int) -> Plan:
    return solvers.euler(schedules.uniform(steps, flow.convention.start)).but(name="Uniform Euler")


def _rivals(recording: Recording, arena: Arena, effort: Effort, bellman: Array) -> list[Plan]:
    flow, steps = recording.draws.flow, len(bellman) - 1
    own = flow.own_solver(steps) if flow.own_solver else None
    stock = min((best for (best,) in shortlists(recording, steps, 1)), key=lambda plan: arena.gap(plan, effort.few))
    return [
        stock,
        *([own] if own else []),
        solvers.euler(bellman).but(name="Bellman Euler"),
        uniform_euler(flow, steps),
    ]


def default_recording(draws: Draws, effort: Effort, sigmas: Array | None = None) -> Recording:
    if sigmas is None:
        sigmas = reference.grid_of(reference.pilot(draws.of("pilot", effort.pilots)), effort.intervals)
    return reference.record(draws.of("fit", effort.trajectories, draws.noise), sigmas)


def _outcome(entrants: list[Plan], arena: Arena, floor: float, recording: Recording, costs: dict[str, Any]) -> Outcome:
    trials, flow = [arena.trial(plan) for plan in entrants], arena.draws.flow
    winner = min(trials, key=lambda trial: trial.error)
    if winner is not trials[0]:
        log.warning(f"At {winner.calls} calls, {winner.name} beat the fitted solver in validation, so it is the plan.")
    if winner.error < 2 * floor:
        log.info(f"At {winner.calls} calls the error is near the reference's own. A finer grid may find a better plan.")
    validation: dict[str, Any] = {
        "noises": arena.draws.count,
        "held_out_conditions": holds_out(flow.conditions),
        "reference_error": floor,
        "errors": {trial.name: trial.error if np.isfinite(trial.error) else None for trial in trials},
    }
    euler = min(
        (trial for trial in trials if trial.plan and solvers.is_euler(trial.plan)), key=lambda trial: trial.error
    )
    validation["best_euler"] = {"name": euler.name, "sigmas": entrants[trials.index(euler)].sigmas}
    plan = entrants[trials.index(winner)].but(model=flow.describe(), provenance=costs | {"validation": validation})
    return Outcome(plan, trials, arena, floor, recording)


def fitted_outcomes(
    draws: Draws,
    steps: list[int],
    samples: int | None = None,
    grid: int | Sequence[float] | None = None,
    budget: int | None = None,
) -> dict[int, Outcome]:
    """Record, choose times, fit and validate. Without a budget, a K's plan does not depend on the others asked for."""
    intervals, sigmas = _checked_grid(draws.flow, grid, max(steps))
    fixed = {"trajectories": samples, "intervals": intervals, "pilots": None if sigmas is None else 0}
    given = {name: value for name, value in fixed.items() if value is not None}
    entrants = 4 + (draws.flow.own_solver is not None)
    groups: dict[Effort, list[int]] = {}
    for k in steps:
        effort = replace(default_effort(k), **given) if budget is None else within(budget, steps, entrants, given)
        groups.setdefault(effort, []).append(k)
    total = sum(effort.calls(group, entrants) for effort, group in groups.items())
    log.info(f"Searching {draws.flow.name} for {', '.join(map(str, steps))} steps: at most {total:,} model calls.")
    outcomes = {}
    for effort, group in groups.items():
        recording = default_recording(draws, effort, sigmas)
        times, bellman = schedules_to_try(recording, group), bellman_times(recording, max(group))
        bands = bands_for(recording.draws, recording.states)
        arena = Arena(draws.of("validation", effort.validation), recording.solver)
        floor = arena.floor(effort.few)
        for k in group:
            costs = _provenance(recording.draws, "auto", effort.intervals, effort.calls([k], entrants))
            costs |= {"search_calls": effort.search_calls([k])}
            fits = [
                fit(recording.draws, recording.states, attempt, bands) for attempt in times[k][: effort.attempts(k)]
            ]
            fitted, _ = min(fits, key=lambda found: found[1])
            plans = [fitted, *_rivals(recording, arena, effort, bellman[k])]
            outcomes[k] = _outcome(plans, arena, floor, recording, costs)
    return outcomes


def bellman_outcomes(draws: Draws, plans: dict[int, Plan]) -> dict[int, Outcome]:
    """The paper's plans, as they are, measured beside the stock solvers. The CLI's closing table comes from this."""
    effort = default_effort(max(plans))
    log.info(f"Measuring the plans: about {replace(effort, fitting=0).calls(list(plans), 3):,} more model calls.")
    recording = default_recording(draws, effort)
    arena = Arena(draws.of("validation", effort.validation), recording.solver)
    floor = arena.floor(effort.few)
    rivals = {
        k: [rival for rival in _rivals(recording, arena, effort, np.array(plan.sigmas)) if rival.name != plan.name]
        for k, plan in plans.items()
    }
    return {
        k: Outcome(plan, [arena.trial(p) for p in (plan, *rivals[k])], arena, floor, recording)
        for k, plan in plans.items()
    }


@overload
def search(flow: Flow, steps: int, **options: Any) -> Plan: ...
@overload
def search(flow: Flow, steps: Iterable[int], **options: Any) -> dict[int, Plan]: ...
def search(  # type: ignore[misc]
    flow: Flow,
    steps: int | Iterable[int],
    *,
    method: Method = "auto",
    seed: int = 0,
    samples: int | None = None,
    grid: int | Sequence[float] | None = None,
    noise: Tensor | None = None,
    budget: int | None = None,
    cache: PathLike | None = None,
) -> Plan | dict[int, Plan]:
    """The best plan of `steps` model calls, or `{K: plan}` for a list of them.

    `method="auto"` fits a solver, and returns whichever of it and its rivals does best on unseen noise.
    `method="bellman"` is the paper's search for Euler steps. `samples` trajectories (or one for each row of `noise`)
    are recorded on `grid` intervals (or on a list of sigmas). `budget` caps all the model calls. In a `cache` folder,
    an interrupted search resumes and another K reuses the recording.
    """
    wanted = checked_steps(steps, method)
    samples, budget = checked_sizes(samples, budget)
    if noise is not None:
        if samples not in (None, len(checked_noise(flow, noise))):
            raise BossflowError(f"samples={samples}, but noise has {len(noise)} rows. Give only one of the two.")
        samples, noise = len(noise), noise.detach().to("cpu", torch.float32)
    with open_draws(flow, seed, cache) as draws:
        arguments = replace(draws, noise=noise), wanted, samples, grid, budget
        if method == "bellman":
            plans = bellman_plans(*arguments)
        else:
            plans = {k: outcome.plan for k, outcome in fitted_outcomes(*arguments).items()}
    return plans if isinstance(steps, Iterable) else plans[wanted[0]]
