"""A solver as a table, and its file. docs/formats.md describes the file."""

from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, JsonValue, model_validator
from torch import Tensor

from bossflow.bands import Bands
from bossflow.files import PathLike, read_text, write_text
from bossflow.identity import Model
from bossflow.records import Record, parse_record
from bossflow.schedules import Array
from bossflow.store import digest

MAX_STEPS = 1000
MAX_BYTES = 32 << 20
_FIRST_ERROR = Field(fail_fast=True)


class Plan(Record):
    """K model calls. Call k gives v_k = v(x_k, sigmas[k]), and then, in each band b,

        x_{k+1} = weights[k][b] · [x_0, v_0, …, v_k].

    x_0 is the noise and x_K the sample. `sigmas` holds the K times of the calls, then 0.
    """

    format: Literal["bossflow-plan"] = "bossflow-plan"
    version: int = 1
    name: str
    sigmas: Annotated[list[float], Field(min_length=2, max_length=MAX_STEPS + 1), _FIRST_ERROR]
    model: Model | None = None
    provenance: dict[str, JsonValue] = {}
    bands: Bands = Bands()
    weights: Annotated[list[Annotated[list[Annotated[list[float], _FIRST_ERROR]], _FIRST_ERROR]], _FIRST_ERROR]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.sigmas[-1] != 0 or not all(0 < sigma <= 1 for sigma in self.sigmas[:-1]):
            raise ValueError("sigmas must lie above 0 and at most at 1, and end with 0")
        if len(self.weights) != self.steps:
            raise ValueError(f"{self.steps} steps need {self.steps} rows of weights, not {len(self.weights)}")
        for k, row in enumerate(self.weights):
            if len(row) != self.bands.count or any(len(band) != k + 2 for band in row):
                raise ValueError(f"row {k} of the weights must hold {self.bands.count} × {k + 2} numbers")
        axes = np.array(self.bands.axes, ndmin=2)
        if axes.size and not (len(axes) == len(axes.T) and np.allclose(axes @ axes.T, np.eye(len(axes)), atol=1e-4)):
            raise ValueError("the bands' axes must be orthonormal")
        if list(self.bands.edges) != sorted(self.bands.edges):
            raise ValueError("the bands' edges must rise")
        return self

    @classmethod
    def of_table(
        cls, name: str, sigmas: Array | list[float], table: Tensor | Array, bands: Bands | None = None
    ) -> Self:
        """From a table (K, bands, K+1), or (K, K+1) for one band. Row k ends at column k+1."""
        table = table.reshape(len(table), -1, len(table) + 1)
        weights = [row[:, : k + 2].tolist() for k, row in enumerate(table)]
        return cls(name=name, sigmas=[float(sigma) for sigma in sigmas], weights=weights, bands=bands or Bands())

    @property
    def steps(self) -> int:
        """The number of model calls."""
        return len(self.sigmas) - 1

    @property
    def table(self) -> Tensor:
        """The weights as (K, bands, K+1), padded with zeros."""
        table = np.zeros((self.steps, self.bands.count, self.steps + 1))
        for k, row in enumerate(self.weights):
            table[k, :, : k + 2] = row
        return torch.from_numpy(table)

    def key(self) -> str:
        """A digest of what the plan computes."""
        return digest(self.sigmas, self.table, self.bands)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def save(self, path: PathLike) -> None:
        write_text(path, self.model_dump_json() + "\n")

    def __repr__(self) -> str:
        return f"Plan({self.name!r}, sigmas={np.round(self.sigmas, 4).tolist()}, bands={self.bands.count})"

    __str__ = __repr__


def load_plan(path: PathLike) -> Plan:
    """Read a file written by `Plan.save`."""
    return parse_record(Plan, read_text(path, "plan", MAX_BYTES), str(path))
