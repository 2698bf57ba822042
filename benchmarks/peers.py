"""The research peers, written from their papers, and the paper's own claim.

GITS (Chen et al., ICML 2024) picks times by dynamic programming, for iPNDM (Zhang and Chen, ICLR 2023).
LD3 (Tong et al., ICLR 2025) learns the solver's times, and the times that the model is told, by backpropagation.
Both get bossflow's recording and validation noises, which cost far less than their papers' own.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import typer
from torch import Tensor

import bossflow
from benchmarks.common import STORE, Bench, bench, report
from bossflow.evaluation.statistics import ratio
from bossflow.flow import Conditions, Flow
from bossflow.reference import PILOT_INTERVALS, Recording
from bossflow.sampling import first_state
from bossflow.searching import uniform_euler
from bossflow.searching.bellman import jump_costs
from bossflow.searching.budget import Effort
from bossflow.searching.times import candidate_times
from bossflow.trials import Arena, squared_errors

IPNDM = ((1,), (3 / 2, -1 / 2), (23 / 12, -16 / 12, 5 / 12), (55 / 24, -59 / 24, 37 / 24, -9 / 24))
DISCOUNTS = (0.85, 1.0, 1.15, 1.4, 1.8)
RATES = (0.03, 0.1)
EPOCHS, BATCH = 5, 4


@dataclass(frozen=True)
class Sampler:
    """iPNDM, on the velocity, or for a diffusion model on the noise against σ/(1−σ), as published."""

    sigmas: Tensor
    queries: Tensor  # the times that the model is told
    order: int
    on_noise: bool

    def __call__(self, flow: Flow, noise: Tensor, conditions: Conditions) -> Tensor:
        signal = 1 - self.sigmas if self.on_noise else torch.ones_like(self.sigmas)
        y, slopes = first_state(flow, flow.convention.start, noise) / signal[0], []
        for step, query in zip((self.sigmas / signal).diff(), self.queries, strict=True):
            x = y * (1 - query) if self.on_noise else y
            velocity = flow.velocity(x, query, conditions)
            slopes = [x + (1 - query) * velocity if self.on_noise else velocity, *slopes][: self.order]
            y = y + step * sum(weight * slope for weight, slope in zip(IPNDM[len(slopes) - 1], slopes, strict=True))
        return y

    def errors(self, arena: Arena) -> np.ndarray:
        key, draws = (self.sigmas, self.queries, self.order, self.on_noise), arena.draws
        return arena.errors("iPNDM", lambda rows: draws.cached(key, rows, partial(self, draws.flow)))


def gits_times(recording: Recording, steps: int, discount: float, on_noise: bool) -> Tensor:
    """V(j, k) = min over i of c_ji + discount·V(i, k−1), where c is the distance that an Euler jump misses by."""
    grid = candidate_times(recording)
    costs = np.sqrt(jump_costs(recording.gram.sum(0), grid, *recording.rows(grid))) / (1 - on_noise * grid)
    value, paths = costs[:, -1], [[j, len(grid) - 1] for j in range(len(grid))]
    for _ in range(steps - 1):
        totals = costs + discount * value
        value, paths = totals.min(1), [[j, *paths[i]] for j, i in enumerate(totals.argmin(1))]
    return torch.tensor(grid[paths[0]], dtype=torch.float32)


def gits(recording: Recording, validation: Arena, steps: int) -> tuple[Sampler, int]:
    """The best discount and variable at order 2, then the best order. Also the calls that this tuning took."""
    variables = (False, True) if recording.draws.flow.convention.betas else (False,)
    tried = [
        Sampler(times := gits_times(recording, steps, discount, on_noise), times[:-1], 2, on_noise)
        for discount in DISCOUNTS
        for on_noise in variables
    ]
    best = min(tried, key=lambda sampler: sampler.errors(validation).mean())
    tried += [replace(best, order=order) for order in (3, 4)]
    return min(tried, key=lambda sampler: sampler.errors(validation).mean()), len(
        tried
    ) * validation.draws.count * steps


def ld3(recording: Recording, validation: Arena, start: Sampler) -> tuple[Sampler, int]:
    """From GITS's tuned solver, keeping the best epoch of any rate. Also the forward calls that this took.

    The loss is the error that the benchmark measures, so LD3's freedom to move the noise, which trades that error
    for LPIPS, is off.
    """
    draws, steps, top = recording.draws, len(start.queries), recording.draws.flow.convention.start
    ends = torch.cat([recording.states(0.0, rows) for rows in draws.batches()])

    def sampler(learnt: Tensor) -> Sampler:
        gaps = (learnt[0] + (-start.sigmas.diff()).log()).softmax(0)
        sigmas = top * torch.cat([gaps.flip(0).cumsum(0).flip(0), torch.zeros(1)]).clamp(max=1)
        # A diffusion model's times move in log signal-to-noise, and a flow's by a share of their step.
        reach = sigmas[:-1] * (1 - sigmas[:-1]) if draws.flow.convention.betas else -sigmas.diff()
        return replace(start, sigmas=sigmas, queries=(sigmas[:-1] + 0.2 * reach * learnt[1]).clamp(1e-4, top))

    def train(rate: float) -> Tensor:
        learnt, epochs = torch.zeros(2, steps, requires_grad=True), []
        optimizer, order = torch.optim.Adam([learnt], rate), torch.Generator().manual_seed(0)
        for epoch in range(EPOCHS):
            optimizer.param_groups[0]["lr"] = rate * (1 - epoch / EPOCHS)
            for rows in torch.randperm(draws.count, generator=order).split(BATCH):
                optimizer.zero_grad()
                samples = sampler(learnt)(draws.flow, *draws.inputs(rows.tolist()))
                squared_errors(samples, ends[rows]).mean().log().backward(inputs=[learnt])
                optimizer.step()
            epochs.append(learnt.detach().clone())
        return torch.stack(epochs)

    key = "ld3", draws.fingerprint, start.sigmas, start.order, start.on_noise, EPOCHS, BATCH
    tried = [sampler(epoch) for rate in RATES for epoch in draws.store.cached((key, rate), partial(train, rate))]
    best = min([start, *tried], key=lambda found: found.errors(validation).mean())
    return best, len(tried) * steps * (draws.count + validation.draws.count)


def papers_claim(b: Bench, arena: Arena, model: str) -> None:
    for steps, plan in bossflow.search(b.draws.flow, [4, 6, 8], method="bellman", cache=STORE).items():
        bellman, uniform = arena.trial(plan), arena.trial(uniform_euler(b.draws.flow, steps))
        gain = ratio(uniform.errors, bellman.errors).model_dump()
        report(f"bellman-{model}-{steps}", bellman=bellman.error, uniform=uniform.error, gain=gain)


def main(model: str, noises: int = 64) -> None:
    with bench(model) as b:
        arena, recording, effort = b.arena(noises), b.rivals.recording, Effort()
        validation = Arena(b.draws.of("validation", effort.validation), recording.solver)
        shared = effort.pilots * PILOT_INTERVALS + (effort.trajectories + effort.validation) * effort.intervals
        for steps in (4, 6, 10):
            plan = b.search(steps)
            ours, (tuned, tuning) = arena.trial(plan), gits(recording, validation, steps)
            learnt, learning = ld3(recording, validation, tuned)
            peers = {"gits": (tuned, shared + tuning), "ld3": (learnt, shared + tuning + learning)}
            found = {
                name: {
                    "error": (errors := peer.errors(arena)).mean(),
                    "gain": ratio(errors, ours.errors).model_dump(),
                    "calls": calls,
                }
                for name, (peer, calls) in peers.items()
            }
            backward = len(RATES) * EPOCHS * steps * effort.trajectories
            report(
                f"peers-{model}-{steps}", ours=ours.error, calls=plan.provenance["calls"], backward=backward, **found
            )
        if model == "demo":
            papers_claim(b, arena, model)


if __name__ == "__main__":
    typer.run(main)
