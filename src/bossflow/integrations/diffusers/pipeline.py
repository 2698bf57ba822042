"""A whole text-to-image or text-to-video pipeline, as a flow."""

import copy
import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from bossflow import schedules, solvers, stock
from bossflow.convention import of_scheduler
from bossflow.errors import BossflowError, brief, optional
from bossflow.files import PathLike
from bossflow.flow import HALF, Flow, batch_size_for, memory_guard
from bossflow.identity import checksum
from bossflow.integrations.diffusers import parts
from bossflow.integrations.diffusers.scheduler import original_scheduler, scheduler_for
from bossflow.integrations.diffusers.steering import Steering, Tap, leave, replaying
from bossflow.plan import Plan
from bossflow.progress import log
from bossflow.prompts import checked_prompts
from bossflow.sampling import noise_from, sample
from bossflow.store import digest

OURS = {"prompt", "latents", "generator", "sigmas", "timesteps", "num_inference_steps", "output_type", "return_dict"}
OURS |= {"num_images_per_prompt", "num_videos_per_prompt", "prompt_embeds", "callback_on_step_end", "denoising_end"}
# Attention and feed-forward layers: the ones that diffusers and ComfyUI both know how to load.
LORA_TARGETS = r".*\.(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out|net\.0\.proj|net\.2|proj_mlp)"
CHECK_STEPS = 8
NETWORK_WEIGHTS_FOR_BATCH_OF_ONE = 5 * 10**8


def _check_supported(pipe: Any, arguments: dict[str, Any]) -> None:
    network, name = parts.denoisers(pipe), type(pipe).__name__
    parts.check_starts_from_noise(pipe)
    accepted = set(parts.parameters(pipe))
    if not {"prompt", "latents"} <= accepted or not hasattr(pipe, "encode_prompt"):
        raise BossflowError(f"{name} does not take a prompt and latents. Open it with load, or use from_callable.")
    if unknown := sorted(set(arguments) - accepted):
        raise BossflowError(f"{name} takes no argument {', '.join(unknown)}. Check the spelling.")
    if taken := sorted(set(arguments) & OURS):
        raise BossflowError(f"bossflow sets {', '.join(taken)} itself. Leave that out of the call arguments.")
    if any(getattr(part, "is_cache_enabled", False) for part in network.values()):
        raise BossflowError(f"{name} has a step cache, so its velocity depends on past steps. Call disable_cache().")
    if arguments.get("skip_guidance_layers"):
        raise BossflowError("skip_guidance_layers guides by the step's index, not its time. Leave it out.")


def _own_solver(steering: Steering, prompt: str, steps: int) -> Plan | None:
    """The pipeline's scheduler, with the times that the pipeline gives it, if that is linear."""
    for asked in (steps, steps - 1)[:steps]:  # PNDM makes one call more than it is asked for
        own = copy.deepcopy(original_scheduler(steering.pipe))
        set_timesteps = own.set_timesteps
        own.set_timesteps = functools.wraps(set_timesteps)(lambda *a, go=set_timesteps, **k: leave(go(*a, **k)))
        steering.run([prompt], own, num_inference_steps=asked)
        del own.set_timesteps
        if len(own.timesteps) == steps and own.timesteps.isfinite().all():
            own.timesteps = own.timesteps.cpu()
            if isinstance(getattr(own, "sigmas", None), Tensor):
                own.sigmas = own.sigmas.cpu()
            if stock.is_linear(own, steering.convention):
                return stock.trace(f"Pipeline's own ({type(own).__name__})", own, steering.convention)
    log.info(f"The pipeline's scheduler has no deterministic run of {steps} calls, so it is not among the rivals.")
    return None


@torch.no_grad()
def _decode(steering: Steering, idle: nn.ModuleDict, prompt: str, x: Tensor) -> Tensor:
    """Pictures by the pipeline's own decoding, after a step of the `idle` networks. A video gives its middle frame."""
    pictures = []
    for latent in x.split(1):
        tap = Tap(steering.convention, torch.tensor(0.5), lambda _, old, new=latent: new.to(old))  # type: ignore[misc]
        pictures.append(
            steering.run([prompt], tap, idle, output_type="pt", generator=torch.Generator())[0].float().cpu()
        )
    frames = torch.cat(pictures)
    return frames if frames.ndim == 4 else frames[:, frames.shape[1] // 2]


def _check_against_a_real_run(flow: Flow, steering: Steering, dtype: torch.dtype) -> None:
    plan = solvers.euler(schedules.uniform(CHECK_STEPS, flow.convention.start))
    noise, prompts = noise_from([0], flow.shape).to(flow.device, dtype), flow.pick([0])
    scheduler = scheduler_for(plan, original_scheduler(steering.pipe), any_model=True)
    whole = steering.run(prompts, scheduler, flow.network, latents=noise, num_inference_steps=CHECK_STEPS)[0]  # type: ignore[arg-type]
    stepwise = sample(flow, plan, noise=noise, conditions=prompts)
    if (whole - stepwise).norm() > (5e-2 if flow.dtype in HALF else 1e-3) * stepwise.norm():
        raise BossflowError(
            f"{flow.name} is not supported as set up: its prediction depends on more than the latents and the time, "
            "such as the step's index or a cache. Turn that off."
        )


@torch.no_grad()
def from_pipeline(
    pipe: Any, prompts: Sequence[str] | PathLike | None = None, *, batch_size: int | None = None, **call_arguments: Any
) -> Flow:
    """The flow that `pipe(prompt, **call_arguments)` follows, guidance and all. The pipeline is left as it is.

    `prompts` is a list, or a `Path` of a file with one on each line; by default, a varied built-in set. A sample is a
    latent as the pipeline's scheduler sees it, and a "call" is one step, whether guidance takes one pass or two.
    """
    _check_supported(pipe, call_arguments)
    texts, network = checked_prompts(prompts), parts.denoisers(pipe)
    steering, idle = Steering(pipe, call_arguments, of_scheduler(original_scheduler(pipe))), replaying(network)
    defaults = {name: entry.default for name, entry in parts.parameters(pipe).items() if name in parts.GUIDANCE}
    plain = {name: value for name, value in call_arguments.items() if _is_json(value)}
    try:
        with memory_guard(1):
            tap = Tap(steering.convention, torch.tensor(0.5), lambda _, latents: leave(latents))
            latents = steering.run(texts[:1], tap, idle, generator=torch.Generator())
            shape = tuple(latents.shape[1:])
            large = sum(weight.numel() for weight in network.parameters()) > NETWORK_WEIGHTS_FOR_BATCH_OF_ONE
            flow = Flow(
                predict=partial(steering.predict, latents.dtype),
                shape=shape,
                name=pipe.config.get("_name_or_path") or type(pipe).__name__,
                batch_size=batch_size_for(shape, 1 if large and batch_size is None else batch_size),
                network=network,
                convention=steering.convention,
                conditions=texts,
                device=latents.device,
                dtype=next(iter(network.values())).dtype,  # type: ignore[arg-type]
                arguments=defaults | plain,
                patches=parts.patches_of(pipe, shape, call_arguments.get("height"), call_arguments.get("width")),
                decode=partial(_decode, steering, idle, texts[0]) if getattr(pipe, "vae", None) is not None else None,
                own_solver=torch.no_grad()(partial(_own_solver, steering, texts[0])),
                release=pipe.maybe_free_model_hooks,
                lora_targets=LORA_TARGETS,
            )
            _check_against_a_real_run(flow, steering, latents.dtype)
    except BossflowError:
        raise
    except Exception as error:  # another pipeline's code, driven in a way that it may not expect
        raise BossflowError(f"{type(pipe).__name__} could not be run a step at a time: {brief(error)}") from error
    finally:
        pipe.maybe_free_model_hooks()
    source = pipe.config.get("_name_or_path")
    return replace(flow, origin={"model": str(source), "prompts": texts, **plain} if source else {})


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def load_pipeline(
    name: str,
    device: torch.device,
    dtype: torch.dtype | None,
    prompts: Sequence[str] | PathLike | None,
    arguments: dict[str, Any],
) -> Flow:
    optional("transformers", "pipelines")
    texts = checked_prompts(prompts)
    on_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    pipe = diffusers.DiffusionPipeline.from_pretrained(
        name, dtype=dtype or (torch.bfloat16 if on_gpu else torch.float32)
    )
    arguments = dict(arguments)
    if arguments.pop("offload", False):
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.to(device)
    modules = [part for part in pipe.components.values() if isinstance(part, nn.Module)]
    context = digest(pipe.config.get("boundary_ratio"), [checksum(part) for part in modules])
    return replace(from_pipeline(pipe, texts, **arguments), context=context)
