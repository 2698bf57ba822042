"""The straightening losses at equal compute on the demo model, and a LoRA on CIFAR."""

from typing import Any

import torch
import typer

import bossflow
from benchmarks.common import STORE, Bench, bench, report
from benchmarks.fixtures import OUT
from bossflow import searching
from bossflow.evaluation.perception import distances, judges_for
from bossflow.evaluation.statistics import ratio
from bossflow.flow import pixels
from bossflow.pictures import sheet, strip
from bossflow.plan import Plan
from bossflow.stock import family
from bossflow.straightening.result import Result
from bossflow.straightening.teacher import cheapest_solver, validation_for

app = typer.Typer()
BATCH = 8
RATES = (2e-4, 6e-4)  # for the baselines: the paper's, and a higher one for a short run


def spending(b: Bench, plan: Plan, calls: int, **options: Any) -> Result:
    """Straighten with half of `calls` for the teacher, and half for training."""
    validation = validation_for(b.draws, plan.steps, 32)
    cheapest = cheapest_solver(validation, plan.steps, validation.trial(plan).error)[0].steps
    samples = calls // 2 // (searching.PAPER_INTERVALS if options.get("teacher") == "paper" else cheapest)
    updates = calls // 2 // (BATCH * plan.steps)
    return bossflow.straighten(
        b.draws.flow, plan, samples=samples, updates=updates, batch=BATCH, cache=STORE, **{"train": "full"} | options
    )


def calls_of(plan: Plan) -> int | None:
    recipe: Any = plan.provenance.get("straightened")
    return recipe and recipe["samples"] * plan.provenance["teacher_steps"] + recipe["updates"] * BATCH * plan.steps


@app.command()
def demo(calls: int = 20_000, noises: int = 128) -> None:
    with bench("demo") as b:
        flow, arena = b.draws.flow, b.arena(noises)
        judges, bellman = judges_for(flow, noises, True, None), searching.bellman_plans(b.draws, [2, 4, 6])
        truth = judges.features(pixels(arena.truth(rows)) for rows in arena.draws.batches())

        def measure(name: str, plan: Plan, student: bossflow.Flow = flow, **notes: Any) -> None:
            trial = arena.trial(plan, arena.draws.through(student))
            images = pixels(torch.cat([trial.source(rows) for rows in arena.draws.batches()]))
            features = b.draws.store.cached(("dino", images), lambda: judges.features([images])["DINOv2"])
            dino = distances({"DINOv2": features}, truth, truth)["DINOv2"].model_dump()
            report(f"straighten-{plan.steps}-{name}", error=trial.error, calls=calls_of(plan), dino=dino, **notes)

        def validated(rate: float) -> float:
            return spending(b, bellman[4], calls, loss="paper", learning_rate=rate).plan.provenance["validation"][
                "errors"
            ]["Straightened"]

        rate = min(RATES, key=validated)
        for steps in (4, 2, 6):
            fitted, uniform = b.search(steps), searching.uniform_euler(flow, steps)
            for name, plan in {"uniform": uniform, "bellman": bellman[steps], "fitted": fitted}.items():
                measure(name, plan)
            runs = {
                "auto": (fitted, calls, {}),
                "auto-tenth": (fitted, calls // 10, {}),
                "boss": (bellman[steps], calls, {"loss": "paper", "learning_rate": rate, "teacher": "paper"}),
                "boss-cheap-teacher": (bellman[steps], calls, {"loss": "paper", "learning_rate": rate}),
                "reflow": (uniform, calls, {"loss": "reflow", "learning_rate": rate}),
                "distill": (uniform, calls, {"loss": "distill", "learning_rate": rate}),
            }
            if steps == 4:
                runs["auto-lora"] = fitted, calls, {"train": "lora"}
            for name, (plan, budget, options) in runs.items():
                result = spending(b, plan, budget, **options)
                measure(name, result.plan, result.flow, **options)


@app.command()
def cifar(minutes: float = 30, noises: int = 64) -> None:
    with bench("cifar") as b:
        flow, arena, plan = b.draws.flow, b.arena(noises), b.search(4)
        result = bossflow.straighten(flow, plan, minutes=minutes, cache=STORE)
        before, after = arena.trial(plan), arena.trial(result.plan, arena.draws.through(result.flow))
        gain = ratio(before.errors, after.errors).model_dump()
        report("straighten-cifar", before=before.error, after=after.error, gain=gain, run=result.plan.provenance)
        stock = min(map(arena.trial, b.rivals.stock(4)), key=lambda trial: trial.error)
        rows = {
            f"{family(stock.name)}, 4 calls": stock.source,
            "Fitted, 4 calls": before.source,
            "Straightened, 4 calls": after.source,
            f"Reference, {arena.reference.steps} calls": arena.truth,
        }
        strips = [(label, strip(flow, arena.picked(source, range(8)), 1.0)) for label, source in rows.items()]
        sheet(strips).save(OUT / "results" / "straighten-cifar.png")


if __name__ == "__main__":
    app()
