"""Measuring plans against a reference, on the same noises."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bossflow import processes, schedules
from bossflow.draws import Draws
from bossflow.errors import NotFiniteError
from bossflow.plan import Plan
from bossflow.reference import accurate
from bossflow.schedules import Array

Source = Callable[[range], Tensor]  # the samples for a batch of draws


@dataclass(frozen=True, eq=False)
class Trial:
    name: str
    calls: int
    errors: Array  # each sample's mean squared error
    source: Source
    plan: Plan | None = None

    @property
    def error(self) -> float:
        return float(self.errors.mean())


def squared_errors(samples: Tensor, wanted: Tensor) -> Tensor:
    return (samples - wanted).square().flatten(1).mean(1)


def _errors(draws: Draws, title: str, source: Source, truth: Source) -> Array:
    errors = []
    for rows in draws.each(title):
        wanted = truth(rows).double()
        try:
            errors += squared_errors(source(rows), wanted).tolist()
        except NotFiniteError:  # a solver that blows up has lost; the model itself made the reference
            errors += [math.inf] * len(rows)
    return np.array(processes.gather(errors))


@dataclass(frozen=True, eq=False)
class Arena:
    """Noises, and the accurate solver whose samples count as right."""

    draws: Draws
    reference: Plan

    def truth(self, rows: range) -> Tensor:
        return self.draws.ends(self.reference, rows)

    def errors(self, title: str, source: Source) -> Array:
        return _errors(self.draws, title, source, self.truth)

    def trial(self, plan: Plan, draws: Draws | None = None) -> Trial:
        """`draws` are these noises through another model."""
        source = partial((draws or self.draws).ends, plan)
        return Trial(plan.name, plan.steps, self.errors(f"{plan.name}, {plan.steps} calls", source), source, plan)

    def gap(self, plan: Plan, count: int) -> float:
        """A plan's error on the first `count` noises alone."""
        truth, first = self.picked(self.truth, range(count)).double(), self.draws.of(self.draws.split, count)
        return float(_errors(first, plan.name, partial(first.ends, plan), lambda rows: truth[rows]).mean())

    def floor(self, count: int) -> float:
        """The reference's own error on the first `count` noises, against a run of twice the steps."""
        floor = self.gap(
            accurate(schedules.resampled(np.array(self.reference.sigmas), 2 * self.reference.steps)), count
        )
        if floor == math.inf:
            raise NotFiniteError("The model returned NaN or infinity along an accurate path. Check it and its dtype.")
        return floor

    def picked(self, source: Source, indices: Sequence[int]) -> Tensor:
        """A few samples, on every process."""
        found = []
        for rows in self.draws.batches():
            if mine := [index for index in indices if index in rows]:
                samples = source(rows)
                found += [(index, samples[index - rows.start].clone()) for index in mine]
        by_index = dict(processes.gather(found))
        return torch.stack([by_index[index] for index in indices])
