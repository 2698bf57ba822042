"""What the examples share: a small network, and a few seconds of flow matching with noise at t = 0."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def mlp(inputs: int, outputs: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, outputs))


def ring(count: int = 256) -> tuple[Tensor]:
    angle = 6.283 * torch.rand(count)
    return (2 * torch.stack([angle.cos(), angle.sin()], 1) + 0.3 * torch.randn(count, 2),)


def train(model: nn.Module, velocity: Callable[..., Tensor], draw: Callable[[], tuple[Tensor, ...]]) -> None:
    """`draw` gives a batch of data, then any conditions."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(1000):
        data, *conditions = draw()
        noise, t = torch.randn_like(data), torch.rand(len(data))
        x = noise.lerp(data, t.view(-1, *[1] * (data.ndim - 1)))
        optimizer.zero_grad()
        nn.functional.mse_loss(velocity(x, t, *conditions), data - noise).backward()
        optimizer.step()
