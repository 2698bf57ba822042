"""The one trainer, for a table, a LoRA or all weights, under any loss."""

import io
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bossflow import processes
from bossflow.errors import BossflowError, NotFiniteError, brief
from bossflow.files import replacing
from bossflow.flow import Flow, memory_guard
from bossflow.plan import Plan
from bossflow.progress import bar, log
from bossflow.sampling import endpoint
from bossflow.straightening.losses import LOSSES, Batch
from bossflow.straightening.optimizer import Optimizer
from bossflow.straightening.recipe import Recipe
from bossflow.straightening.student import trainable
from bossflow.straightening.teacher import Teacher
from bossflow.trials import Arena

VALIDATIONS = 8
WARM_UP = 0.05
SAVE_EVERY = 30.0  # seconds
SETBACK = 4  # times the best error, past which `auto` goes back to its best weights at a lower rate


@dataclass
class Progress:
    """With the weights and the optimiser, all that a resumed run needs."""

    best_error: float
    trajectories: int
    improved: bool = False
    updates: int = 0
    validations: int = 0
    fraction: float = 0.0  # of the budget
    preparing: float = 0.0  # seconds before the first update
    seconds: float = 0.0
    setbacks: int = 0
    loss_scale: float = 1.0


@lru_cache(maxsize=2)
def _shuffled(count: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(epoch).permutation(count)


def read_checkpoint(path: Path) -> dict | None:
    try:
        return torch.load(path, map_location="cpu", weights_only=True) if path.exists() else None
    except Exception as error:  # a damaged archive raises almost anything
        raise BossflowError(f"Cannot read the checkpoint {path}: {brief(error)}. Delete it to train afresh.") from error


class Trainer:
    def __init__(self, student: Flow, plan: Plan, recipe: Recipe, teacher: Teacher, validation: Arena, to_beat: float):
        self.student, self.plan, self.recipe, self.teacher, self.validation = student, plan, recipe, teacher, validation
        self.start_table = plan.table.to(student.device, torch.float32)
        self.change = torch.zeros_like(self.start_table, requires_grad=True) if recipe.trains_table else None
        self.optimizer = Optimizer(list(trainable(student).values()), self.change, teacher.draws.flow, recipe)
        self.progress = Progress(
            to_beat, teacher.draws.count, loss_scale=4096.0 if student.dtype == torch.float16 else 1.0
        )
        self.best = self._snapshot()

    def _snapshot(self) -> list[Tensor]:
        return [tensor.detach().to("cpu", copy=True) for tensor in self.optimizer.tensors]

    @torch.no_grad()
    def _put(self, snapshot: list[Tensor]) -> None:
        for tensor, value in zip(self.optimizer.tensors, snapshot, strict=True):
            tensor.copy_(value)

    def table(self) -> Tensor | None:
        if self.change is None:
            return None
        # An early state holds little signal, so its row moves in proportion.
        signal = 1.05 - torch.tensor(self.plan.sigmas[1:]).to(self.change)
        return self.start_table + self.change * signal[:, None, None]

    def _update(self) -> float:
        """One update, accumulated over this process's share of the batch. Returns the loss."""
        progress, size, flow, count = self.progress, self.recipe.batch, self.student, self.teacher.draws.count
        drawn = range(progress.updates * size, (progress.updates + 1) * size)
        chance = torch.rand(self.plan.steps, size, generator=torch.Generator().manual_seed(progress.updates))
        mine, total = processes.share(range(size)), 0.0
        for first in range(0, len(mine), flow.batch_size):
            part = list(mine[first : first + flow.batch_size])
            rows = [int(_shuffled(count, drawn[i] // count)[drawn[i] % count]) for i in part]
            batch = Batch(
                *self.teacher.draws.inputs(rows),
                self.teacher.states(rows).to(flow.device),
                chance[:, part].to(flow.device),
            )
            with memory_guard(len(rows)), torch.enable_grad():
                loss = LOSSES[self.recipe.loss](flow, self.plan, self.table(), batch).sum() / size
                if not loss.requires_grad:
                    raise BossflowError(f"No gradient passes through {flow.name}. Remove no_grad or detach from it.")
                (loss * progress.loss_scale).backward(inputs=self.optimizer.tensors)
            total += loss.item()
        middle = progress.fraction + 0.5 / (self.recipe.updates or math.inf)
        factor = min(max(middle / WARM_UP, 0.02), (1 - middle) / (1 - WARM_UP)) / 3**progress.setbacks
        if not self.optimizer.step(factor, progress.loss_scale):
            if progress.loss_scale == 1:
                raise NotFiniteError("The gradient is not finite.")
            progress.loss_scale /= 2
        progress.updates += 1
        return sum(processes.gather([total]))

    @torch.no_grad()
    def _validate(self) -> float:
        def samples(rows: range) -> Tensor:
            return endpoint(self.student, self.plan, *self.validation.draws.inputs(rows), self.table()).cpu()

        progress, error = self.progress, float(self.validation.errors("Validating", samples).mean())
        progress.validations += 1
        if error > max(100 * progress.best_error, 10 * self.teacher.states([0])[-1].square().mean().item()):
            raise NotFiniteError(f"The validation error is {error:.3g}.")
        if error < progress.best_error:
            progress.best_error, progress.improved, self.best = error, True, self._snapshot()
        elif self.recipe.loss == "auto" and error > SETBACK * progress.best_error:
            progress.setbacks += 1
            self._put(self.best)
        return error

    def _save(self, path: Path) -> None:
        optimizers = [part.state_dict() for part in self.optimizer.parts]
        buffer = io.BytesIO()
        torch.save(
            {"progress": asdict(self.progress), "now": self._snapshot(), "best": self.best, "optimizers": optimizers},
            buffer,
        )
        with replacing(path) as scratch:
            scratch.write_bytes(buffer.getbuffer())

    def resume(self, checkpoint: dict) -> None:
        self.progress, self.best = Progress(**checkpoint["progress"]), checkpoint["best"]
        self._put(checkpoint["now"])
        for part, state in zip(self.optimizer.parts, checkpoint["optimizers"], strict=True):
            part.load_state_dict(state)
        log.info(f"Resuming after update {self.progress.updates}.")

    def run(self, checkpoint: Path | None, track: Callable[[dict[str, float], int], None]) -> None:
        """Train to the end of the budget, and leave the best validated weights in place."""
        progress, error = self.progress, self.progress.best_error
        seconds = self.recipe.minutes and max(60 * self.recipe.minutes - progress.preparing, 1e-3)
        began, saved = time.monotonic() - progress.seconds, time.monotonic()
        with bar("Straightening, %", 100, int(100 * progress.fraction)) as show:
            while progress.fraction < 1:
                try:
                    values = {"loss": self._update()}
                    progress.seconds = processes.gather([time.monotonic() - began])[0]
                    before, used = progress.fraction, progress.updates / (self.recipe.updates or math.inf)
                    progress.fraction = min(used if seconds is None else progress.seconds / seconds, 1.0)
                    if int(progress.fraction * VALIDATIONS) > int(before * VALIDATIONS):
                        values["validation_error"] = error = self._validate()
                except NotFiniteError as cause:
                    raise BossflowError(
                        f"Training diverged by update {progress.updates + 1}. Lower learning_rate. {cause}"
                    ) from cause
                track(values, progress.updates)
                show(completed=100 * progress.fraction, note=f"loss {values['loss']:.3g}, validation error {error:.3g}")
                due = "validation_error" in values or time.monotonic() > saved + SAVE_EVERY
                if checkpoint is not None and due and processes.rank() == 0:
                    self._save(checkpoint)
                    saved = time.monotonic()
        self._put(self.best)
