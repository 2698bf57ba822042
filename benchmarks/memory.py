"""Peak resident memory, each job in a fresh process. Linux only."""

import multiprocessing
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import bossflow
from benchmarks.breadth import mixture
from benchmarks.common import model, report, run, seconds
from bossflow.cli import app
from bossflow.searching import uniform_euler


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _measured(prepare: Callable[..., Callable[[], object]], *arguments: Any) -> dict[str, float]:
    job = prepare(*arguments)
    before = _megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    took = seconds(job)
    return {"seconds": took, "before_mb": before, "added_mb": _megabytes("VmHWM") - before}


def measure(name: str, *arguments: Any) -> None:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        report(f"memory-{name}", **pool.apply(_measured, arguments))


def _search(shape: tuple[int, ...], samples: int) -> Callable[[], object]:
    bossflow.search(bossflow.from_callable(mixture, (2,), noise_at=1), 2)  # the imports are not the search's memory
    return partial(bossflow.search, bossflow.from_callable(mixture, shape, noise_at=1), 4, samples=samples)


def _straighten(name: str, train: str) -> Callable[[], object]:
    flow = model(name)
    plan = uniform_euler(flow, 4)
    return partial(bossflow.straighten, flow, plan, train=train, updates=2, samples=8, keep_table=True)


def _sample(folder: str, count: int) -> Callable[[], object]:
    uniform_euler(model("demo"), 1).save(f"{folder}/plan.json")
    line = ["sample", "demo", "--plan", f"{folder}/plan.json", "--count", str(count), "--out", f"{folder}/{count}"]
    return partial(app, line, standalone_mode=False)


def search() -> None:
    for frames, samples in ((2, 4), (2, 32), (21, 4)):
        measure(f"search-{frames}-frames-{samples}", _search, (16, frames, 60, 104), samples)


def straighten() -> None:
    for name in ("demo", "cifar"):
        for train in ("lora", "full"):
            measure(f"straighten-{name}-{train}", _straighten, name, train)


def sample() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for count in (500, 50_000):
            measure(f"sample-{count}", _sample, folder, count)


if __name__ == "__main__":
    run(search, straighten, sample)
