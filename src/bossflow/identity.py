"""Telling whether a plan was made for the model at hand."""

import math
from typing import Annotated

import torch
from accelerate.utils import align_module_device
from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt
from torch import nn

from bossflow.records import Record
from bossflow.store import digest


class Weights(Record):
    """A few of a network's weights. They recognise it in any precision, and wherever it was loaded from."""

    probes: tuple[float, ...]
    adapters: NonNegativeInt  # LoRA layers

    def differs(self, other: "Weights") -> str | None:
        if len(self.probes) != len(other.probes) or not all(
            math.isclose(a, b, rel_tol=2**-7, abs_tol=1e-6) for a, b in zip(self.probes, other.probes, strict=True)
        ):
            return "its weights differ"
        if self.adapters != other.adapters:
            return f"it had {self.adapters} LoRA layers loaded, and this one has {other.adapters}"
        return None


class Model(Record):
    """What a plan records of its model."""

    name: str
    revision: str | None = None
    shape: Annotated[tuple[PositiveInt, ...], Field(max_length=8)]
    patches: tuple[PositiveInt, PositiveInt] | None = None  # rows and columns of a packed latent's 2×2 patches
    dtype: str = "float32"
    diffusion: bool = False
    arguments: dict[str, JsonValue] = {}  # guidance and the like
    weights: Weights | None = None


def weights_of(network: nn.Module) -> Weights:
    layers = {name.replace(".base_layer", ""): layer for name, layer in network.named_modules()}
    matrices = [
        (layer, key)
        for name, layer in sorted(layers.items())
        for key, weight in layer.named_parameters(recurse=False)
        if weight.ndim > 1 and weight.numel() and "lora_" not in name
    ]
    probes = []
    for layer, key in matrices[:: len(matrices) // 32 + 1]:
        with align_module_device(layer):  # an offloaded layer holds no data until asked
            weight = getattr(layer, key)
            probes.append(weight[tuple(n // 2 for n in weight.shape)].float().nan_to_num().item())
    return Weights(probes=tuple(probes), adapters=sum(".lora_A." in name for name in layers))


def checksum(network: nn.Module) -> str:
    """A digest that changes with any weight, and with the strength of any LoRA."""
    parts: list[object] = []
    for layer in network.modules():
        with align_module_device(layer):
            for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
                # Integer sums are exact, so they do not depend on the device or the number of threads.
                bits = tensor.detach().flatten().contiguous().view(torch.int16 if tensor.itemsize > 1 else torch.int8)
                parts.append((bits.sum().item(), bits[::7].sum().item()))
        if hasattr(layer, "lora_A"):
            parts.append((layer.scaling, layer.active_adapters, layer.disable_adapters))
    return digest(parts)
