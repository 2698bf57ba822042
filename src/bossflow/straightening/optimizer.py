"""The optimiser, and a learning rate that carries over between models."""

import statistics
from typing import Any

import torch
from torch import Tensor, nn

from bossflow import processes
from bossflow.flow import Flow
from bossflow.straightening.recipe import Recipe

PAPER_RATE = 2e-4
RELATIVE_RATE = 2.5e-3  # of a typical weight
TABLE_RATE = 3e-4


def default_rate(teacher: Flow, recipe: Recipe) -> float:
    """A rate in proportion to the weights. A LoRA's B is scaled up so that B·A moves as a full weight would."""
    if recipe.loss != "auto" or recipe.train == "plan" or teacher.network is None:
        return TABLE_RATE if recipe.train == "plan" else PAPER_RATE
    sizes = [
        weight.float().square().mean().sqrt().item()
        * (3 * weight[0].numel() / recipe.rank if recipe.train == "lora" else 1) ** 0.5
        for weight in teacher.network.parameters()
        if weight.ndim > 1 and weight.is_floating_point()
    ]
    return RELATIVE_RATE * (statistics.median(sizes or [0]) or 0.1)


class Optimizer:
    """Adam for the paper's losses. For `auto`, Muon on the matrices, which learnt far more from the same calls."""

    def __init__(self, weights: list[nn.Parameter], table: Tensor | None, teacher: Flow, recipe: Recipe):
        rate, self.auto = recipe.learning_rate or default_rate(teacher, recipe), recipe.loss == "auto"
        self.tensors: list[Tensor] = [*weights, *([] if table is None else [table])]
        self.matrices = [w for w in weights if self.auto and w.ndim > 1 and min(len(w), w[0].numel()) >= 8]
        self.views = [w.detach().view(len(w), -1) for w in self.matrices]  # Muon takes no convolution kernels
        groups: list[dict[str, Any]] = [{"params": [w for w in weights if all(w is not m for m in self.matrices)]}]
        if table is not None:
            groups.append({"params": [table], "lr": TABLE_RATE if weights else rate})
        self.parts: list[torch.optim.Optimizer] = [torch.optim.Adam(groups, rate, (0.9, 0.99 if self.auto else 0.999))]
        if self.matrices:
            self.parts.append(torch.optim.Muon(self.views, rate, 0.0, 0.9, adjust_lr_fn="match_rms_adamw"))
        self.rates = [[group["lr"] for group in part.param_groups] for part in self.parts]

    def step(self, factor: float, loss_scale: float) -> bool:
        """Add up every process's gradients and step at `factor` times the rate. False if they are not finite."""
        flat = torch.cat([(torch.zeros_like(t) if t.grad is None else t.grad).flatten() for t in self.tensors])
        processes.add_in_place(flat)
        norm = flat.div_(loss_scale).norm()
        if finite := bool(norm.isfinite()):
            # Unit length makes `auto` blind to the scale of the data, and to a batch with an outlier.
            flat /= norm.clamp_min(1e-30 if self.auto else 1.0)
            for tensor, gradient in zip(self.tensors, flat.split([t.numel() for t in self.tensors]), strict=True):
                tensor.grad = gradient.view_as(tensor)
            for view, matrix in zip(self.views, self.matrices, strict=True):
                view.data, view.grad = matrix.data.view(view.shape), matrix.grad.view(view.shape)  # type: ignore[union-attr]
            for part, rates in zip(self.parts, self.rates, strict=True):
                for group, rate in zip(part.param_groups, rates, strict=True):
                    group["lr"] = rate * factor
                part.step()
        for tensor in (*self.tensors, *self.views):
            tensor.grad = None
        return finite
