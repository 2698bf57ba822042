"""A trainable copy of a flow. The user's own network is never changed."""

import copy
import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.utils.checkpoint import checkpoint

from bossflow.errors import BossflowError, optional
from bossflow.flow import Flow, precision
from bossflow.straightening.recipe import Train

ADAPTER = "bossflow"


def _copied(network: nn.Module, train: Train) -> nn.Module:
    """Trained weights become float32 copies. Frozen ones share their memory with the original, as do offload hooks."""
    memo: dict[int, Any] = {
        id(layer._hf_hook): layer._hf_hook for layer in network.modules() if hasattr(layer, "_hf_hook")
    }
    for weight in network.parameters():
        if train == "full" and weight.is_floating_point():
            memo[id(weight)] = nn.Parameter(
                weight.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            )
        elif type(weight) is nn.Parameter:
            memo[id(weight)] = nn.Parameter(weight.detach(), requires_grad=False)
    return copy.deepcopy(network, memo).eval()


def _adaptable(layer: nn.Module) -> bool:
    # nn.MultiheadAttention reads its output layer's weight without calling it, so a LoRA there would do nothing.
    plain = isinstance(layer, nn.Linear) and not isinstance(layer, NonDynamicallyQuantizableLinear)
    return plain or (
        isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer.groups == 1 and max(layer.dilation) == 1
    )


def _add_lora(network: nn.Module, targets: str, rank: int) -> None:
    peft = optional("peft", "lora")
    layers = {name.removesuffix(".base_layer"): layer for name, layer in network.named_modules() if "lora_" not in name}
    names = [name for name, layer in layers.items() if name and _adaptable(layer) and re.fullmatch(targets, name)]
    if not names:
        raise BossflowError("This model has no linear or convolution layer for a LoRA. Use train='full'.")
    active = {layer: list(layer.active_adapters) for layer in network.modules() if hasattr(layer, "lora_A")}  # type: ignore[arg-type]
    # With alpha equal to the rank, every loader reads the same strength.
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, names)))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        peft.inject_adapter_in_model(config, network, ADAPTER)
    for layer, theirs in active.items():
        layer.set_adapter([*theirs, ADAPTER])  # type: ignore[operator]
    for name, weight in network.named_parameters():
        if f".{ADAPTER}." in name:
            weight.data = weight.data.float().contiguous()
        weight.requires_grad_(f".{ADAPTER}." in name)
    for layer in network.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):  # its fused path would skip the LoRA; any hook turns it off
            layer.register_forward_pre_hook(lambda *_: None)


def student_of(flow: Flow, train: Train, rank: int) -> Flow:
    if flow.teacher is not None:
        raise BossflowError(f"{flow.name} is already straightened. Straighten its original, with a larger budget.")
    if train == "plan":
        return replace(flow, teacher=flow)
    if flow.network is None or not any(True for _ in flow.network.parameters()):
        raise BossflowError(
            f"{flow.name} has no weights to train. Give from_callable an nn.Module, or use train='plan'."
        )
    if any(weight.is_meta for weight in flow.network.parameters()):
        raise BossflowError("Sequentially offloaded weights cannot be trained. Use model offloading, or train='plan'.")
    network = _copied(flow.network, train)
    if train == "lora":
        _add_lora(network, flow.lora_targets, rank)
        return replace(flow, network=network.eval(), teacher=flow)

    def mixed(*arguments: Any) -> Tensor:
        with precision(flow.device, flow.dtype):
            return flow.predict(*arguments)

    return replace(flow, network=network, predict=mixed, teacher=flow)


def trainable(student: Flow) -> dict[str, nn.Parameter]:
    """The student's own weights, by the names that they are saved under."""
    if student.network is None or student.teacher is None or student.network is student.teacher.network:
        return {}
    weights = student.network.named_parameters()
    return {name.replace(f".{ADAPTER}.", "."): weight for name, weight in weights if weight.requires_grad}


def recomputing(student: Flow) -> Flow:
    """The student, keeping activations for one call at a time, and within diffusers' models for one block."""
    for layer in student.network.modules() if student.network is not None and trainable(student) else ():
        if getattr(layer, "_supports_gradient_checkpointing", False):
            layer.enable_gradient_checkpointing()  # type: ignore[operator]
    return replace(student, predict=partial(checkpoint, student.predict, use_reentrant=False))
