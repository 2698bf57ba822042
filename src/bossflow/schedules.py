"""Schedules: decreasing σ values that end at 0."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from bossflow.errors import BossflowError

Array = NDArray[np.float64]


def checked(sigmas: Iterable[float]) -> Array:
    try:
        values = np.array([float(sigma) for sigma in sigmas])
    except (TypeError, ValueError) as error:
        raise BossflowError(f"A schedule is a list of numbers, not {sigmas!r}.") from error
    if len(values) < 2 or not (values[0] <= 1 and values[-1] == 0 and (np.diff(values) < 0).all()):
        raise BossflowError(f"A schedule must fall strictly, from at most 1 to exactly 0, unlike {values.tolist()}.")
    return values


def uniform(intervals: int, start: float = 1.0) -> Array:
    return np.linspace(start, 0, intervals + 1)


def resampled(sigmas: Array, intervals: int, effort: Array | None = None) -> Array:
    """A schedule whose intervals share equally the `effort` (by default 1) of each interval of `sigmas`."""
    total = np.r_[0, np.cumsum(np.ones(len(sigmas) - 1) if effort is None else effort)]
    return np.interp(np.linspace(0, total[-1], intervals + 1), total, sigmas)
