"""What bossflow needs to know of any diffusers pipeline."""

import inspect
from typing import Any

from torch import nn

from bossflow.errors import BossflowError

DENOISERS = ("transformer", "transformer_2", "unet")
GUIDANCE = ("guidance_scale", "guidance_scale_2", "true_cfg_scale", "guidance_rescale")
FROM_A_PICTURE = (
    "A plan starts from pure noise, and each step uses all those before it, so it cannot join a run part-way, as "
    "image-to-image and inpainting do. Use a stock scheduler for those."
)


def denoisers(pipe: Any) -> nn.ModuleDict:
    found = {name: part for name in DENOISERS if isinstance(part := vars(pipe).get(name), nn.Module)}
    if not found or getattr(pipe, "scheduler", None) is None:
        raise BossflowError(f"{type(pipe).__name__} is not a pipeline with a scheduler and a transformer or U-Net.")
    return nn.ModuleDict(found)


def parameters(pipe: Any) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(pipe.__call__).parameters)


def check_starts_from_noise(pipe: Any) -> None:
    if {"strength", "mask_image"} & set(parameters(pipe)):
        raise BossflowError(f"{type(pipe).__name__} is not supported. {FROM_A_PICTURE}")


def patches_of(pipe: Any, shape: tuple[int, ...], height: int | None, width: int | None) -> tuple[int, int] | None:
    """The rows and columns of 2×2 patches, if a latent of this shape is packed as Flux and Qwen-Image pack theirs."""
    if len(shape) != 2 or not hasattr(pipe, "_unpack_latents"):
        return None
    rows, columns = (
        (size or pipe.default_sample_size * pipe.vae_scale_factor) // (2 * pipe.vae_scale_factor)
        for size in (height, width)
    )
    if rows * columns != shape[0] or shape[1] % 4:
        raise BossflowError(f"{type(pipe).__name__} packs its latents in a way that bossflow does not know.")
    return rows, columns
