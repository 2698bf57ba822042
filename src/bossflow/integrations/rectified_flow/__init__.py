"""The five RectifiedFlow checkpoints that the BOSS paper uses."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bossflow.errors import BossflowError, brief
from bossflow.flow import Flow, from_callable, pixels
from bossflow.integrations.rectified_flow.network import Architecture, Network

_LARGE = Architecture(size=256, multipliers=(1, 1, 2, 2, 2, 2, 2), blocks=2, ncsn=True, centered=True)
PRESETS = {
    "cifar10": Architecture(size=32, multipliers=(1, 2, 2, 2), blocks=4, ncsn=False, centered=True),
    "celeba-hq": _LARGE,
    "afhq-cat": _LARGE,
    "lsun-church": replace(_LARGE, centered=False),
    "lsun-bedroom": replace(_LARGE, centered=False),
}


def read_checkpoint(path: Path) -> dict:
    """Unpickle tensors and plain data only. The optimiser's learning rate is a numpy scalar."""
    scalar = np.float64(0).__reduce__()[0]
    allowed: list = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, np.dtypes.Float64DType]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise BossflowError(f"{path} holds more than tensors and plain data, so it is not opened.") from error
    except Exception as error:  # a damaged archive raises almost anything
        raise BossflowError(f"{path} is not a PyTorch checkpoint ({brief(error)}). Download it again.") from error


def load_network(path: Path, spec: Architecture) -> Network:
    """The network with the checkpoint's EMA weights."""
    checkpoint, network = read_checkpoint(path), Network(spec)
    try:
        frozen = ["module.sigmas", *["module.all_modules.0.W"] * spec.ncsn]
        names = [name for name in checkpoint["model"] if name not in frozen]
        averaged: list[Tensor] = checkpoint["ema"]["shadow_params"]
        state = {
            ours: weight.T if theirs.endswith(".W") else weight
            for (ours, _), theirs, weight in zip(network.named_parameters(), names, averaged, strict=True)
        }
        state["frequencies"] = checkpoint["model"][frozen[1]] if spec.ncsn else network.frequencies
        network.load_state_dict(state)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise BossflowError(f"{path} is not a RectifiedFlow checkpoint of {spec.size} px. Check the preset.") from error
    return network.eval()


def load_checkpoint(path: Path, preset: str | None, device: torch.device, dtype: torch.dtype | None) -> Flow:
    spec = PRESETS.get((preset or "").lower())
    if spec is None:
        raise BossflowError(f"A checkpoint file does not say which model it is. Name a preset: {', '.join(PRESETS)}.")
    network = load_network(path, spec).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    decode = pixels if spec.centered else lambda x: x.clamp(0, 1)
    # The weights stay in float32, and so does the time embedding; a lower precision comes from autocast.
    flow = from_callable(network, (3, spec.size, spec.size), noise_at=0, dtype=dtype, decode=decode)
    return replace(flow, context=repr(spec))
