"""Fitting a plan's table in closed form, one step at a time.

Step k runs the plan so far, calls the model at the state really reached, and regresses the reference's next state
on [x_0, v_0, …, v_k] in each band. So each step also repairs the errors before it.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bossflow.bands import Bands, rings_for, unpacked_shape
from bossflow.draws import Draws
from bossflow.flow import Conditions
from bossflow.plan import Plan
from bossflow.progress import bar
from bossflow.reference import added_up, basis_of
from bossflow.sampling import first_state
from bossflow.schedules import Array
from bossflow.stepper import Stepper
from bossflow.store import digest

States = Callable[[float, range], Tensor]  # the reference's states at a σ, for a batch of draws

FOLDS = 4
PULLS = (0.0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1e3)  # towards the weights that all bands would share
MAX_AXES = 16


def bands_for(draws: Draws, states: States) -> Bands:
    """Fine rings, crossed with the principal axes of the samples' channels."""
    flow = draws.flow
    shape = unpacked_shape(flow.shape, flow.patches)
    channels, rings = shape[0], rings_for(shape, fine=True)
    if not rings.edges or not 1 < channels <= MAX_AXES:
        return rings
    moments = torch.zeros(channels, channels, dtype=torch.float64)
    for rows in draws.batches():
        ends = basis_of(flow, Bands()).split(states(0.0, rows))
        values = ends.reshape(len(rows), channels, -1).double()
        moments += (values @ values.mT).sum(0)
    axes = torch.linalg.eigh(added_up(moments)).eigenvectors.T.flip(0)
    axes *= axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()
    return Bands(edges=rings.edges, axes=axes.tolist())


def _solve(gram: Tensor, pull: float, prior: Tensor | float) -> Tensor:
    """Ridge regression of the last vector of `gram` (..., n+1, n+1) on the others, towards `prior`."""
    ridge = (pull + 1e-12) * gram[..., :-1, :-1].diagonal(dim1=-2, dim2=-1) + 1e-30
    return torch.linalg.solve(gram[..., :-1, :-1] + ridge.diag_embed(), gram[..., :-1, -1] + ridge * prior)


def regress(folds: Tensor) -> tuple[Tensor, float]:
    """Weights (bands, n), and their cross-validated error, from Gram matrices (folds, bands, n+1, n+1).

    A band of few coefficients overfits, so it is pulled towards the shared weights as hard as cross-validation asks.
    """

    def weights(gram: Tensor, pull: float) -> Tensor:
        return _solve(gram, pull, _solve(gram.sum(-3, keepdim=True), 0.0, 0.0))

    def held_out_error(pull: float) -> float:
        miss = torch.nn.functional.pad(weights(folds.sum(0) - folds, pull), (0, 1), value=-1.0)
        return torch.einsum("fbi,fbij,fbj->", miss, folds, miss).item()

    error, pull = min((held_out_error(pull), pull) for pull in PULLS)
    return weights(folds.sum(0), pull), error


def _replayed_call(draws: Draws, plan: Plan, history: list[Tensor], noise: Tensor, conditions: Conditions) -> Tensor:
    """The next velocity, at the state that the stored velocities lead to."""
    x = first_state(draws.flow, plan.sigmas[0], noise)
    stepper = Stepper(plan, x, draws.flow.patches)
    for velocity in history:
        x = stepper.step(velocity.to(x.device))
    return draws.flow.velocity(x, plan.sigmas[len(history)], conditions).float()


def fit(draws: Draws, states: States, sigmas: Array, bands: Bands) -> tuple[Plan, float]:
    """The plan at `sigmas` and its cross-validated endpoint error, for one model call a step and a trajectory."""
    steps, basis = len(sigmas) - 1, basis_of(draws.flow, bands)
    table = torch.zeros(steps, bands.count, steps + 1, dtype=torch.float64)
    calls: list[str] = []  # the names of the stored velocities
    with bar(f"Fitting {steps} steps", steps) as update:
        for k in range(steps):
            so_far = Plan.of_table("Fitted", sigmas, table, bands)
            calls.append(digest("fit", sigmas[: k + 1], table[:k, :, : k + 1], bands if k else None))
            folds = torch.zeros(FOLDS, bands.count, k + 3, k + 3, dtype=torch.float64)
            for rows in draws.batches():
                history: list[Tensor] = []
                for call in calls:
                    history.append(draws.cached(call, rows, partial(_replayed_call, draws, so_far, history)))
                first, target = (
                    first_state(draws.flow, sigmas[0], draws.inputs(rows)[0]).cpu(),
                    states(sigmas[k + 1], rows),
                )
                spectra = torch.stack([basis.split(vector) for vector in (first, *history, target)])
                for row in rows[:FOLDS]:
                    folds[row % FOLDS] += basis.gram(spectra[:, row - rows.start :: FOLDS])
            table[k, :, : k + 2], error = regress(added_up(folds))
            update(advance=1)
    return Plan.of_table("Fitted", sigmas, table, bands), error / draws.count
