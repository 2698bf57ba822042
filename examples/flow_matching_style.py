"""flow_matching calls `model(x=, t=)`, with noise at t = 0. Such a module goes in as it is, and can be straightened."""

import torch
from torch import Tensor, nn
from toy import mlp, ring, train

import bossflow


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = mlp(3, 2)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.net(torch.cat([x, t[:, None]], 1))


model = Model()
train(model, model, ring)

flow = bossflow.from_callable(model, shape=(2,), noise_at=0)
result = bossflow.straighten(flow, bossflow.search(flow, steps=2), train="full", updates=300, batch=64)
report = bossflow.evaluate(result.flow, result.plan, samples=512)
print(report.summary)
