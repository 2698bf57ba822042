"""Trajectories of the original model, kept on disk as the K+1 states that training needs."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.interpolate
import torch
from torch import Tensor

from bossflow import processes, reference, schedules, solvers
from bossflow.draws import Draws
from bossflow.files import read_tensors, write_tensors
from bossflow.plan import Plan
from bossflow.progress import bar
from bossflow.sampling import first_state, walk
from bossflow.schedules import Array
from bossflow.searching import MAX_INTERVALS, PAPER_INTERVALS
from bossflow.trials import Arena

LADDER = (6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192)
CHECKED_ON = 8
PILOTS = 2


def validation_for(draws: Draws, steps: int, noises: int) -> Arena:
    grid = reference.grid_of(reference.pilot(draws.of("pilot", PILOTS)), min(max(32, 4 * steps), MAX_INTERVALS))
    return Arena(draws.of("validation", noises), reference.accurate(grid))


def cheapest_solver(validation: Arena, steps: int, start_error: float) -> tuple[Plan, int]:
    """The shortest accurate solver whose error is small beside what the student may reach, and the calls spent.

    That is a twentieth of the plan's error, and a hundredth of a plain multistep solver's at the plan's calls.
    """
    count, grid = min(CHECKED_ON, validation.draws.count), np.array(validation.reference.sigmas)
    plain = validation.gap(reference.accurate(schedules.resampled(grid, steps)), count)
    tolerance, spent = min(start_error / 20, plain / 100), steps
    for intervals in (n for n in LADDER if 2 * steps <= n < validation.reference.steps):
        solver, spent = reference.accurate(schedules.resampled(grid, intervals)), spent + intervals
        if validation.gap(solver, count) <= tolerance:
            return solver, spent * count
    return validation.reference, spent * count


def paper_solver(start: float) -> Plan:
    return solvers.euler(schedules.uniform(PAPER_INTERVALS, start))


@dataclass(frozen=True, eq=False)
class Teacher:
    """Trajectories are made in chunks. Every process keeps them all, so the machines need no shared disk."""

    draws: Draws
    solver: Plan
    sigmas: list[float]

    @property
    def chunk(self) -> int:
        return min(self.draws.flow.batch_size, 256, self.draws.count)

    @cached_property
    def _weights(self) -> Tensor:
        """Each kept state, as a row over the solver's [x_0, v_0, …]."""
        grid, times = np.array(self.solver.sigmas), np.array(self.sigmas)
        rows: Array = solvers.adams_dense(grid, reference.ORDER, times)[0]
        if solvers.is_euler(self.solver):
            states = np.r_[np.eye(1, len(grid)), self.solver.table[:, 0].numpy()]
            rows = scipy.interpolate.make_interp_spline(-grid, states, k=1)(-times)
        return torch.tensor(rows, dtype=torch.float32, device=self.draws.flow.device)

    @cached_property
    def _key(self) -> tuple:
        return "teacher", self.draws.fingerprint, self.draws.seed, self.solver.key(), self.sigmas

    def _rows(self, index: int) -> range:
        return range(index * self.chunk, min((index + 1) * self.chunk, self.draws.count))

    @torch.no_grad()
    def _solve(self, index: int) -> Tensor:
        flow, (noise, conditions) = self.draws.flow, self.draws.inputs(self._rows(index))
        states = torch.tensordot(self._weights[:, 0], first_state(flow, self.solver.sigmas[0], noise), 0)
        for k, (velocity, _) in enumerate(walk(flow, self.solver, noise, conditions)):
            states += torch.tensordot(self._weights[:, k + 1], velocity, 0)
        states[0] = first_state(flow, self.sigmas[0], noise)  # where the student starts
        return states.cpu()

    def make(self, deadline: float) -> "Teacher":
        """Solve what is not yet on disk. At the `deadline`, stop, and return a teacher of fewer trajectories."""
        chunks = range(-(-self.draws.count // self.chunk))
        with bar("Teacher trajectories", len(chunks)) as update:
            for first in chunks[:: processes.count()]:
                paths = {
                    i: self.draws.store.path((self._key, self._rows(i)))
                    for i in chunks[first : first + processes.count()]
                }
                missing = sorted(set(processes.gather([i for i, path in paths.items() if not path.exists()])))
                for index, states in processes.gather([(i, self._solve(i)) for i in processes.share(missing)]):
                    write_tensors(paths[index], {"states": states})
                update(advance=len(paths))
                if any(processes.gather([time.monotonic() > deadline])):
                    return replace(self, draws=self.draws.of("train", self._rows(max(paths)).stop))
        return self

    def states(self, rows: Sequence[int]) -> Tensor:
        """(K+1, len(rows), *shape)."""
        needed = {row // self.chunk for row in rows}
        chunks = {i: read_tensors(self.draws.store.path((self._key, self._rows(i))))["states"] for i in needed}
        return torch.stack([chunks[row // self.chunk][:, row % self.chunk] for row in rows], 1)

    def state(self, sigma: float, rows: range) -> Tensor:
        return self.states(rows)[self.sigmas.index(sigma)]
