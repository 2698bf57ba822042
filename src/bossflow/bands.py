"""Splitting a sample into bands that a plan weights separately.

A sample is (channels, *space). An orthonormal transform turns the channels to their principal axes and space to
frequencies. A band is one ring of frequencies on one axis. Frequencies are relative to Nyquist, so a plan applies at
any resolution.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np
import scipy.fft
import torch
from torch import Tensor

from bossflow.errors import BossflowError
from bossflow.records import Record

LONG_AXIS = 256  # past this, an FFT beats a dense DCT matrix, and the ends matter too little to need a DCT
CHUNK = 1 << 22  # numbers held in float64 at once


class Bands(Record):
    """The default is one band: the whole sample."""

    edges: tuple[float, ...] = ()  # between the rings
    axes: tuple[tuple[float, ...], ...] = ()  # orthonormal rows; if empty, the channels share their weights

    @property
    def count(self) -> int:
        return (len(self.edges) + 1) * max(len(self.axes), 1)


def unpacked_shape(shape: Sequence[int], patches: tuple[int, int] | None) -> tuple[int, ...]:
    return tuple(shape) if patches is None else (shape[1] // 4, 2 * patches[0], 2 * patches[1])


def rings_for(shape: Sequence[int], fine: bool = False) -> Bands:
    """Eight log-spaced rings, or sixteen `fine` ones. A plain vector is one band."""
    longest = max(shape[1:], default=1)
    edges = np.geomspace(max(1.2 / longest, 0.004), *((1.1, 14) if fine else (0.9, 7)))
    edges = np.sort(np.r_[[edges[0] / 2] * fine, edges])
    return Bands(edges=edges.round(5).tolist() if longest > 1 else ())


class Basis:
    """Bands laid over samples of one shape. A spectrum is (batch, channel groups, coefficients)."""

    def __init__(
        self,
        bands: Bands,
        shape: Sequence[int],
        patches: tuple[int, int] | None,
        device: torch.device,
        dtype: torch.dtype,
    ):
        self.shape, self.patches, self.unpacked = tuple(shape), patches, unpacked_shape(shape, patches)
        if bands.axes and len(bands.axes) != self.unpacked[0]:
            raise BossflowError(f"This plan is for {len(bands.axes)} channels, not {self.unpacked[0]}. Search again.")
        self.groups, self.rings = max(len(bands.axes), 1), len(bands.edges) + 1
        # Each entry is an axis and its matrix, or None for the Hartley transform, which is its own inverse.
        self.transforms: list[tuple[int, Tensor | None]] = []
        if bands.axes:
            self.transforms.append((0, torch.tensor(bands.axes, dtype=dtype).to(device)))
        squares = np.zeros([1 if bands.axes else self.unpacked[0], *self.unpacked[1:]])
        for axis, n in enumerate(self.unpacked):
            if axis and n > 1 and bands.edges:
                long = n > LONG_AXIS
                matrix = None if long else torch.tensor(scipy.fft.dct(np.eye(n), norm="ortho", axis=0), dtype=dtype)
                self.transforms.append((axis, None if matrix is None else matrix.to(device)))
                frequencies = 2 * np.fft.fftfreq(n) if long else np.arange(n) / n
                squares += (frequencies**2).reshape(-1, *[1] * (len(self.unpacked) - axis - 1))
        ring = np.searchsorted(bands.edges, np.sqrt(squares).ravel())
        self.ring = torch.from_numpy(ring).to(device)
        self.members = [torch.from_numpy(np.flatnonzero(ring == r)).to(device) for r in range(self.rings)]

    def split(self, x: Tensor) -> Tensor:
        """The spectrum of x (batch, *shape)."""
        if self.patches is not None:
            x = x.reshape(len(x), *self.patches, -1, 2, 2).permute(0, 3, 1, 4, 2, 5)
        return self._transform(x, inverse=False).reshape(len(x), self.groups, -1)

    def merge(self, spectrum: Tensor) -> Tensor:
        x = self._transform(spectrum, inverse=True)
        if self.patches is not None:
            x = x.reshape(len(spectrum), -1, self.patches[0], 2, self.patches[1], 2).permute(0, 2, 4, 1, 3, 5)
        return x.reshape(-1, *self.shape)

    def _transform(self, x: Tensor, inverse: bool) -> Tensor:
        batch = len(x)
        for axis, matrix in self.transforms:
            n, after = self.unpacked[axis], prod(self.unpacked[axis + 1 :])
            x = x.reshape(-1, n, after)
            if matrix is None:
                fourier = torch.fft.fft(x, dim=1, norm="ortho")
                x = fourier.real - fourier.imag
            else:
                matrix = matrix.T if inverse else matrix
                with torch.autocast(x.device.type, enabled=False):  # the caller's autocast must not round the state
                    x = x[..., 0] @ matrix.T if after == 1 else torch.bmm(matrix.expand(len(x), n, n), x)
        return x.reshape(batch, -1)

    def spread(self, weights: Tensor) -> Tensor:
        """One weight a band, broadcast against a spectrum."""
        weights = weights.reshape(self.groups, self.rings)
        return weights if self.rings == 1 else weights.gather(1, self.ring.expand(self.groups, -1))

    def gram(self, spectra: Tensor) -> Tensor:
        """Inner products (bands, n, n) of n spectra (n, batch, groups, coefficients), per number in a sample."""
        n, spectra = len(spectra), spectra.cpu()
        gram = torch.zeros(self.groups, self.rings, n, n, dtype=torch.float64)
        for ring, members in enumerate(self.members):
            for chunk in members.cpu().split(max(1, CHUNK // max(1, prod(spectra.shape[:3])))):
                part = spectra[..., chunk].permute(2, 0, 1, 3).flatten(2).double()
                gram[:, ring] += part @ part.mT
        return gram.flatten(0, 1) / prod(self.shape)


basis_for = lru_cache(maxsize=16)(torch.inference_mode(False)(lambda *arguments: Basis(*arguments)))
