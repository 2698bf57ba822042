"""Estimates with 95% intervals."""

import numpy as np
import scipy.stats
import torch
from torch import Tensor, nn

from bossflow.errors import optional
from bossflow.records import Record
from bossflow.schedules import Array


class Estimate(Record):
    value: float
    low: float
    high: float


def ratio(above: Array, below: Array) -> Estimate:
    """The ratio of two means over the same noises, with a paired bootstrap interval."""

    def statistic(a: Array, b: Array, axis: int = -1) -> Array:
        return (a.mean(axis) + 1e-30) / (b.mean(axis) + 1e-30)

    interval = scipy.stats.bootstrap(
        (above, below), statistic, paired=True, n_resamples=2000, batch=100, method="percentile", rng=0
    ).confidence_interval
    return Estimate(value=float(statistic(above, below)), low=interval.low, high=interval.high)


def mean(values: Array) -> Estimate:
    return ratio(values, np.ones_like(values))


def kernel_distance(ours: Tensor, theirs: Tensor) -> Estimate:
    """KID (Bińkowski et al., 2018) between two sets of n features.

    No sample is paired with its opposite number, so this stays unbiased when both sets come from the same noises.
    The interval is the U-statistic's own.
    """
    kernel = optional("torchmetrics.image.kid", "metrics").poly_kernel
    x, y, n = ours.double(), theirs.double(), len(ours)
    means, squares = [], 0.0
    for first in range(0, n, 256):
        a, b = x[first : first + 256], y[first : first + 256]
        terms = kernel(a, x) + kernel(b, y) - kernel(a, y) - kernel(b, x)
        terms.diagonal(first).zero_()
        means.append(terms.sum(1) / (n - 1))
        squares += terms.square().sum().item() / (n * (n - 1))
    rows = torch.cat(means)
    value = rows.mean().item()
    pairs = max(squares - value**2, 0) / (n * (n - 1))
    margin = 1.96 * max(4 * rows.var().item() / n - 2 * pairs, 2 * pairs) ** 0.5
    return Estimate(value=value, low=value - margin, high=value + margin)


def frechet_distance(ours: Tensor, theirs: Tensor) -> float:
    features = torch.cat([ours, theirs]).double()
    if len(features) < features.shape[1]:  # the distance is the same in the samples' span, and far cheaper
        features = torch.linalg.qr(features.T, mode="r").R.T
    identity = nn.Identity()
    vars(identity)["num_features"] = features.shape[1]
    metric = optional("torchmetrics.image.fid", "metrics").FrechetInceptionDistance(identity)
    metric.sync_on_compute = metric._to_sync = False  # every process already holds all the features
    metric.update(features[: len(ours)], real=False)
    metric.update(features[len(ours) :], real=True)
    return max(metric.compute().item(), 0.0)
