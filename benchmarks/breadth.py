"""Each feature on inputs that nothing was tuned to."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import bossflow
from benchmarks import fixtures
from benchmarks.common import bench, report, run, seconds
from bossflow.cli import app
from bossflow.searching import uniform_euler

SHAPES = {"toy": ((2,), 100_000), "audio": ((1, 220_500), 1), "odd-image": ((3, 131, 67), 16)}


def mixture(x: Tensor, sigma: Tensor) -> Tensor:
    """The exact flow to numbers near ±1. It costs almost nothing, so nearly all the time is bossflow's own."""
    s = sigma.view(-1, *[1] * (x.ndim - 1))
    variance = (1 - s) ** 2 / 4 + s**2
    mean = torch.tanh(x * (1 - s) / variance)
    return (s - (1 - s) / 4) / variance * (x - (1 - s) * mean) - mean


def shapes() -> None:
    for name, (shape, count) in SHAPES.items():
        flow, found = bossflow.from_callable(mixture, shape, noise_at=1), []
        times = {"search": seconds(lambda flow=flow, found=found: found.append(bossflow.search(flow, 6)))}
        noise, sigma = torch.randn(count, *shape), torch.full((count,), 0.5)
        jobs = {
            "sample_noise": partial(bossflow.sample, flow, found[0], noise=noise),
            "sample_seeds": partial(bossflow.sample, flow, found[0], seeds=range(count)),
            "one_bare_call": partial(mixture, noise, sigma),
        }
        times |= {key: seconds(job, 3) for key, job in jobs.items()}
        times["evaluate"] = seconds(partial(bossflow.evaluate, flow, found[0], samples=8))
        times["straighten"] = seconds(partial(bossflow.straighten, flow, found[0], train="plan", updates=8))
        report(f"breadth-{name}", **times)


def steps() -> None:
    with bench("sound") as b:
        for k in (1, 2, 20, 50):
            took, arena = seconds(partial(bossflow.search, b.draws.flow, k)), b.arena(64, 400)
            plans = {"ours": b.search(k), "stock": b.rivals.best_stock(k), "euler": uniform_euler(b.draws.flow, k)}
            errors = {key: arena.trial(plan).error for key, plan in plans.items()}
            report(f"breadth-steps-{k}", seconds=took, calls=plans["ours"].provenance["calls"], **errors)


def interfaces(count: int = 256) -> None:
    """The same samples through Python, the diffusers scheduler and the CLI, beside the stock pipeline."""
    pipe, arguments = fixtures.tiny_flux()
    with bench("flux") as b, tempfile.TemporaryDirectory() as folder:
        plan, prompts, out = b.search(6), b.draws.flow.pick(range(count)), Path(folder)
        plan.save(out / "plan.json")
        pipe.save_pretrained(out / "model")
        each = arguments | {"negative_prompt": ["a"] * 32, "num_inference_steps": 6, "output_type": "latent"}

        def called() -> None:
            for first in range(0, count, 32):
                pipe(prompts[first : first + 32], **each)

        times = {"python": seconds(partial(bossflow.sample, b.draws.flow, plan, seeds=range(count)), 3)}
        times["stock_pipeline"] = seconds(called, 3)
        bossflow.apply(pipe, plan)
        times["scheduler"] = seconds(called, 3)
        line = ["sample", f"{out}/model", "--plan", f"{out}/plan.json", "--count", str(count), "--out", f"{out}/made"]
        times["cli_to_png"] = seconds(lambda: app(line, standalone_mode=False))
    report("breadth-interfaces", **times)


if __name__ == "__main__":
    run(shapes, steps, interfaces)
