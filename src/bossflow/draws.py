"""Sets of noises and conditions that never overlap, and the stored results of running plans on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from bossflow import processes
from bossflow.errors import BossflowError, whole_number
from bossflow.files import PathLike
from bossflow.flow import HALF, Conditions, Flow, memory_guard
from bossflow.plan import Plan
from bossflow.progress import bar
from bossflow.sampling import endpoint, noise_from
from bossflow.store import Store, digest, open_store

Split = Literal["pilot", "fit", "train", "validation", "test"]
PROBE_CALLS = 6  # to fingerprint a model, and to see that it is deterministic


def holds_out(conditions: Conditions) -> bool:
    """Prompts and the like are held out. Class labels are not: every class has to be fitted and tested."""
    if conditions is None or len(conditions) < 2:
        return False
    if isinstance(conditions[0], str):
        return True
    labels = (
        conditions.ndim == 1 and not conditions.is_floating_point()
        if isinstance(conditions, Tensor)
        else isinstance(conditions[0], int)
    )
    return not labels and len(conditions) > 16


def condition_pool(conditions: Conditions, split: Split) -> list[int]:
    """The indices that a split draws from. They depend on no seed, so no search sees a test's conditions."""
    order = np.random.RandomState(0).permutation(1 if conditions is None else len(conditions)).tolist()
    if not holds_out(conditions):
        return order
    held = max(1, len(order) // 5)
    test, validation = order[:held], order[held : 2 * held] if len(order) > 2 else order[:held]
    return {"test": test, "validation": validation}.get(split, order[held + held * (len(order) > 2) :])


@dataclass(frozen=True, eq=False)
class Draws:
    """`count` noises with their conditions. Each process works through its own share, a batch at a time."""

    flow: Flow
    store: Store
    fingerprint: str
    seed: int
    split: Split = "fit"
    count: int = 0
    noise: Tensor | None = None  # in place of seeded noise

    def of(self, split: Split, count: int, noise: Tensor | None = None) -> "Draws":
        return replace(self, split=split, count=count, noise=noise)

    def through(self, flow: Flow) -> "Draws":
        """The same noises and conditions, for another model."""
        return self if flow is self.flow else replace(self, flow=flow, fingerprint=flow.fingerprint())

    @cached_property
    def _pool(self) -> list[int]:
        return condition_pool(self.flow.conditions, self.split)

    def batches(self) -> list[range]:
        mine, size = processes.share(range(self.count)), self.flow.batch_size
        return [range(first, min(first + size, mine[-1] + 1)) for first in mine[::size]]

    def each(self, title: str) -> Iterator[range]:
        """The batches, under a progress bar."""
        with bar(title, len(processes.share(range(self.count)))) as update:
            for rows in self.batches():
                yield rows
                update(advance=len(rows))

    def inputs(self, rows: range | list[int]) -> tuple[Tensor, Conditions]:
        seeds = (int(digest(self.seed, self.split, row)[:8], 16) for row in rows)
        noise = noise_from(seeds, self.flow.shape) if self.noise is None else self.noise[list(rows)]
        return noise, self.flow.pick([self._pool[row % len(self._pool)] for row in rows])

    def cached(self, what: Any, rows: range, compute: Callable[[Tensor, Conditions], Tensor]) -> Tensor:
        """`compute(noise, conditions)` for a batch, from the store if it was done before."""
        given = None if self.noise is None else self.noise[rows.start : rows.stop]
        key = self.fingerprint, self.seed, self.split, rows, given, what
        return self.store.cached(key, torch.no_grad()(lambda: compute(*self.inputs(rows))))

    def ends(self, plan: Plan, rows: range) -> Tensor:
        return self.cached(("ends", plan.key()), rows, lambda *inputs: endpoint(self.flow, plan, *inputs))


@torch.no_grad()
def _check_deterministic(flow: Flow) -> None:
    first, second = (flow.velocity(*flow.probe) for _ in range(2))
    if (first - second).norm() > (3e-2 if flow.dtype in HALF else 1e-4) * first.norm():
        raise BossflowError(
            f"{flow.name} is stochastic: it gave two answers for one input, so it defines no ODE. "
            "Turn off its dropout (model.eval()) and any sampling inside it."
        )


@contextmanager
def open_draws(flow: Flow, seed: int, cache: PathLike | None) -> Iterator[Draws]:
    """Begin a job on `flow`."""
    if not isinstance(flow, Flow):
        raise BossflowError(f"Expected a flow, not a {type(flow).__name__}. Use load, from_pipeline or from_callable.")
    seed = whole_number("seed", seed, 0, 2**63)
    try:
        with open_store(cache) as store, memory_guard(flow.batch_size):
            _check_deterministic(flow)
            yield Draws(flow, store, flow.fingerprint(), seed)
    finally:
        flow.release()
