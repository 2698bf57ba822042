"""No released checkpoint is at hand, so these are written in the layout of the original training code."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from problems import uniform

import bossflow
from bossflow import BossflowError
from bossflow.integrations.rectified_flow import PRESETS
from bossflow.integrations.rectified_flow.network import Network


@pytest.mark.parametrize(
    ("preset", "weights", "tensors"), [("cifar10", 61_804_419, 564), ("afhq-cat", 65_574_549, 644)]
)
def test_the_network_has_the_published_size(preset, weights, tensors):
    with torch.device("meta"):
        network = Network(PRESETS[preset])
    assert sum(tensor.numel() for tensor in network.state_dict().values()) == weights
    assert len(list(network.parameters())) == tensors


@pytest.mark.parametrize("preset", ["cifar10", "lsun-church"])
def test_a_checkpoint_opens_with_its_ema_weights(preset, tmp_path, monkeypatch):
    spec = replace(PRESETS[preset], size=16, multipliers=(1, 2), blocks=1, width=8)
    monkeypatch.setitem(PRESETS, "small", spec)
    network, path = Network(spec).eval(), tmp_path / "checkpoint.pth"
    raw = {"module.sigmas": torch.zeros(3)} | (
        {"module.all_modules.0.W": network.frequencies.normal_()} if spec.ncsn else {}
    )
    averaged = []
    for name, weight in network.named_parameters():
        transposed = ".to_" in name and weight.ndim == 2  # the original's attention keeps (in, out) matrices
        averaged.append(weight.detach().T if transposed else weight.detach())
        raw[f"module.{name}{'.W' * transposed}"] = torch.zeros_like(averaged[-1])
    torch.save({"optimizer": {"lr": np.float64(2e-4)}, "model": raw, "ema": {"shadow_params": averaged}}, path)
    x = torch.randn(2, 3, 16, 16)
    found = bossflow.load(path, preset="small", device="cpu").velocity(x, 0.75)
    assert torch.allclose(found, -network(x, torch.full((2,), 0.25)), atol=1e-5)
    result = bossflow.straighten(bossflow.load(path, preset="small"), uniform(1), train="full", updates=1, samples=1)
    result.save(tmp_path / "boss")
    assert torch.equal(bossflow.load(tmp_path / "boss").velocity(x, 0.5), result.flow.velocity(x, 0.5))
    with pytest.raises(BossflowError, match="Name a preset"):
        bossflow.load(path)
    with pytest.raises(BossflowError, match="Check the preset"):
        bossflow.load(path, preset="celeba-hq")
