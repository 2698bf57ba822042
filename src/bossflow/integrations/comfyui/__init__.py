"""A ComfyUI node that loads a plan, and outputs a SAMPLER and its SIGMAS. It is imported from inside ComfyUI."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_sampling
import comfy.samplers
import folder_paths
import torch
from torch import Tensor

from bossflow.errors import BossflowError
from bossflow.integrations.export import native_sigmas
from bossflow.plan import Plan, load_plan
from bossflow.stepper import Stepper

folder_paths.add_model_folder_path("bossflow", str(Path(folder_paths.models_dir) / "bossflow"))


def _check(plan: Plan, model: Any, sigmas: Tensor, extra_args: dict[str, Any]) -> bool:
    """Refuse a graph that the plan would run wrongly. Returns whether the model is a diffusion model."""
    diffusion = not isinstance(model.inner_model.inner_model.model_sampling, comfy.model_sampling.CONST)
    if plan.model is not None and plan.model.diffusion != diffusion:
        raise BossflowError(f"This plan is for {plan.model.name}, which has another noise path. Search again.")
    wanted = torch.tensor(native_sigmas(plan))
    if sigmas.shape != wanted.shape or not torch.allclose(sigmas.cpu().float(), wanted):
        raise BossflowError("This sampler runs at its plan's own times. Connect the node's SIGMAS to it, unchanged.")
    if extra_args.get("denoise_mask") is not None or model.latent_image.any() or not model.noise.any():
        raise BossflowError(
            "A plan starts from pure noise. Give it an empty latent with no mask, and let it add noise."
        )
    return diffusion


@torch.no_grad()
def run_plan(
    plan: Plan, model: Any, x: Tensor, sigmas: Tensor, extra_args: dict[str, Any], callback: Callable | None, **_: Any
) -> Tensor:
    diffusion = _check(plan, model, sigmas, extra_args)
    # ComfyUI has scaled x by its first sigma. A plan starts from the noise itself.
    first = plan.sigmas[0]
    x = model.noise.to(x) * ((first**2 + (1 - first) ** 2) ** 0.5 if diffusion else 1)
    stepper = Stepper(plan, x)
    for k, sigma in enumerate(plan.sigmas[:-1]):
        theirs = x / (1 - sigma) if diffusion else x
        denoised = model(theirs, sigmas[k] * x.new_ones(len(x)), **extra_args)
        if callback is not None:
            callback({"i": k, "x": theirs, "sigma": sigmas[k], "denoised": denoised})
        x = stepper.step((x - denoised) / sigma)
    return x


class BossflowPlan:
    DESCRIPTION = "Runs a plan from bossflow, kept in models/bossflow. Connect both outputs to SamplerCustom."
    CATEGORY = "sampling/custom_sampling/samplers"
    RETURN_TYPES = ("SAMPLER", "SIGMAS")
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"plan": (folder_paths.get_filename_list("bossflow"),)}}

    @classmethod
    def IS_CHANGED(cls, plan: str) -> str:
        return load_plan(folder_paths.get_full_path_or_raise("bossflow", plan)).key()

    def load(self, plan: str) -> tuple[Any, Tensor]:
        loaded = load_plan(folder_paths.get_full_path_or_raise("bossflow", plan))
        return comfy.samplers.KSAMPLER(partial(run_plan, loaded)), torch.tensor(native_sigmas(loaded))


NODE_CLASS_MAPPINGS = {"BossflowPlan": BossflowPlan}
