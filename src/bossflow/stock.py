"""diffusers' own schedulers as plans.

They are linear in the noise and the velocities, so running one on unit vectors reads off its table. The rivals in
validation and in reports are therefore diffusers' solvers themselves, run by the one stepper.
"""

import copy
import warnings
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bossflow.convention import Convention
from bossflow.plan import Plan

SHIFTS = (0.5, 0.7, 1.0, 1.3, 1.6, 2.0, 2.5, 3.0, 4.0, 6.0)
SPACINGS: dict[str, dict[str, Any]] = {
    **{name: {"timestep_spacing": name} for name in ("linspace", "leading", "trailing")},
    **{name: {f"use_{name}_sigmas": True} for name in ("karras", "exponential", "beta")},
}
MULTISTEP: list[tuple[str, str, dict[str, Any]]] = [
    ("UniPC", "UniPCMultistepScheduler", {"solver_type": "bh2"}),
    ("UniPC", "UniPCMultistepScheduler", {"solver_type": "bh1", "final_sigmas_type": "sigma_min"}),
    ("DPM-Solver++", "DPMSolverMultistepScheduler", {}),
    ("DEIS", "DEISMultistepScheduler", {}),
]
FAMILIES = len({name for name, _, _ in MULTISTEP}) + 1  # with DDIM or Euler


def settings(convention: Convention) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The name, the diffusers class and the configuration of every stock solver that is tried."""
    if convention.betas:
        shared = {"trained_betas": np.minimum(convention.betas, 1 - 1e-4), "num_train_timesteps": len(convention.betas)}
        spacings = {name: shared | spacing for name, spacing in SPACINGS.items()}
        for name in ("linspace", "leading", "trailing"):
            yield f"DDIM ({name})", "DDIMScheduler", spacings[name] | {"clip_sample": False}
    else:
        shared = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
        spacings = {f"shift {shift:g}": shared | {"flow_shift": shift} for shift in SHIFTS}
        for shift in SHIFTS:
            yield f"Euler (shift {shift:g})", "FlowMatchEulerDiscreteScheduler", {"shift": shift}
    for (family, kind, options), order, (name, spacing) in product(MULTISTEP, (2, 3), spacings.items()):
        variant = f", {options['solver_type']}" if options else ""
        yield f"{family} (order {order}{variant}, {name})", kind, spacing | options | {"solver_order": order}


def scheduler_for(kind: str, config: dict[str, Any], steps: int) -> Any:
    import diffusers

    scheduler = getattr(diffusers, kind)(**config)
    # Left alone, the flow Euler scheduler spends its last call next to σ = 0. Flux's pipeline passes these sigmas.
    scheduler.set_timesteps(steps, **({"sigmas": np.linspace(1, 1 / steps, steps)} if "shift" in config else {}))
    return scheduler


def _rows(scheduler: Any, convention: Convention, size: float) -> tuple[list[float], Tensor]:
    sigmas = [min(convention.sigma(float(t)), convention.start) for t in scheduler.timesteps]
    noise, *velocities = size * torch.eye(len(sigmas) + 1, dtype=torch.float64)[:, None, None]
    sample = noise / convention.scale(sigmas[0]) * float(getattr(scheduler, "init_noise_sigma", 1))
    rows = []
    for t, sigma, velocity in zip(scheduler.timesteps, sigmas, velocities, strict=True):
        seen = scheduler.scale_model_input(sample, t) if hasattr(scheduler, "scale_model_input") else sample
        rows.append(seen * convention.scale(sigma))
        sample = scheduler.step(convention.output(velocity, rows[-1], sigma), t, sample, return_dict=False)[0]
    return sigmas, torch.cat([*rows[1:], sample]).double() / size


def trace(name: str, scheduler: Any, convention: Convention) -> Plan | None:
    """The plan of a linear scheduler whose timesteps are set, or None if it divides by zero at these steps."""
    sigmas, table = _rows(scheduler, convention, 1.0)
    return Plan.of_table(name, [*sigmas, 0.0], table) if table.isfinite().all() and min(sigmas) > 0 else None


def is_linear(scheduler: Any, convention: Convention) -> bool:
    """False for a scheduler that adds noise, clips or thresholds."""
    with torch.random.fork_rng(devices=[]):
        small, large = (_rows(copy.deepcopy(scheduler), convention, size)[1] for size in (1.0, 1024.0))
    return torch.allclose(small, large, atol=1e-5)


@lru_cache(maxsize=64)
def stock_plans(convention: Convention, steps: int) -> tuple[Plan, ...]:
    """UniPC, DPM-Solver++, DEIS and DDIM or Euler, at every order, spacing and shift."""
    driven = Convention("epsilon", convention.betas) if convention.betas else Convention(limit=convention.limit)
    plans = []
    with warnings.catch_warnings(action="ignore"):
        for name, kind, config in settings(convention):
            try:
                plans.append(trace(name, scheduler_for(kind, config, steps), driven))
            except (torch.linalg.LinAlgError, IndexError, ValueError):  # timesteps repeat at this spacing and count
                continue
    return tuple(plan for plan in plans if plan is not None)


def family(name: str) -> str:
    """A solver's name without its settings."""
    return name.partition(" (")[0]
