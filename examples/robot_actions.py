"""A policy that turns an observation into a chunk of actions: 2 joints over 16 ticks, past an obstacle to a goal."""

import torch
from torch import Tensor, nn
from toy import mlp, train

import bossflow


def demonstrations(count: int = 256) -> tuple[Tensor, Tensor]:
    goals, ticks = torch.randn(count, 2), torch.linspace(0, 1, 16)
    detours = torch.randn(count, 2, 1) * (torch.pi * ticks).sin()
    return goals[..., None] * ticks + 0.5 * detours, goals


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(35, 32)

    def forward(self, actions: Tensor, t: Tensor, goals: Tensor) -> Tensor:
        return self.net(torch.cat([actions.flatten(1), t[:, None], goals], 1)).view_as(actions)


policy = Policy()
train(policy, policy, demonstrations)

# The shape is (channels, time), so slow and fast motion get their own weights. Some goals are held out.
flow = bossflow.from_callable(policy, shape=(2, 16), noise_at=0, conditions=demonstrations()[1])
plan = bossflow.search(flow, steps=3)
actions = bossflow.sample(flow, plan, seeds=[0], conditions=torch.tensor([[1.0, -0.5]]))
report = bossflow.evaluate(flow, plan)
print(report.summary, f"The chunk ends at {actions[0, :, -1].tolist()}.")
