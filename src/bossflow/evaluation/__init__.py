"""Proving what a plan gains, on noise and conditions that no search saw."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch

from bossflow import processes, reference, schedules
from bossflow.draws import open_draws
from bossflow.errors import BossflowError, NotFiniteError, whole_number
from bossflow.evaluation import perception
from bossflow.evaluation.comparison import Comparison, straightness
from bossflow.evaluation.report import Report
from bossflow.evaluation.rivals import HEAT, SHORTLIST, Rivals, rk45
from bossflow.files import PathLike
from bossflow.flow import Flow
from bossflow.plan import Plan
from bossflow.progress import log
from bossflow.sampling import check_fits
from bossflow.searching import MAX_FITTED_STEPS, default_recording
from bossflow.searching.budget import default_effort
from bossflow.stock import FAMILIES
from bossflow.trials import Arena, Source, Trial, squared_errors

RUNGS = (1.5, 2, 3)  # the stock solvers get this many times a plan's calls, for as long as they lose


def _checked_plans(flow: Flow, plans: Plan | Iterable[Plan] | Mapping[int, Plan]) -> list[Plan]:
    found = [plans] if isinstance(plans, Plan | str) else list(plans.values() if isinstance(plans, Mapping) else plans)
    if not found:
        raise BossflowError("There is no plan to evaluate. Give at least one.")
    for plan in found:
        check_fits(flow, plan)
        whole_number("A plan's steps", plan.steps, most=MAX_FITTED_STEPS)
    return sorted(found, key=lambda plan: plan.steps)


def _climb(comparison: Comparison, rivals: Rivals, plan: Trial) -> None:
    for calls in (plan.calls, *(math.ceil(rung * plan.calls) for rung in RUNGS)):
        if calls > comparison.arena.reference.steps // 2:
            return
        if not any(trial.calls == calls for trial in comparison.of_kind("stock")):
            comparison.trials[comparison.arena.trial(rivals.best_stock(calls))] = "stock"
        if any(trial.calls == calls and trial.error < plan.error for trial in comparison.of_kind("stock")):
            return


def _add_rk45(comparison: Comparison) -> None:
    draws = comparison.arena.draws

    def solve(*inputs: object) -> torch.Tensor:
        samples, calls = rk45(draws.flow, *inputs)  # type: ignore[arg-type]
        return torch.cat([samples, torch.full_like(samples[:1], calls)])

    try:
        solved = draws.cached("rk45", comparison.shown, solve)
    except NotFiniteError as error:
        log.warning(f"RK45 is left out. {error}")
        return
    errors = squared_errors(solved[:-1], comparison.truth).double().numpy()
    comparison.trials[Trial("RK45", int(solved[-1].max()), errors, lambda _: solved[:-1])] = "adaptive"


def _add_distances(comparison: Comparison, judges: perception.Judges, real: list | None) -> None:
    draws = comparison.arena.draws

    def features(title: str, source: Source) -> perception.Features:
        assert draws.flow.decode is not None
        return judges.features(
            draws.flow.decode(source(rows).to(draws.flow.device)) for rows in draws.each(f"Judging {title}")
        )

    truth = features("the reference", comparison.arena.truth)
    target = judges.features(perception.read_image(path)[None] for path in processes.share(real)) if real else truth
    comparison.compared_with = f"{draws.count} real images" if real else f"the reference's {draws.count} samples"
    for trial, kind in comparison.trials.items():
        if kind != "adaptive" and np.isfinite(trial.error):
            comparison.distances[trial] = perception.distances(features(trial.name, trial.source), truth, target)


def evaluate(
    flow: Flow,
    plans: Plan | Iterable[Plan] | Mapping[int, Plan],
    *,
    samples: int = 64,
    seed: int = 0,
    dino: bool = False,
    inception: PathLike | None = None,
    real: PathLike | None = None,
    cache: PathLike | None = None,
) -> Report:
    """Compare plans with the paper's solvers, diffusers' and RK45, at equal calls, on `samples` held-out noises.

    For images, `dino` adds DINOv2 distances and `inception`, a file of weights, adds FID and KID. They are measured to
    the reference's samples, or to a folder of `real` images. For a straightened flow, the reference and the rivals
    run on the original model.
    """
    if not isinstance(flow, Flow):
        raise BossflowError(f"Expected a flow, not a {type(flow).__name__}. Use load, from_pipeline or from_callable.")
    given, samples = _checked_plans(flow, plans), whole_number("samples", samples, least=2)
    images = None if real is None else perception.real_images(real, samples)
    dino = dino or (real is not None and inception is None)
    judges = perception.judges_for(flow, samples, dino, inception) if dino or inception is not None else None
    counts, tuning = sorted({plan.steps for plan in given}), min(samples, 8)
    effort = default_effort(counts[-1])
    effort = replace(effort, trajectories=min(effort.trajectories, samples))
    intervals = 2 * effort.intervals
    per_step = samples * (9 + sum(RUNGS)) + SHORTLIST * (FAMILIES * tuning + (FAMILIES * HEAT + tuning) * sum(RUNGS))
    cost = sum(counts) * per_step + intervals * (samples + 2 * tuning + effort.trajectories // 2) + 300 * tuning
    log.info(f"Evaluating {flow.name} on {samples} noises: up to about {int(round(cost, -2)):,} model calls.")
    with open_draws(flow.teacher or flow, seed, cache) as draws:
        recording = default_recording(draws, effort)
        rivals = Rivals(recording, tuning)
        arena = Arena(draws.of("test", samples), reference.accurate(schedules.resampled(recording.grid, intervals)))
        comparison = Comparison(arena, arena.floor(min(samples, 4)), straightness={"Model": straightness(recording)})
        student = arena.draws.through(flow)
        if flow.teacher is not None:
            bent = reference.record(student.of("fit", tuning), recording.grid)
            comparison.straightness["Straightened"] = straightness(bent)
        comparison.trials |= {arena.trial(plan, student): "plan" for plan in given}
        for calls in counts:
            comparison.trials |= {arena.trial(plan): "paper" for plan in rivals.paper(calls)}
            comparison.trials |= {arena.trial(plan): "stock" for plan in rivals.stock(calls)}
        for trial in comparison.of_kind("plan"):
            _climb(comparison, rivals, trial)
        _add_rk45(comparison)
        if judges is not None:
            _add_distances(comparison, judges, images)
        return comparison.report()
