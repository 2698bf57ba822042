"""Flows with known answers, and small real models."""

import diffusers
import torch
from torch import nn

import bossflow
from bossflow import schedules, solvers

MEAN, SPREAD = 0.7, 0.4


def wide(sigma, x):
    return sigma.reshape(-1, *[1] * (x.ndim - 1))


def gaussian_velocity(x, sigma, mean=MEAN, spread=SPREAD):
    """dx/dσ for data N(mean, spread²). It takes the noise z to exactly mean + spread·z."""
    s = wide(sigma, x)
    return (s - (1 - s) * spread**2) / ((1 - s) ** 2 * spread**2 + s**2) * (x - (1 - s) * mean) - mean


def mixture_velocity(x, sigma, scale=1.0):
    """dx/dσ for numbers drawn from two Gaussians at ±scale."""
    s, spread = wide(sigma, x), 0.5 * scale
    upper = torch.sigmoid(2 * x * (1 - s) * scale / ((1 - s) ** 2 * spread**2 + s**2))
    return gaussian_velocity(x, sigma, -scale, spread).lerp(gaussian_velocity(x, sigma, scale, spread), upper)


def flow_of(velocity=mixture_velocity, shape=(6,), **options):
    return bossflow.from_callable(velocity, shape, noise_at=1, **options)


class Counted:
    """A velocity that notes each sample's σ."""

    def __init__(self, velocity=mixture_velocity):
        self.velocity, self.sigmas = velocity, []

    def __call__(self, x, sigma):
        self.sigmas += sigma.tolist()
        return self.velocity(x, sigma)


class Trainable(nn.Module):
    """The mixture's velocity, plus a network."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 32), nn.Dropout(), nn.SiLU(), nn.Linear(32, 32), nn.SiLU())
        self.last = nn.Linear(32, 2)

    def forward(self, x, sigma):
        return mixture_velocity(x, sigma) + self.last(self.layers(torch.cat([x, sigma[:, None].to(x)], 1)))


def uniform(steps, start=1.0):
    return solvers.euler(schedules.uniform(steps, start))


def error(flow, plan, truth_of=None, seeds=range(64)):
    """Against 300 steps that share nothing with a search: dense at both ends, for data of any scale."""
    start = flow.convention.start
    grid = [start, *(s for s in torch.linspace(13, -13, 300).double().sigmoid().tolist() if s < start), 0]
    truth = bossflow.sample(truth_of or flow, solvers.adams(grid, 2), seeds=seeds)
    return (bossflow.sample(flow, plan, seeds=seeds) - truth).double().square().mean().item()


def save_unet(folder, scheduler=None, seed=0, **options):
    torch.manual_seed(seed)
    unet = diffusers.UNet2DModel(
        **{"sample_size": 4, "in_channels": 3, "out_channels": 3} | options,
        block_out_channels=(8,),
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        norm_num_groups=2,
    )
    unet.save_pretrained(folder)
    (scheduler or diffusers.FlowMatchEulerDiscreteScheduler()).save_pretrained(folder)
    return unet.eval()
