"""Recording accurate trajectories, and reducing them to Gram matrices.

Every state of a trajectory is a fixed combination of [x_0, v_0, …, v_{M−1}]. So the inner products of those M+1
vectors, per band, answer every least-squares question about the recording, whatever the size of a sample.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.special
import torch
from torch import Tensor

from bossflow import processes, schedules, solvers
from bossflow.bands import Bands, Basis, basis_for, rings_for, unpacked_shape
from bossflow.draws import Draws
from bossflow.flow import Conditions, Flow
from bossflow.plan import Plan
from bossflow.sampling import first_state, walk
from bossflow.schedules import Array

ORDER = 2  # with its corrector, third order. One more was no better on smooth models, and unstable on CIFAR.
PILOT_INTERVALS = 32


def accurate(grid: Array) -> Plan:
    return solvers.adams(grid, ORDER, corrector=True).but(name="Reference")


def basis_of(flow: Flow, bands: Bands) -> Basis:
    return basis_for(bands, flow.shape, flow.patches, torch.device("cpu"), torch.float32)


def added_up(parts: Tensor) -> Tensor:
    return torch.stack(processes.gather([parts])).sum(0)


@dataclass(frozen=True, eq=False)
class Recording:
    draws: Draws
    solver: Plan
    rings: Bands

    @property
    def grid(self) -> Array:
        return np.array(self.solver.sigmas)

    def vectors(self, rows: range) -> Tensor:
        """[x_0, v_0, …, v_{M−1}] of a batch, as (M+1, batch, *shape)."""
        flow = self.draws.flow

        def record(noise: Tensor, conditions: Conditions) -> Tensor:
            vectors = torch.empty(self.solver.steps + 1, *noise.shape, dtype=torch.float32)
            vectors[0] = first_state(flow, self.solver.sigmas[0], noise)
            for k, (velocity, _) in enumerate(walk(flow, self.solver, noise, conditions)):
                vectors[k + 1] = velocity
            return vectors

        return self.draws.cached(("vectors", self.solver.key()), rows, record)

    @cached_property
    def gram(self) -> Array:
        """Mean inner products (rings, M+1, M+1) of the vectors."""
        basis, size = basis_of(self.draws.flow, self.rings), self.solver.steps + 1
        total = torch.zeros(self.rings.count, size, size, dtype=torch.float64)
        for rows in self.draws.each(f"Recording ({self.draws.split})"):
            total += basis.gram(torch.stack([basis.split(vector) for vector in self.vectors(rows)]))
        return added_up(total).numpy() / self.draws.count

    def rows(self, sigmas: Array) -> tuple[Array, Array]:
        """The combinations of the vectors that give the states and the velocities at `sigmas`."""
        return solvers.adams_dense(self.grid, ORDER, sigmas)

    def states(self, sigma: float, rows: range) -> Tensor:
        weights = torch.tensor(self.rows(np.array([sigma]))[0][0], dtype=torch.float32)
        return torch.tensordot(weights, self.vectors(rows), 1)

    def energy(self, rows: Array) -> Array:
        """Mean squares (rings, n) of n combinations."""
        return ((rows @ self.gram) * rows).sum(-1).clip(min=0)

    def gain(self, sigmas: Array) -> Array:
        """How much an error at each σ grows by the end (rings, n): final energy over current energy."""
        energy = self.energy(self.rows(np.r_[sigmas, 0])[0])
        return energy[:, -1:] / energy[:, :-1].clip(min=1e-30)


def record(draws: Draws, grid: Array) -> Recording:
    return Recording(draws, accurate(grid), rings_for(unpacked_shape(draws.flow.shape, draws.flow.patches)))


def pilot(draws: Draws) -> tuple[Array, Array]:
    """A wide grid, and the effort that each of its intervals deserves.

    The grid reaches from 1−σ = 10⁻⁵ to σ = 10⁻⁵, so it finds the bends of data of any scale. A step's error is the
    gap between predictor and corrector, times its gain. That grows as the step's cube, so equal shares of its
    cube root give equal errors.
    """
    start = draws.flow.convention.start
    top = min(scipy.special.logit(start), 11.5)
    logits = 1.5 * np.sinh(np.linspace(np.arcsinh(top / 1.5), np.arcsinh(min(-11.5, top - 4) / 1.5), PILOT_INTERVALS))
    grid = np.r_[start, scipy.special.expit(logits[1:]), 0]
    recording = record(draws, grid)
    corrected, predicted = recording.rows(grid[1:])[0], recording.solver.table[:, 0].numpy()
    effort = (recording.energy(corrected - predicted) * recording.gain(grid[1:])).sum(0) ** (1 / 6)
    # A straight stretch still gets some points: the pilot's few noises may have missed a bend there.
    return grid, effort / max(effort.sum(), 1e-30) - 0.25 * np.diff(grid) / start


def grid_of(efforts: tuple[Array, Array], intervals: int) -> Array:
    return schedules.resampled(efforts[0], intervals, efforts[1])
