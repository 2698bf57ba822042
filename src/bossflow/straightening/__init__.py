"""Fine-tuning a model along the K steps of a plan, with no dataset."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import accelerate
import numpy as np

from bossflow import processes, reference, solvers
from bossflow.draws import Draws, open_draws
from bossflow.errors import BossflowError
from bossflow.evaluation import statistics
from bossflow.evaluation.comparison import Comparison
from bossflow.evaluation.report import Report
from bossflow.files import PathLike
from bossflow.flow import Flow
from bossflow.plan import Plan
from bossflow.progress import log
from bossflow.sampling import check_fits
from bossflow.searching.fit import bands_for, fit
from bossflow.straightening.recipe import Loss, Recipe, TeacherKind, Train
from bossflow.straightening.result import Result
from bossflow.straightening.student import recomputing, student_of
from bossflow.straightening.teacher import PILOTS, Teacher, cheapest_solver, paper_solver, validation_for
from bossflow.straightening.trainer import Trainer, read_checkpoint
from bossflow.trials import Arena

EPOCHS = 3  # visits to a trajectory, if `samples` is left to us
TEACHER_SHARE = 0.35  # of a budget in minutes
REFIT_ON = 64


@contextmanager
def _tracking(
    log_with: Any, folder: PathLike | None, recipe: Recipe
) -> Iterator[Callable[[dict[str, float], int], None]]:
    if log_with is None:
        yield lambda values, step: None
        return
    try:
        accelerator = accelerate.Accelerator(log_with=log_with, project_dir=str(Path(folder or ".") / "logs"))
    except ValueError as error:
        raise BossflowError(f"Cannot log with {log_with!r}: {error}") from error
    if not accelerator.log_with:
        raise BossflowError(f"The tracker {log_with!r} is not installed. Install it with: pip install {log_with}")
    accelerator.init_trackers("bossflow", {name: value for name, value in asdict(recipe).items() if value is not None})
    try:
        yield accelerator.log
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()


def _starting_plan(plan: Plan, recipe: Recipe) -> Plan:
    if recipe.loss == "auto":
        return plan
    if not (np.diff(plan.sigmas) < 0).all():
        raise BossflowError(
            f"loss={recipe.loss!r} trains Euler steps, but {plan.name} repeats a time. Use loss='auto'."
        )
    return solvers.euler(plan.sigmas)


def _before_and_after(test: Arena, plan: Plan, student: Flow, straightened: Plan, improved: bool) -> Report:
    before = replace(test.trial(plan), name=f"Before: {plan.name}")
    after = test.trial(straightened, test.draws.through(student))
    summary = f"Straightening found nothing better than the plan of {plan.steps} calls, so nothing was changed."
    if improved:
        gain = statistics.ratio(before.errors, after.errors)
        summary = (
            f"At {plan.steps} calls, straightening takes the error from {before.error:.2g} to {after.error:.2g}: "
            f"a gain of {gain.value:.2g}× ({gain.low:.2g} to {gain.high:.2g})."
        )
    return Comparison(test, test.floor(2), {after: "plan", before: "before"}).report([summary])


def _teacher(validation: Arena, plan: Plan, recipe: Recipe, count: int, deadline: float) -> tuple[Teacher, int]:
    """The teacher's trajectories, and the calls that they took."""
    if recipe.teacher == "paper":
        solver, choosing = paper_solver(validation.reference.sigmas[0]), 0
    else:
        solver, choosing = cheapest_solver(validation, plan.steps, validation.trial(plan).error)
    cost = f"{recipe.minutes} minutes in all"
    if recipe.updates is not None:
        cost = (
            f"{count * solver.steps:,} teacher calls and {recipe.updates * recipe.batch * plan.steps:,} training calls"
        )
    log.info(f"Straightening {validation.draws.flow.name}, with a teacher of {solver.steps} steps: {cost}.")
    teacher = Teacher(validation.draws.of("train", count), solver, plan.sigmas).make(deadline)
    return teacher, choosing + teacher.draws.count * solver.steps


def _train(
    draws: Draws, plan: Plan, student: Flow, recipe: Recipe, resumable: bool, track: Any
) -> tuple[Plan, Arena, bool]:
    """Train `student` in place. Returns its plan, the validation arena, and whether anything was gained."""
    began, flow, start = time.monotonic(), draws.flow, _starting_plan(plan, recipe)
    path = draws.store.path(("checkpoint", draws.fingerprint, draws.seed, flow.batch_size, plan.key(), recipe), "pt")
    checkpoint = processes.gather([read_checkpoint(path)] if processes.rank() == 0 else [])[0]
    wanted = recipe.samples or (max(recipe.updates * recipe.batch // EPOCHS, 32) if recipe.updates else 10**6)
    validation = validation_for(draws, plan.steps, min(max(wanted // 16, 16), 32))
    best = first = validation.trial(plan)
    deadline = math.inf
    if checkpoint is not None:
        wanted = checkpoint["progress"]["trajectories"]
    elif recipe.minutes is not None and recipe.samples is None:
        deadline = began + 60 * TEACHER_SHARE * recipe.minutes
    teacher, calls = _teacher(validation, plan, recipe, wanted, deadline)
    calls += PILOTS * reference.PILOT_INTERVALS + validation.draws.count * (validation.reference.steps + plan.steps)
    if recipe.trains_table:
        few = draws.of("train", min(REFIT_ON, teacher.draws.count))
        refit = validation.trial(fit(few, teacher.state, np.array(plan.sigmas), bands_for(few, teacher.state))[0])
        best = min(first, refit, key=lambda trial: trial.error)
        calls += plan.steps * (few.count + validation.draws.count)
        start = best.plan or start
    trainer = Trainer(student, start, recipe, teacher, validation, best.error)
    if checkpoint is not None:
        trainer.resume(checkpoint)
    elif recipe.minutes is not None:
        trainer.progress.preparing = processes.gather([time.monotonic() - began])[0]
    trainer.run(path if resumable else None, track)
    progress, table = trainer.progress, trainer.table()
    if not progress.improved and best is first:
        return plan, validation, False
    calls += plan.steps * (progress.updates * recipe.batch + progress.validations * validation.draws.count)
    provenance = {
        "straightened": asdict(recipe)
        | {"updates": progress.updates, "samples": teacher.draws.count, "seed": draws.seed},
        "teacher_steps": teacher.solver.steps,
        "calls": calls,
        "validation": {
            "noises": validation.draws.count,
            "errors": {"Before": first.error, "Straightened": progress.best_error},
        },
    }
    final = start if table is None else Plan.of_table("", start.sigmas, table.detach().cpu(), start.bands)
    return final.but(name="Straightened", provenance=provenance), validation, True


def straighten(
    flow: Flow,
    plan: Plan,
    *,
    train: Train = "lora",
    loss: Loss = "auto",
    updates: int | None = None,
    minutes: float | None = None,
    samples: int | None = None,
    batch: int = 8,
    learning_rate: float | None = None,
    rank: int = 16,
    teacher: TeacherKind = "auto",
    keep_table: bool = False,
    checkpointing: bool = False,
    seed: int = 0,
    cache: PathLike | None = None,
    log_with: Any = None,
) -> Result:
    """Train a copy of `flow` to sample well in the steps of `plan`. `flow` itself samples as before.

    `train` is "plan" (the table alone), "lora" or "full". `loss` is "auto", or "paper", "reflow" or "distill", which
    take Euler steps at the plan's times. The budget is `updates` (500) of `batch` trajectories, or `minutes`. There are
    `samples` teacher trajectories. With a `cache` folder, the same call resumes. The best validated weights are kept,
    so the result is never worse in validation than the start.
    """
    updates = 500 if updates is None and minutes is None else updates
    recipe = Recipe(train, loss, updates, minutes, samples, batch, learning_rate, rank, teacher, keep_table)
    with open_draws(flow, seed, cache) as draws, _tracking(log_with, cache, recipe) as track:
        check_fits(flow, plan)
        student = student_of(flow, train, rank)
        trained = recomputing(student) if checkpointing else student
        final, validation, improved = _train(draws, plan, trained, recipe, cache is not None, track)
        final = final.but(model=student.describe())
        test = replace(validation, draws=draws.of("test", validation.draws.count))
        return Result(student, final, _before_and_after(test, plan, student, final, improved), train, rank)
