"""What each command does: open the model, claim the folder, call the library and print."""

import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import accelerate
import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from bossflow import evaluation, processes, searching, straightening
from bossflow.cli.folders import STORE, claim, results_in
from bossflow.draws import open_draws
from bossflow.errors import BossflowError, whole_number
from bossflow.evaluation.comparison import of_search
from bossflow.evaluation.report import Report
from bossflow.files import replacing
from bossflow.flow import Flow, memory_guard
from bossflow.integrations import export as exports
from bossflow.loading import load
from bossflow.pictures import sheet, to_image
from bossflow.plan import Plan, load_plan
from bossflow.progress import bar, log
from bossflow.sampling import MAX_SEED, check_fits, endpoint, noise_from
from bossflow.straightening import result

SEARCH_FILES = r"plan-[1-9]\d*\.json|report\.(html|json)|samples\.png"
PLANS = r"plan(-\d+)?\.json"


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise BossflowError(f"--set takes NAME=VALUE, such as height=512, not {text!r}.")
    name = name.strip().replace("-", "_")
    try:
        return name, value if "prompt" in name else json.loads(value.lower())
    except ValueError:
        return name, value


@dataclass(frozen=True)
class Job:
    """The options that every command on a model has."""

    model: str
    out: Path | None
    overwrite: bool
    device: str | None
    dtype: str | None
    batch_size: int | None
    preset: str | None
    prompts: Path | None
    settings: list[str] | None

    def folder(self, below: str = "") -> Path:
        return self.out or Path("out", re.sub(r"[^\w-]", "-", Path(self.model).resolve().name), below)

    def plans(self, paths: list[Path]) -> list[Plan]:
        if not paths and not (Path(self.model) / result.MANIFEST).exists():
            raise BossflowError("Name a plan with --plan. `bossflow search` makes one.")
        files = [
            file
            for path in paths or [Path(self.model)]
            for file in (results_in(path, PLANS) if path.is_dir() else [path])
        ]
        if not files:
            raise BossflowError(
                f"There is no plan in {paths[0] if paths else self.model}. `bossflow search` makes one."
            )
        return [load_plan(file) for file in files]

    def plan(self, path: Path | None) -> Plan:
        first, *others = self.plans([path] if path else [])
        if others:
            raise BossflowError(f"{path} holds several plans. Name one of its files.")
        return first

    def open(self, plan: Plan | None = None) -> Flow:
        """The model, with the call arguments that `plan` was found at unless --set changes them."""
        if "WORLD_SIZE" in os.environ:
            accelerate.PartialState(cpu=self.device == "cpu" or not torch.accelerator.is_available())
            log.setLevel(logging.ERROR if processes.rank() else log.level)
        arguments = (plan.model.arguments if plan and plan.model else {}) | dict(map(_setting, self.settings or []))
        options = {"device": self.device, "dtype": self.dtype, "batch_size": self.batch_size, "preset": self.preset}
        return load(self.model, prompts=self.prompts, **options | arguments)  # type: ignore[arg-type]


def _print(report: Report, written: str) -> None:
    table = Table("Calls", "Solver", "Error", "× the plan's", box=None)
    for row in report.figures.rows:
        error = f"{row.error.value:.3g}" if row.error else "blew up"
        over = f"{row.over_plan.value:.3g}" if row.over_plan else ""
        table.add_row(str(row.calls), row.name, error, over, style="bold" if row.kind == "plan" else None)
    console = Console(markup=False, highlight=False, emoji=False, quiet=processes.rank() > 0)
    console.print(table)
    floor = (
        f"Mean squared error on {report.figures.samples} unseen noises; "
        f"the reference's own is about {report.figures.reference_error:.2g}."
    )
    console.print(floor, *report.figures.summary, written, sep="\n", soft_wrap=True)


def search(
    job: Job, steps: str, method: Any, seed: int, samples: int | None, grid: int | None, budget: int | None
) -> None:
    parts = re.split(r"[,;\s]+", steps.strip(",; "))
    wanted = searching.checked_steps([int(part) if part.isdecimal() else part for part in parts], method)  # type: ignore[misc]
    samples, budget = searching.checked_sizes(samples, budget)
    out = job.folder()
    with open_draws(job.open(), seed, out / STORE) as draws:
        settings = draws.fingerprint, method, seed, samples, grid, budget and (budget, wanted)
        with claim(out, "search", settings, SEARCH_FILES, job.overwrite) as held:
            # Earlier plans cost no calls, and the report should keep them.
            earlier = [int(path.stem[5:]) for path in held.kept if path.stem.startswith("plan-")]
            arguments = draws, sorted({*wanted, *earlier}), samples, grid, budget
            if method == "bellman":
                plans = searching.bellman_plans(*arguments)
                outcomes = None if budget else searching.bellman_outcomes(draws, plans)
            else:
                outcomes = searching.fitted_outcomes(*arguments)
                plans = {k: outcome.plan for k, outcome in outcomes.items()}
            held.clear()
            if processes.rank() == 0:
                for k in wanted:
                    plans[k].save(out / f"plan-{k}.json")
            written = f"Wrote {', '.join(f'plan-{k}.json' for k in wanted)}"
            if outcomes is None:
                log.info(f"{written} in {out}. The budget left no calls to measure them: run bossflow evaluate.")
                return
            report = of_search(outcomes)
            report.save(out / "report.html")
            if processes.rank() == 0:
                strips = [strip for gallery in report.galleries[:-1] for strip in gallery.strips[:-1]]
                with replacing(out / "samples.png") as scratch:
                    sheet([*strips, report.galleries[0].strips[-1]]).save(scratch, "PNG")
            _print(report, f"{written}, samples.png and report.html in {out}.")


@torch.no_grad()
def sample(job: Job, plan_file: Path | None, first: int, count: int, raw: bool) -> None:
    seeds = range(
        whole_number("--seed", first, 0, MAX_SEED), first + whole_number("--count", count, most=MAX_SEED + 1 - first)
    )
    plan, out = job.plan(plan_file), job.folder("samples")
    flow = job.open(plan)
    check_fits(flow, plan)
    decode = None if raw else flow.decode
    suffix = "png" if decode else "npy"
    with claim(out, "sample", (flow.fingerprint(), plan.key()), r"\d{6,}\.(png|npy)", job.overwrite) as held:
        held.clear()
        log.info(f"Sampling {count:,} times in {plan.steps} steps: at most {count * plan.steps:,} model calls.")
        mine = processes.share(seeds)
        with bar("Sampling", len(mine)) as update, memory_guard(flow.batch_size):
            for start in range(0, len(mine), flow.batch_size):
                batch = mine[start : start + flow.batch_size]
                paths = [out / f"{seed:06d}.{suffix}" for seed in batch]
                if not all(path.exists() for path in paths):  # redo whole batches, so that a rerun rounds alike
                    x = endpoint(flow, plan, noise_from(batch, flow.shape), flow.pick(batch))
                    for path, item in zip(paths, decode(x) if decode else x.cpu(), strict=True):
                        with replacing(path) as scratch, scratch.open("wb") as file:
                            to_image(item).save(file, "PNG") if decode else np.save(file, item.numpy())
                update(advance=len(batch))
    log.info(f"Wrote {count:,} .{suffix} files in {out}.")


def evaluate(job: Job, plan_files: list[Path], **options: Any) -> None:
    plans, out = job.plans(plan_files), job.folder()
    flow = job.open(plans[0])
    settings = flow.fingerprint(), [plan.key() for plan in plans], options
    with claim(out, "evaluate", settings, r"evaluation\.(html|json)", job.overwrite) as held:
        report = evaluation.evaluate(flow, plans, cache=out / STORE, **options)
        held.clear()
        report.save(out / "evaluation.html")
    _print(report, f"Wrote evaluation.html and evaluation.json in {out}.")


def straighten(job: Job, plan_file: Path, settings: dict[str, Any], **options: Any) -> None:
    plan, out = job.plan(plan_file), job.folder("straightened")
    flow = job.open(plan)
    result.check_destination(flow, out)
    if plan_file.resolve() == (out / "plan.json").resolve():
        raise BossflowError(f"The result would replace {plan_file}. Choose another --out.")
    with claim(out, "straighten", (flow.fingerprint(), plan.key(), settings), result.FILES, job.overwrite) as held:
        straightened = straightening.straighten(flow, plan, cache=out / STORE, **settings, **options)
        held.clear()
        straightened.save(out)
    _print(straightened.report, f"Wrote the result and straightening.html in {out}.")


def export(source: Path, out: Path | None, overwrite: bool) -> None:
    if source.is_dir() and not (source / result.MANIFEST).exists():
        raise BossflowError(f"{source} is not a straightened folder. Name one, or a plan file.")
    files = (
        [source / name for name in result.read_manifest(source).weights if "lora" in name] if source.is_dir() else []
    )
    plan = load_plan(source / "plan.json" if source.is_dir() else source)
    out = out or (source / "export" if source.is_dir() else source.with_name(f"{source.stem}-export"))
    settings = plan.model_dump_json(), [result.file_digest(file) for file in files]
    with claim(out, "export", settings, exports.FILES, overwrite) as held:
        exports.check_exportable(plan, files)
        held.clear()
        print(exports.export(plan, files, out))
    log.info(f"Wrote the exports in {out}.")
