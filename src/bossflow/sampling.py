"""Noise from seeds, and running a plan on a flow."""

import warnings
from collections import deque
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from bossflow.errors import BossflowError, NotFiniteError, whole_number
from bossflow.flow import Conditions, Flow, memory_guard
from bossflow.plan import Plan
from bossflow.stepper import Stepper

MAX_SEED = 2**32 - 1  # PyTorch's CPU generator reads no more bits


def noise_from(seeds: Iterable[int], shape: tuple[int, ...]) -> Tensor:
    """One unit Gaussian sample a seed, whatever the batch or the device."""
    generator = torch.Generator()
    return torch.stack([torch.randn(shape, generator=generator.manual_seed(seed)) for seed in seeds])


def first_state(flow: Flow, sigma: float, noise: Tensor) -> Tensor:
    """The state whose input to the model is `noise`."""
    return noise.to(flow.device, torch.promote_types(noise.dtype, torch.float32)) * flow.convention.scale(sigma)


def walk(
    flow: Flow, plan: Plan, noise: Tensor, conditions: Conditions, table: Tensor | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Run one batch. Each call yields its velocity and the state that follows."""
    x = first_state(flow, plan.sigmas[0], noise)
    stepper = Stepper(plan, x, flow.patches, table)
    for sigma in plan.sigmas[:-1]:
        velocity = flow.velocity(x, sigma, conditions)
        x = stepper.step(velocity)
        yield velocity, x


def endpoint(flow: Flow, plan: Plan, noise: Tensor, conditions: Conditions, table: Tensor | None = None) -> Tensor:
    with memory_guard(len(noise)):
        [(_, x)] = deque(walk(flow, plan, noise, conditions, table), maxlen=1)
    if not x.isfinite().all():
        raise NotFiniteError(f"The plan {plan.name!r} overflowed on this model. Search again.")
    return x


def check_fits(flow: Flow, plan: Plan) -> None:
    """Refuse a plan that cannot be meant for this flow, and warn of one that was found for other weights."""
    if not isinstance(plan, Plan):
        raise BossflowError(f"Expected a plan, not a {type(plan).__name__}. Use bossflow.search or load_plan.")
    if plan.model is None:
        return
    made_for, given = plan.model, flow.describe()
    known = made_for.weights is not None and given.weights is not None and bool(given.weights.probes)
    difference = made_for.weights.differs(given.weights) if made_for.weights and given.weights else None
    resized = known and not difference and len(made_for.shape) == len(flow.shape) > 1
    if made_for.shape != flow.shape and not resized:
        raise BossflowError(
            f"This plan is for {made_for.name} with samples of shape {made_for.shape}, "
            f"but {flow.name} has shape {flow.shape}. Search again for this model."
        )
    if made_for.diffusion != given.diffusion:
        raise BossflowError(f"This plan is for {made_for.name}, which has another noise path. Search again.")
    if difference:
        warnings.warn(f"This plan was found for another model, {made_for.name}: {difference}.", stacklevel=3)


def checked_noise(flow: Flow, noise: Tensor) -> Tensor:
    if not isinstance(noise, Tensor) or noise.shape[1:] != flow.shape or not len(noise):
        found = tuple(noise.shape) if isinstance(noise, Tensor) else type(noise).__name__
        raise BossflowError(f"noise must be a tensor of shape (batch, {', '.join(map(str, flow.shape))}), not {found}.")
    if not noise.isfinite().all():
        raise BossflowError("noise holds NaN or infinity. It should be unit Gaussian.")
    return noise


@torch.no_grad()
def sample(
    flow: Flow,
    plan: Plan,
    *,
    noise: Tensor | None = None,
    seeds: Iterable[int] | None = None,
    conditions: Conditions = None,
) -> Tensor:
    """Samples (batch, *shape) in the model's own space, neither clamped nor decoded.

    Give unit Gaussian `noise`, or `seeds`. `conditions` has one entry a sample; by default the sample with seed (or
    row) i takes the flow's condition i, wrapping around.
    """
    check_fits(flow, plan)
    if seeds is not None and noise is None and isinstance(seeds, Iterable):
        indices = [
            whole_number("A seed", seed.item() if isinstance(seed, Tensor) else seed, 0, MAX_SEED) for seed in seeds
        ]
    elif noise is not None and seeds is None:
        indices = list(range(len(checked_noise(flow, noise))))
    else:
        raise BossflowError("Give either noise= or a list of seeds=, such as seeds=range(8).")
    if not indices:
        raise BossflowError("seeds is empty. Give at least one.")
    if conditions is not None and flow.conditions is None:
        raise BossflowError(f"{flow.name} takes no conditions. Leave them out, or give some when you make the flow.")
    if conditions is not None and (isinstance(conditions, str) or len(conditions) != len(indices)):
        raise BossflowError(f"conditions must be a list or tensor with one entry for each of {len(indices)} samples.")
    if conditions is not None and isinstance(flow.conditions, Tensor):
        conditions = torch.as_tensor(conditions, device=flow.device)
    batches = []
    try:
        for first in range(0, len(indices), flow.batch_size):
            rows = slice(first, first + flow.batch_size)
            z = noise_from(indices[rows], flow.shape) if noise is None else noise[rows]
            batches.append(
                endpoint(flow, plan, z, flow.pick(indices[rows]) if conditions is None else conditions[rows])
            )
    finally:
        flow.release()
    return torch.cat(batches)
