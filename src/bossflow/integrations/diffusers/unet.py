"""A bare diffusers U-Net and its scheduler's configuration, as a flow."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from bossflow import solvers
from bossflow.convention import Convention, of_scheduler
from bossflow.errors import BossflowError
from bossflow.flow import Conditions, Flow, batch_size_for, evaluating, pixels, precision
from bossflow.progress import log
from bossflow.sampling import sample
from bossflow.store import digest

UNETS = ("UNet2DModel", "UNet1DModel")
WORTH_BFLOAT16 = 10**7  # weights; a smaller network is bound by memory, not arithmetic
CHECK_TIMES = (1, 0.98, 0.94, 0.85, 0.65, 0.35, 0)  # as in any good plan, short steps first
HARMLESS = 1e-3  # bfloat16's squared error over the samples' mean square


def _scheduler(folder: Path) -> Any:
    folder = folder / "scheduler" if (folder / "scheduler").is_dir() else folder
    if not (folder / "scheduler_config.json").exists():
        raise BossflowError(f"There is no scheduler_config.json in {folder}. Save the model's scheduler beside it.")
    config = diffusers.DDPMScheduler.load_config(folder)
    kind = getattr(diffusers, str(config.get("_class_name")), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.SchedulerMixin)):
        raise BossflowError(f"{config.get('_class_name')!r} in {folder} is not a diffusers scheduler.")
    return kind.from_config(config)  # type: ignore[attr-defined]


def _predict(
    convention: Convention, dtype: torch.dtype, unet: nn.Module, x: Tensor, sigma: Tensor, labels: Conditions
) -> Tensor:
    x = x.float().contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.contiguous_format)
    with evaluating(unet), precision(x.device, dtype):
        output = unet(x, convention.timestep(sigma).float(), *(() if labels is None else (labels,))).sample
    return output[:, : x.shape[1]].contiguous()  # further channels are a learned variance


def _fastest(flow: Flow, weights: int) -> Flow:
    """The flow in bfloat16, if the hardware has it and a short run shows no harm."""
    native = {"cpu": torch.cpu._is_avx512_bf16_supported, "cuda": lambda: torch.cuda.is_bf16_supported(False)}
    if weights < WORTH_BFLOAT16 or not native.get(flow.device.type, bool)():
        return flow
    fast = replace(flow, predict=partial(_predict, flow.convention, torch.bfloat16), dtype=torch.bfloat16)
    plan = solvers.euler(flow.convention.start * fraction for fraction in CHECK_TIMES)
    exact, rounded = (sample(candidate, plan, seeds=range(2)) for candidate in (flow, fast))
    if (rounded - exact).square().mean() > HARMLESS * exact.square().mean():
        log.info("bfloat16 changes this model's samples, so it runs in float32.")
        return flow
    return fast


def load_unet(folder: Path, name: str, kind: str, device: torch.device, dtype: torch.dtype | None) -> Flow:
    convention = of_scheduler(_scheduler(folder))
    unet = getattr(diffusers, kind).from_pretrained(folder / "unet" if (folder / "unet").is_dir() else folder)
    config = unet.config
    if config.time_embedding_type == "learned" or config.get("class_embed_type") or config.sample_size is None:
        raise BossflowError(f"{name} needs a sample_size, continuous time and plain class labels. Use from_callable.")
    sizes = (
        [config.sample_size] * (1 + (kind == "UNet2DModel"))
        if isinstance(config.sample_size, int)
        else config.sample_size
    )
    shape = (config.in_channels, *sizes)
    classes = config.get("num_class_embeds")
    flow = Flow(
        predict=partial(_predict, convention, dtype or torch.float32),
        dtype=dtype or torch.float32,
        shape=shape,
        name=name,
        batch_size=batch_size_for(shape, None),
        network=unet.to(device, memory_format=torch.channels_last).requires_grad_(False),
        convention=convention,
        conditions=torch.arange(classes) if classes else None,
        device=device,
        context=digest({key: value for key, value in config.items() if not key.startswith("_")}),
        decode=pixels if len(shape) == 3 and shape[0] in (1, 3) and not (folder / "vqvae").exists() else None,
    )
    flow = flow if dtype else _fastest(flow, unet.num_parameters())
    # Autocast would round these weights at every call. Keeping the norms in float32 costs no time, and cuts
    # bfloat16's noise on CIFAR to a fifth.
    for layer in unet.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear):
            layer.to(flow.dtype)
    return flow
