"""The models that the benchmarks run on. Those that need training are trained once, into out/bench."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from benchmarks.tiny_pipelines import CLASSES, build
from bossflow.convention import of_scheduler
from bossflow.files import read_tensors, write_tensors
from bossflow.flow import Flow, from_callable
from scripts.train_demo import fashion_mnist, train

OUT = Path("out/bench")
LOOKS = list(product(("bright", "dim"), ("large", "small"), ("left", "centre", "right")))
PROMPTS = [f"a {tone} {size} {thing} {place}" for tone, size, place in LOOKS for thing in CLASSES]


def _drawn(images: Tensor, looks: Tensor) -> Tensor:
    """28 px images on a 32 px canvas, with the tone, size and place of their prompts."""
    theta = torch.zeros(len(images), 2, 3)
    theta[:, 0, 0] = theta[:, 1, 1] = torch.where(looks // 3 % 2 == 0, 32 / 28, 1.6)
    theta[:, 0, 2] = (1 - looks % 3) * 0.25
    grid = nn.functional.affine_grid(theta, [len(images), 1, 32, 32], align_corners=False)
    tone = torch.where(looks // 6 == 0, 1.0, 0.6).view(-1, 1, 1, 1)
    return nn.functional.grid_sample(images + 1, grid, align_corners=False) * tone - 1


def tiny_flux(updates: int = 1500, batch: int = 48) -> tuple[Any, dict[str, Any]]:
    """A text-to-image Flux of 685,000 weights. Its latent is a Fashion-MNIST picture, folded to 4×16×16."""
    pipe, arguments = build("flux", heads=6, single_layers=2)
    path = OUT / "tiny-flux.safetensors"
    if not path.exists():
        images, labels = fashion_mnist()
        with torch.no_grad():
            words, pooled, text_ids = pipe.encode_prompt([*PROMPTS, "a"], max_sequence_length=6)
        _, image_ids = pipe.prepare_latents(1, 4, 16, 16, torch.float32, "cpu", None)

        def loss() -> Tensor:
            rows, looks = torch.randint(len(images), (batch,)), torch.randint(len(LOOKS), (batch,))
            clean = pipe._pack_latents(nn.functional.pixel_unshuffle(_drawn(images[rows], looks), 2), batch, 4, 16, 16)
            prompts = torch.where(torch.rand(batch) < 0.1, -1, looks * 10 + labels[rows])
            noise, sigma = torch.randn_like(clean), torch.rand(batch)
            x = clean.lerp(noise, sigma.view(-1, 1, 1))
            velocity = pipe.transformer(x, words[prompts], pooled[prompts], sigma, image_ids, text_ids).sample
            return nn.functional.mse_loss(velocity, noise - clean)

        write_tensors(path, train(pipe.transformer, loss, updates).state_dict())
    pipe.transformer.load_state_dict(read_tensors(path))
    return pipe, arguments | {"height": 16, "width": 16, "true_cfg_scale": 3.0}


def plucks(count: int, length: int = 1024) -> Tensor:
    """Plucked strings (count, 1, length): four decaying harmonics, of any pitch, onset and loudness."""
    pitch, onset, decay, loudness = torch.rand(4, count, 1, 1)
    time, harmonics = torch.arange(length) - onset * length / 2, torch.arange(1, 5).view(4, 1)
    waves = torch.sin(0.1 * 4**pitch * harmonics * time) * torch.rand(count, 4, 1) / harmonics
    return waves.sum(1, keepdim=True) * (time > 0) * (-time.abs() / (150 + 500 * decay)).exp() * (1 + loudness)


class WaveNet(nn.Module):
    """Gated dilated convolutions over frames of 8 samples."""

    def __init__(self, width: int = 48):
        super().__init__()
        self.first, self.last = nn.Conv1d(1, width, 8, 8), nn.ConvTranspose1d(width, 1, 8, 8)
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, 2 * width * 6))
        self.gates = nn.ModuleList(nn.Conv1d(width, 2 * width, 3, padding=2**i, dilation=2**i) for i in range(6))

    def forward(self, x: Tensor, sigma: Tensor) -> Tensor:
        h, shifts = self.first(x), self.time(4 * sigma[:, None] - 2)[..., None].chunk(6, 1)
        for gate, shift in zip(self.gates, shifts, strict=True):
            h = h + nn.functional.glu(gate(h) + shift, 1)
        return self.last(h)


def sound(updates: int = 2000, batch: int = 32) -> Flow:
    """A v-prediction diffusion model of synthetic audio. No setting of bossflow was tuned on it."""
    torch.manual_seed(0)
    convention = of_scheduler(diffusers.DDPMScheduler(prediction_type="v_prediction"))
    network, path = WaveNet(), OUT / "sound.safetensors"

    def loss() -> Tensor:
        clean, noise = plucks(batch), torch.randn(batch, 1, 1024)
        sigma = convention.start * torch.rand(batch, 1, 1)
        signal, spread = (1 - sigma) / convention.scale(sigma), sigma / convention.scale(sigma)
        output = network(signal * clean + spread * noise, sigma.flatten())
        return nn.functional.mse_loss(output, signal * noise - spread * clean)

    if not path.exists():
        write_tensors(path, train(network, loss, updates).state_dict())
    network.load_state_dict(read_tensors(path))
    return replace(from_callable(network, (1, 1024), noise_at=1, name="sound"), convention=convention)
