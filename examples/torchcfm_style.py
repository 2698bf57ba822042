"""torchcfm calls `model(t, x)`, with noise at t = 0. A lambda swaps the arguments."""

import torch
from torch import Tensor, nn
from toy import mlp, ring, train

import bossflow


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(3, 2)

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        return self.net(torch.cat([t[:, None], x], 1))


model = Model()
train(model, lambda x, t: model(t, x), ring)

flow = bossflow.from_callable(lambda x, t: model(t, x), shape=(2,), noise_at=0)
plan = bossflow.search(flow, steps=4, budget=20_000)  # calls are cheap here, and a 2-D sample tells little
report = bossflow.evaluate(flow, plan, samples=512)
print(report.summary)
