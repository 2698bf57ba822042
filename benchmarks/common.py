"""What the benchmarks share. Model outputs are stored in out/bench, so an interrupted benchmark resumes."""

import json
import sys
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import bossflow
from benchmarks import fixtures
from benchmarks.fixtures import OUT
from bossflow import reference, schedules
from bossflow.draws import Draws, open_draws
from bossflow.evaluation.rivals import Rivals
from bossflow.files import write_text
from bossflow.flow import Flow
from bossflow.plan import Plan
from bossflow.searching import default_recording, fitted_outcomes
from bossflow.searching.budget import Effort
from bossflow.trials import Arena

CIFAR = "google/ddpm-cifar10-32"
REFERENCE_STEPS = 64
TUNING_NOISES = 12
STORE = OUT / "store"


def model(name: str) -> Flow:
    if name == "flux":
        pipe, arguments = fixtures.tiny_flux()
        return bossflow.from_pipeline(pipe, fixtures.PROMPTS, **arguments)
    if name == "sound":
        return fixtures.sound()
    return bossflow.load(CIFAR if name == "cifar" else name)


@dataclass(frozen=True)
class Bench:
    draws: Draws
    rivals: Rivals

    def arena(self, noises: int, steps: int = REFERENCE_STEPS) -> Arena:
        """Held-out noises and prompts."""
        return Arena(
            self.draws.of("test", noises), reference.accurate(schedules.resampled(self.rivals.recording.grid, steps))
        )

    def search(self, steps: int, budget: int | None = None) -> Plan:
        """What `bossflow.search` returns by default."""
        return fitted_outcomes(self.draws, [steps], budget=budget)[steps].plan


@contextmanager
def bench(flow: str | Flow) -> Iterator[Bench]:
    with open_draws(model(flow) if isinstance(flow, str) else flow, 0, STORE) as draws:
        yield Bench(draws, Rivals(default_recording(draws, Effort()), TUNING_NOISES))


def report(name: str, /, **figures: Any) -> None:
    """Print one line of results, and keep it in out/bench/results."""
    line = json.dumps(json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.3g}")))
    print(name, line, flush=True)
    write_text(OUT / "results" / f"{name}.json", line + "\n")


def seconds(job: Callable[[], object], runs: int = 1) -> float:
    """The fastest of `runs`."""
    return min(timeit.repeat(job, "import gc; gc.enable()", repeat=runs, number=1))


def run(*benchmarks: Callable[[], None]) -> None:
    """Those named on the command line, or all."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    for name in sys.argv[1:] or by_name:
        by_name[name]()
