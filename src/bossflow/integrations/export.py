"""Results for those who will install nothing where they serve: Euler sigmas, and LoRAs in ComfyUI's key names."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bossflow import solvers
from bossflow.errors import BossflowError
from bossflow.files import read_tensors, write_tensors, write_text
from bossflow.plan import Plan

FILES = r"diffusers_snippet\.py|comfyui_(sigmas\.txt|lora(_2)?\.safetensors)"
FLOW_SNIPPET = '''from diffusers import FlowMatchEulerDiscreteScheduler


class FixedSigmas(FlowMatchEulerDiscreteScheduler):
    """A fresh scheduler shifts nothing. This one also serves pipelines that take no sigmas=, such as Wan."""

    def set_timesteps(self, num_inference_steps=None, device=None, sigmas=None, mu=None):
        super().set_timesteps(device=device, sigmas={calls})


def sample(pipe, prompt, **arguments):
    pipe.scheduler = FixedSigmas()
    return pipe(prompt, num_inference_steps={steps}, **arguments)
'''
DIFFUSION_SNIPPET = """from diffusers import EulerDiscreteScheduler


def sample(pipe, prompt, **arguments):
    plain = dict.fromkeys(["use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"], False)
    pipe.scheduler = EulerDiscreteScheduler.from_config(pipe.scheduler.config, timestep_spacing="leading", **plain)
    return pipe(prompt, sigmas={sigmas}, **arguments)
"""
WAN_NAMES = {
    "attn1.to_": "self_attn.",
    "attn2.to_": "cross_attn.",
    "attn2.add_k_proj": "cross_attn.k_img",
    "attn2.add_v_proj": "cross_attn.v_img",
    "_attn.out.0": "_attn.o",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "transformer.": "diffusion_model.",
}


def native_sigmas(plan: Plan) -> list[float]:
    """The times as diffusers and ComfyUI write them: for a diffusion model, the ratio of noise to signal."""
    return [sigma / (1 - sigma) for sigma in plan.sigmas] if plan.model and plan.model.diffusion else plan.sigmas


def best_euler(plan: Plan) -> tuple[Plan | None, str]:
    """The best Euler plan that the search validated, and a sentence on what it gives up."""
    if solvers.is_euler(plan):
        return plan, "This plan is plain Euler, so these sigmas give up nothing."
    validation: Any = plan.provenance.get("validation")
    try:
        euler, errors = validation["best_euler"], validation["errors"]
        theirs, ours = float(errors[euler["name"]]), float(errors[plan.name])
        times = f"{theirs / ours:.2g}× the plan's" if ours else "more"
        return solvers.euler(euler["sigmas"]).but(model=plan.model), (
            f"Euler at these sigmas has {times} error: {theirs:.3g} against {ours:.3g}, in validation."
        )
    except (KeyError, TypeError, ValueError):
        return None, (
            "This plan has no measured Euler counterpart, so no sigmas are exported. It needs bossflow.apply or the "
            "ComfyUI node. For stock samplers, search with --method bellman and straighten with --keep-table."
        )


def comfyui_lora(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """From diffusers' names. ComfyUI reads those as they are for Flux, SD3 and Qwen-Image."""

    def renamed(key: str) -> str:
        layer, _, part = key.partition(".lora_")
        if layer.startswith("unet."):
            return f"lora_{layer.replace('.', '_')}.lora_{part}"
        if re.match(r"transformer\.blocks\.\d+\.", key):
            for theirs, native in WAN_NAMES.items():
                key = key.replace(theirs, native)
        return key

    return {renamed(key): weight for key, weight in weights.items()}


def check_exportable(plan: Plan, loras: list[Path]) -> None:
    euler, statement = best_euler(plan)
    if euler is None and not loras:
        raise BossflowError(statement)


def export(plan: Plan, loras: list[Path], out: Path) -> str:
    """Write what can be exported into `out`, and return the statement of the quality given up."""
    euler, statement = best_euler(plan)
    if euler is not None:
        sigmas = native_sigmas(euler)
        snippet = DIFFUSION_SNIPPET if euler.model and euler.model.diffusion else FLOW_SNIPPET
        write_text(
            out / "diffusers_snippet.py",
            f"# {statement}\n" + snippet.format(sigmas=sigmas, calls=sigmas[:-1], steps=euler.steps),
        )
        # ComfyUI's ManualSigmas misreads exponents.
        write_text(
            out / "comfyui_sigmas.txt", ", ".join(np.format_float_positional(s, trim="0") for s in sigmas) + "\n"
        )
    for path in loras:
        write_tensors(out / path.name.replace("pytorch_lora_weights", "comfyui_lora"), comfyui_lora(read_tensors(path)))
    return statement
