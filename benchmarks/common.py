"""What the benchmarks share. Model outputs are stored in out/bench, so an interrupted benchmark resumes."""

import json
from collections.abc import Iterator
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
def bench(name: str) -> Iterator[Bench]:
    with open_draws(model(name), 0, STORE) as draws:
        yield Bench(draws, Rivals(default_recording(draws, Effort()), Effort.validation))


def report(name: str, /, **figures: Any) -> None:
    """Print one line of results, and keep it in out/bench/results."""
    line = json.dumps(json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.3g}")))
    print(name, line, flush=True)
    write_text(OUT / "results" / f"{name}.json", line + "\n")
