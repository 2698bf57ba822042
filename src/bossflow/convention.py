"""Converting a model's own time and output to ours, once, at the edge.

Inside bossflow, x = (1−σ)·data + σ·noise, σ runs from 1 to 0, and v = dx/dσ. A variance-preserving diffusion
model is the same path, rescaled: it sees x / hypot(σ, 1−σ), at the timestep whose noise-to-signal ratio is σ/(1−σ).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from bossflow.errors import BossflowError

Prediction = Literal["flow", "epsilon", "v_prediction", "sample"]


@dataclass(frozen=True)
class Convention:
    prediction: Prediction = "flow"
    betas: tuple[float, ...] = ()  # a diffusion model's noise schedule; empty for a flow
    timesteps: int = 1000  # a flow's timestep at σ = 1
    limit: float = 1.0  # the largest σ at which the model may be called

    @cached_property
    def _log_ratios(self) -> Tensor:
        # A schedule with zero terminal SNR ends at 0; diffusers' own samplers use 2^-24 there.
        signal = (1 - torch.tensor(self.betas, dtype=torch.float64)).cumprod(0).clamp_min(2**-24)
        return -0.5 * signal.logit()

    @property
    def start(self) -> float:
        """The σ of pure noise."""
        return self._log_ratios[-1].sigmoid().item() if self.betas else self.limit

    def scale(self, sigma: Any) -> Any:
        """Our state over the model's input, for a float or a tensor."""
        return (sigma**2 + (1 - sigma) ** 2) ** 0.5 if self.betas else 1.0

    def timestep(self, sigma: Tensor) -> Tensor:
        if not self.betas:
            return sigma * self.timesteps
        ratios = self._log_ratios.to(sigma)
        wanted = sigma.logit().clamp(ratios[0], ratios[-1])
        below = (torch.searchsorted(ratios, wanted.detach()) - 1).clamp_min(0)
        return below + (wanted - ratios[below]) / (ratios[below + 1] - ratios[below])

    def sigma(self, timestep: float) -> float:
        if not self.betas:
            return timestep / self.timesteps
        return float(1 / (1 + np.exp(-np.interp(timestep, np.arange(len(self.betas)), self._log_ratios.numpy()))))

    def velocity(self, output: Tensor, x: Tensor, sigma: Any) -> Tensor:
        """dx/dσ from the model's output at our state x. `sigma` is a float, or broadcasts against x."""
        if self.prediction == "epsilon":
            return (output - x) / (1 - sigma)
        if self.prediction == "sample":
            return (x - output) / sigma
        if self.prediction == "v_prediction":
            return (output + (2 * sigma - 1) * x / self.scale(sigma)) / self.scale(sigma)
        return output

    def output(self, velocity: Tensor, x: Tensor, sigma: float) -> Tensor:
        """The inverse of `velocity`, which is affine in the output."""
        zero, one = torch.zeros_like(x), torch.ones_like(x)
        return (velocity - self.velocity(zero, x, sigma)) / self.velocity(one, zero, sigma)


def of_scheduler(scheduler: Any) -> Convention:
    """The convention of the model that a diffusers scheduler drives."""
    config, name = scheduler.config, type(scheduler).__name__
    if isinstance(getattr(scheduler, "convention", None), Convention):
        return scheduler.convention
    if config.get("invert_sigmas"):
        raise BossflowError(f"This {name} runs its time backwards (invert_sigmas). Use bossflow.from_callable.")
    prediction = config.get("prediction_type", "epsilon")
    if name.startswith("FlowMatch") or prediction == "flow_prediction":
        return Convention(timesteps=config["num_train_timesteps"])
    if hasattr(scheduler, "betas") and prediction in ("epsilon", "v_prediction", "sample"):
        return Convention(prediction, tuple(scheduler.betas.tolist()))
    raise BossflowError(f"{name} is neither a flow nor a variance-preserving scheduler. Use bossflow.from_callable.")
