"""A diffusers scheduler that runs a plan. diffusers imports this module by name to reload a saved pipeline."""

import copy
import inspect
import json
from typing import Any, NoReturn

import diffusers
import numpy as np
import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

from bossflow.convention import of_scheduler
from bossflow.errors import BossflowError
from bossflow.files import PathLike
from bossflow.identity import weights_of
from bossflow.integrations.diffusers import parts
from bossflow.plan import Plan, load_plan
from bossflow.progress import log
from bossflow.records import parse_record
from bossflow.stepper import Stepper


def _running_pipeline() -> dict[str, Any]:
    """The variables of the pipeline call that is stepping this scheduler; empty in a hand-written loop.

    diffusers tells a scheduler neither its model nor a packed latent's height and width. Asking the caller is the one
    way to learn them that survives `save_pretrained`.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__call__" and isinstance(frame.f_locals.get("self"), DiffusionPipeline):
            return dict(frame.f_locals)
        frame = frame.f_back
    return {}


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class PlanScheduler(SchedulerMixin, ConfigMixin):
    """Made by `apply`. `plan` is a plan's JSON, and `replaced` the configuration of the scheduler it stands in for."""

    order = 1
    init_noise_sigma = 1.0

    @register_to_config
    def __init__(self, plan: str, replaced: str, num_train_timesteps: int = 1000, any_model: bool = False):
        self.loaded_plan = parse_record(Plan, plan, "The scheduler's plan")
        config = json.loads(replaced)
        self.original = getattr(diffusers, config["_class_name"]).from_config(config)
        self.convention = of_scheduler(self.original)
        self.told: set[str] = set()
        self.set_timesteps()

    def check(self, pipe: Any) -> None:
        parts.check_starts_from_noise(pipe)
        made_for = self.loaded_plan.model
        if made_for is None:
            return
        if made_for.diffusion != bool(self.convention.betas):
            raise BossflowError(f"This plan is for {made_for.name}, which has another noise path. Search again.")
        if self.config.any_model:
            return
        weights = weights_of(parts.denoisers(pipe))
        if difference := made_for.weights.differs(weights) if made_for.weights else "it was a plain function":
            raise BossflowError(
                f"This plan was found for another model, {made_for.name}: {difference}. "
                "Load the same weights and LoRAs first, search again, or pass any_model=True to bossflow.apply."
            )

    def _tell(self, message: str) -> None:
        if message not in self.told:
            self.told.add(message)
            log.warning(message)

    def _check_request(self, call: dict[str, Any], steps: int | None, custom_times: bool) -> None:
        plan = self.loaded_plan
        default = parts.parameters(call["self"]).get("num_inference_steps") if call else None
        if custom_times or steps not in (None, plan.steps, default and default.default):
            raise BossflowError(
                f"This pipeline runs a plan of {plan.steps} steps at fixed times. Leave out num_inference_steps, "
                "sigmas and timesteps, apply a plan for that many steps, or call bossflow.remove(pipe)."
            )
        if steps not in (None, plan.steps):
            self._tell(f"Running the plan's {plan.steps} steps in place of the pipeline's {steps}.")
        for name in parts.GUIDANCE:
            fitted = plan.model.arguments.get(name) if plan.model else None
            if fitted is not None and call.get(name, fitted) != fitted:
                self._tell(f"This plan was fitted at {name}={fitted}, not {call[name]}, so it may do worse.")

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        sigmas: list[float] | None = None,
        mu: float | None = None,
        timesteps: list[float] | None = None,
    ) -> None:
        """Begin a run at the plan's own times. No shift applies."""
        call = _running_pipeline()
        if call:
            self.check(call["self"])
        steps = num_inference_steps if sigmas is None else len(sigmas)
        # Flux and its kin always pass evenly spaced sigmas, which stand for a step count alone.
        even = sigmas is None or np.allclose(sigmas, np.linspace(1, 1 / len(sigmas), len(sigmas)))
        self._check_request(call, steps, timesteps is not None or not even)
        self.sigmas = torch.tensor(self.loaded_plan.sigmas)
        self.timesteps = self.convention.timestep(self.sigmas[:-1]).to(device)
        self.num_inference_steps = self.loaded_plan.steps
        self._stepper: Stepper | None = None

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        return sample

    def set_begin_index(self, begin_index: int = 0) -> None:
        if begin_index:
            self.add_noise()

    def add_noise(self, *_: Any, **__: Any) -> NoReturn:
        raise BossflowError(parts.FROM_A_PICTURE)

    scale_noise = add_noise

    def _begin(self, sample: Tensor) -> Stepper:
        plan, call, shape = self.loaded_plan, _running_pipeline(), tuple(sample.shape[1:])
        if call:
            patches = parts.patches_of(call["self"], shape, call.get("height"), call.get("width"))
        else:
            patches = plan.model.patches if plan.model and len(shape) == 2 else None
            if patches and shape[0] != patches[0] * patches[1]:
                raise BossflowError("Outside a pipeline, packed latents must have the size that the plan was found at.")
        self._state = sample.to(torch.promote_types(sample.dtype, torch.float32)) * self.convention.scale(
            plan.sigmas[0]
        )
        return Stepper(plan, self._state, patches)

    def step(
        self, model_output: Tensor, timestep: Any, sample: Tensor, generator: Any = None, return_dict: bool = True
    ) -> SchedulerOutput | tuple[Tensor]:
        """Steps are counted, never looked up by `timestep`, which a half-precision pipeline may have rounded."""
        if self._stepper is None:
            self._stepper = self._begin(sample)
        elif self._stepper.index == self.loaded_plan.steps:
            raise BossflowError(f"The plan's {self.loaded_plan.steps} steps are done. Call set_timesteps to run again.")
        elif _version(self._sent) != self._sent_version or not (
            sample is self._sent or torch.equal(sample, self._sent)
        ):
            raise BossflowError(
                "The latents were edited between steps, which a plan cannot follow. Use a stock scheduler."
            )
        sigma, following = self.loaded_plan.sigmas[self._stepper.index : self._stepper.index + 2]
        output = model_output[:, : sample.shape[1]].to(self._state.dtype)
        self._state = self._stepper.step(self.convention.velocity(output, self._state, sigma))
        dtype = torch.promote_types(sample.dtype, model_output.dtype)
        self._sent: Tensor = (self._state / self.convention.scale(following)).to(dtype)
        self._sent_version: int = _version(self._sent)
        return SchedulerOutput(prev_sample=self._sent) if return_dict else (self._sent,)


def original_scheduler(pipe: Any) -> Any:
    return pipe.scheduler.original if isinstance(pipe.scheduler, PlanScheduler) else pipe.scheduler


def scheduler_for(plan: Plan, original: Any, any_model: bool) -> PlanScheduler:
    of_scheduler(original)
    if getattr(diffusers, type(original).__name__, None) is not type(original):
        raise BossflowError(f"{type(original).__name__} is not a stock diffusers scheduler. Set one first.")
    scheduler = PlanScheduler(
        plan.model_dump_json(), copy.deepcopy(original).to_json_string(), original.config.num_train_timesteps, any_model
    )
    scheduler.original = original
    return scheduler


def apply(pipe: Any, plan: Plan | PathLike, *, any_model: bool = False) -> Any:
    """Make `pipe(prompt)` run `plan`, until `remove(pipe)`. A plan found for other weights needs `any_model`."""
    parts.denoisers(pipe)
    scheduler = scheduler_for(plan if isinstance(plan, Plan) else load_plan(plan), original_scheduler(pipe), any_model)
    scheduler.check(pipe)
    pipe.scheduler = scheduler
    return pipe


def remove(pipe: Any) -> Any:
    """Undo `apply`."""
    pipe.scheduler = original_scheduler(pipe)
    return pipe
