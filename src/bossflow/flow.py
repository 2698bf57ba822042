"""A model, seen as a velocity field in bossflow's convention."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from bossflow.convention import Convention
from bossflow.errors import BossflowError, NotFiniteError, whole_number
from bossflow.identity import Model, checksum, weights_of
from bossflow.store import digest

if TYPE_CHECKING:
    from bossflow.plan import Plan

Conditions = Tensor | Sequence[Any] | None
HALF = (torch.bfloat16, torch.float16)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Flow:
    """Made by `load`, `from_pipeline` or `from_callable`."""

    predict: Callable[[Any, Tensor, Tensor, Conditions], Tensor]  # the model's output for (network, x, σ, conditions)
    shape: tuple[int, ...]  # of one sample
    name: str
    batch_size: int
    network: nn.Module | None = None  # the weights that straightening copies and trains
    convention: Convention = field(default_factory=Convention)
    conditions: Conditions = None  # to draw from
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32
    revision: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)  # settings that change the velocity, as JSON
    patches: tuple[int, int] | None = None  # rows and columns of a packed latent's 2×2 patches
    decode: Callable[[Tensor], Tensor] | None = None  # samples to images (batch, 1 or 3, height, width) in [0, 1]
    own_solver: "Callable[[int], Plan | None] | None" = None  # how the model's makers sample it in K calls
    release: Callable[[], None] = lambda: None  # puts offloaded weights back after a job
    teacher: "Flow | None" = None  # the model that this one was straightened from
    origin: dict[str, Any] = field(default_factory=dict)  # the arguments for `load` that open this model again
    context: str | None = None  # a digest of all else that decides the velocity, or None if that is unknown
    lora_targets: str = ".*"  # the linear and convolution layers that a LoRA adapts

    def __repr__(self) -> str:
        return f"Flow({self.name!r}, shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def velocity(self, x: Tensor, sigma: float | Tensor, conditions: Conditions = None) -> Tensor:
        """dx/dσ at x (batch, *shape), for one σ or one per sample."""
        sigmas = torch.as_tensor(sigma, dtype=x.dtype, device=x.device).expand(len(x))
        wide = sigmas.reshape(-1, *[1] * len(self.shape))
        # The division also copies x, so a model that writes into its input does no harm.
        with memory_guard(len(x)):
            output = self.predict(self.network, x / self.convention.scale(wide), sigmas.clone(), conditions)
        velocity = self.convention.velocity(self._checked(output, x), x, wide)
        if not velocity.isfinite().all():
            self._refuse_not_finite(sigmas.max().item())
        return velocity

    def _checked(self, output: Any, x: Tensor) -> Tensor:
        if not isinstance(output, Tensor):
            raise BossflowError(f"The model returned a {type(output).__name__}. Return the velocity as a tensor.")
        if output.shape != x.shape:
            raise BossflowError(
                f"The model returned shape {tuple(output.shape)} for an input of shape {tuple(x.shape)}. "
                "The velocity must have the input's shape."
            )
        return output.to(x, copy=True)  # the model may reuse its output's memory

    def _refuse_not_finite(self, sigma: float) -> None:
        fix = "Check the model and the scale of its input."
        if self.dtype == torch.float16:
            fix = "float16 may have overflowed: use bfloat16 or float32."
        elif sigma == 1:
            fix = "If its velocity is infinite at pure noise, start just after it: from_callable(..., start=0.999)."
        raise NotFiniteError(f"The model returned NaN or infinity at σ={sigma:.4g} (1 is noise, 0 is data). {fix}")

    def pick(self, indices: Sequence[int]) -> Conditions:
        """The conditions at `indices`, which wrap around."""
        if self.conditions is None:
            return None
        rows = [index % len(self.conditions) for index in indices]
        if isinstance(self.conditions, Tensor):
            return self.conditions[rows].to(self.device)
        return [self.conditions[row] for row in rows]

    def describe(self) -> Model:
        return Model(
            name=self.name,
            revision=self.revision,
            shape=self.shape,
            patches=self.patches,
            dtype=str(self.dtype).removeprefix("torch."),
            diffusion=bool(self.convention.betas),
            arguments=self.arguments,
            weights=None if self.network is None else weights_of(self.network),
        )

    @cached_property
    def probe(self) -> tuple[Tensor, Tensor, Conditions]:
        """Arguments for `velocity` that are the same in every run."""
        x = torch.randn(2, *self.shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        return x, self.convention.start * torch.tensor([0.8, 0.3], device=self.device), self.pick([0, 1])

    def fingerprint(self) -> str:
        """A digest that changes with the velocity field. Without a `context`, that takes 2 calls."""
        with torch.no_grad():
            behaviour = self.context or self.velocity(*self.probe)
        weights = None if self.network is None else checksum(self.network)
        return digest(weights, behaviour, self.shape, self.dtype, self.convention, self.arguments, self.conditions)


@contextmanager
def memory_guard(batch: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA has an exception of its own; the CPU and MPS allocators raise a RuntimeError.
        if isinstance(error, MemoryError) or any(s in str(error) for s in ("out of memory", "can't allocate memory")):
            raise BossflowError(f"Out of memory at a batch of {batch}. Lower batch_size (--batch-size).") from error
        raise


@contextmanager
def evaluating(network: nn.Module | None) -> Iterator[None]:
    """Turn off dropout and running statistics for a while, then put every layer back as it was."""
    training = [] if network is None else [layer for layer in network.modules() if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


def precision(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Compute in half precision if `dtype` is one, even where the weights being trained are float32."""
    return torch.autocast(device.type, dtype if dtype in HALF else None, enabled=dtype in HALF)


def pixels(x: Tensor) -> Tensor:
    return (x / 2 + 0.5).clamp(0, 1)


def batch_size_for(shape: Sequence[int], wanted: int | None) -> int:
    """By default, about 50,000 numbers a batch: 16 CIFAR images, or one latent of a large model."""
    return max(1, 51_200 // prod(shape)) if wanted is None else whole_number("batch_size", wanted)


def from_callable(
    fn: Callable[..., Tensor],
    shape: Sequence[int],
    *,
    noise_at: int,
    conditions: Conditions = None,
    start: float = 1.0,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    batch_size: int | None = None,
    decode: Callable[[Tensor], Tensor] | None = None,
    name: str | None = None,
) -> Flow:
    """Wrap `fn(x, t)`, or `fn(x, t, condition)`, which returns dx/dt for x (batch, *shape) and t (batch,).

    `noise_at` is the t of pure noise, 0 or 1. `conditions` is a tensor or sequence to draw from. `start` is the
    largest σ at which `fn` is finite. An `nn.Module` gives its own device and dtype, and can be straightened.
    `decode` turns samples into images in [0, 1]; by default 1 or 3 channels in [-1, 1] count as an image.
    """
    if not callable(fn):
        raise BossflowError(f"fn must be a function or an nn.Module, not a {type(fn).__name__}.")
    if noise_at not in (0, 1):
        raise BossflowError(f"noise_at is the time of pure noise, 0 or 1, not {noise_at!r}.")
    if not isinstance(shape, Sequence) or not 1 <= len(shape) <= 8:
        raise BossflowError(f"shape is the shape of one sample, such as (2,) or (3, 32, 32), not {shape!r}.")
    if conditions is not None and (isinstance(conditions, str) or not len(conditions)):
        raise BossflowError("conditions must be a tensor or a list with at least one entry, or None.")
    if not 0 < start <= 1:
        raise BossflowError(f"start must be above 0 and at most 1, not {start!r}.")
    shape = tuple(whole_number("Each entry of shape", n) for n in shape)
    network = fn if isinstance(fn, nn.Module) else None
    tensors = () if network is None else chain(network.parameters(), network.buffers())
    weight = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    dtype = dtype or (None if weight is None else weight.dtype)
    place = torch.device(device or ("cpu" if weight is None else weight.device))

    def predict(model: nn.Module | None, x: Tensor, sigma: Tensor, given: Conditions) -> Tensor:
        kind = dtype or x.dtype
        t = (sigma if noise_at else 1 - sigma).to(torch.promote_types(kind, torch.float32))
        with evaluating(model), precision(place, kind):
            output = (fn if model is None else model)(x.to(kind), t, *(() if given is None else (given,)))
        return -output if noise_at == 0 and isinstance(output, Tensor) else output

    return Flow(
        predict=predict,
        shape=shape,
        name=name or getattr(fn, "__name__", type(fn).__name__),
        batch_size=batch_size_for(shape, batch_size),
        network=network,
        convention=Convention(limit=start),
        conditions=conditions,
        device=place,
        dtype=dtype or torch.float32,
        decode=decode or (pixels if len(shape) == 3 and shape[0] in (1, 3) else None),
    )
