"""DDPM++ and NCSN++ (Song et al., 2021), assembled from diffusers' blocks.

Parameters are registered in the order of a RectifiedFlow checkpoint, whose EMA weights are a bare list.
"""

import math
from dataclasses import dataclass

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.downsampling import downsample_2d
from diffusers.models.embeddings import get_timestep_embedding
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import upsample_2d
from torch import Tensor, nn

FIR = (1, 3, 3, 1)


@dataclass(frozen=True)
class Architecture:
    size: int
    multipliers: tuple[int, ...]
    blocks: int
    ncsn: bool  # FIR resampling, image pyramids in and out, Fourier time features
    centered: bool  # data in [-1, 1], not [0, 1]
    width: int = 128


def _groups(channels: int) -> int:
    return min(channels // 4, 32)


def _attention(channels: int) -> nn.Module:
    return Attention(
        channels,
        heads=1,
        dim_head=channels,
        bias=True,
        eps=1e-6,
        norm_num_groups=_groups(channels),
        residual_connection=True,
        rescale_output_factor=math.sqrt(2),
    )


def _to_image(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.GroupNorm(_groups(channels), channels, 1e-6), nn.SiLU(), nn.Conv2d(channels, 3, 3, padding=1)
    )


class Stage(nn.Module):
    """A residual block, then attention if asked for."""

    def __init__(self, spec: Architecture, inputs: int, outputs: int, *, attend: bool = False, resample: int = 0):
        super().__init__()
        self.block = ResnetBlock2D(
            in_channels=inputs,
            out_channels=outputs,
            temb_channels=4 * spec.width,
            groups=_groups(inputs),
            groups_out=_groups(outputs),
            output_scale_factor=math.sqrt(2),
            use_in_shortcut=inputs != outputs or resample != 0,
            kernel="fir" if spec.ncsn else "sde_vp",
            up=resample > 0,
            down=resample < 0,
        )
        self.attention = _attention(outputs) if attend else nn.Identity()

    def forward(self, h: Tensor, time: Tensor) -> Tensor:
        return self.attention(self.block(h, time))


class Descent(nn.Module):
    """One resolution on the way down."""

    def __init__(self, spec: Architecture, level: int, skips: list[int]):
        super().__init__()
        width, last = spec.width * spec.multipliers[level], level == len(spec.multipliers) - 1
        inputs = [skips[-1]] + [width] * (spec.blocks - 1)
        self.stages = nn.ModuleList(Stage(spec, n, width, attend=spec.size >> level == 16) for n in inputs)
        self.halve = None if last else Stage(spec, width, width, resample=-1)
        self.from_image = nn.Conv2d(3, width, 1) if spec.ncsn and not last else None
        skips += [width] * (spec.blocks + (not last))

    def forward(self, skips: list[Tensor], image: Tensor, time: Tensor) -> Tensor:
        for stage in self.stages:
            skips.append(stage(skips[-1], time))
        if self.halve is not None:
            skips.append(self.halve(skips[-1], time))
        if self.from_image is not None:
            image = downsample_2d(image, FIR)
            skips[-1] = skips[-1] + self.from_image(image)
        return image


class Ascent(nn.Module):
    """One resolution on the way up."""

    def __init__(self, spec: Architecture, level: int, skips: list[int]):
        super().__init__()
        width, below = (spec.width * spec.multipliers[min(i, len(spec.multipliers) - 1)] for i in (level, level + 1))
        self.stages = nn.ModuleList(
            Stage(spec, n + skips.pop(), width, attend=spec.size >> level == 16 and i == spec.blocks)
            for i, n in enumerate([below] + [width] * spec.blocks)
        )
        self.to_image = _to_image(width) if spec.ncsn or level == 0 else None
        self.double_size = Stage(spec, width, width, resample=1) if level else None

    def forward(
        self, h: Tensor, skips: list[Tensor], image: Tensor | None, time: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        for stage in self.stages:
            h = stage(torch.cat([h, skips.pop()], 1), time)
        if self.to_image is not None:
            image = self.to_image(h) + (0 if image is None else upsample_2d(image, FIR))
        return h if self.double_size is None else self.double_size(h, time), image


class Network(nn.Module):
    """dx/dt for images (batch, 3, size, size) at times t (batch,), with noise at t = 0."""

    frequencies: Tensor

    def __init__(self, spec: Architecture):
        super().__init__()
        self.spec, width, levels = spec, spec.width, range(len(spec.multipliers))
        self.register_buffer("frequencies", torch.zeros(width if spec.ncsn else 0))
        self.time = nn.Sequential(
            nn.Linear(width * (1 + spec.ncsn), 4 * width), nn.SiLU(), nn.Linear(4 * width, 4 * width)
        )
        self.first = nn.Conv2d(3, width, 3, padding=1)
        skips = [width]
        self.down = nn.ModuleList(Descent(spec, level, skips) for level in levels)
        self.middle = nn.ModuleList(Stage(spec, skips[-1], skips[-1], attend=attend) for attend in (True, False))
        self.up = nn.ModuleList(Ascent(spec, level, skips) for level in reversed(levels))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        label = 999 * (0.999 * t.float() + 0.001)
        if self.spec.ncsn:
            angles = label.log()[:, None] * self.frequencies * 2 * math.pi
            time = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        else:
            time = self.time(get_timestep_embedding(label, self.spec.width))
        image = x if self.spec.centered else 2 * x - 1
        skips = [self.first(image)]
        for descent in self.down:
            image = descent(skips, image, time)
        h, out = skips[-1], None
        for stage in self.middle:
            h = stage(h, time)
        for ascent in self.up:
            h, out = ascent(h, skips, out, time)
        assert out is not None
        return out / label.view(-1, 1, 1, 1) if self.spec.ncsn else out
