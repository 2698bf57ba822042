"""The losses. Each makes K model calls a trajectory, and returns one value a trajectory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bossflow.flow import Conditions, Flow
from bossflow.plan import Plan
from bossflow.sampling import endpoint
from bossflow.trials import squared_errors


@dataclass(frozen=True)
class Batch:
    noise: Tensor
    conditions: Conditions
    states: Tensor  # the teacher's, at the plan's times: (K+1, batch, *shape)
    chance: Tensor  # uniform on [0, 1): (K, batch)


def paper(flow: Flow, plan: Plan, table: Tensor | None, batch: Batch) -> Tensor:
    """Phase 2 of BOSS. With the teacher's states x_k at the plan's times τ_k,

    Σ_k ‖v(x_k, τ_k) − (x_{k+1} − x_k) / (τ_{k+1} − τ_k)‖².
    """
    x, tau = batch.states, plan.sigmas
    terms = [
        squared_errors(flow.velocity(x[k], tau[k], batch.conditions), (x[k + 1] - x[k]) / (tau[k + 1] - tau[k]))
        for k in range(plan.steps)
    ]
    return torch.stack(terms).sum(0)


def _on_chords(flow: Flow, start: float, batch: Batch, times: Tensor) -> Tensor:
    """The same regression on the straight line from noise to sample, at `times` (K, batch)."""
    slope = (batch.states[0] - batch.states[-1]) / start
    points = [batch.states[-1] + sigma.reshape(-1, *[1] * len(flow.shape)) * slope for sigma in times]
    terms = [
        squared_errors(flow.velocity(x, sigma, batch.conditions), slope) for x, sigma in zip(points, times, strict=True)
    ]
    return torch.stack(terms).sum(0)


def reflow(flow: Flow, plan: Plan, table: Tensor | None, batch: Batch) -> Tensor:
    """Liu, Gong and Liu (2023): chords at random times."""
    return _on_chords(flow, plan.sigmas[0], batch, plan.sigmas[0] * (1 - batch.chance))


def distill(flow: Flow, plan: Plan, table: Tensor | None, batch: Batch) -> Tensor:
    """Their K-step distillation: chords at the plan's times only."""
    times = torch.tensor(plan.sigmas[:-1]).to(batch.chance)
    return _on_chords(flow, plan.sigmas[0], batch, times[:, None].expand_as(batch.chance))


def auto(flow: Flow, plan: Plan, table: Tensor | None, batch: Batch) -> Tensor:
    """The distance of the student's own sample from the teacher's.

    The student is called at the states that it really reaches, and backpropagation weights each step by its effect on
    the endpoint. The root keeps a few samples that land on another mode from ruling the gradient.
    """
    return (squared_errors(endpoint(flow, plan, batch.noise, batch.conditions, table), batch.states[-1]) + 1e-30).sqrt()


LOSSES: dict[str, Callable[[Flow, Plan, Tensor | None, Batch], Tensor]] = {
    loss.__name__: loss for loss in (auto, paper, reflow, distill)
}
