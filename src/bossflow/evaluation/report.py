"""A report's figures, and its two files: JSON, and one HTML page that needs nothing beside it."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jinja2
from PIL import Image

from bossflow import processes
from bossflow.evaluation.perception import Distances
from bossflow.evaluation.statistics import Estimate
from bossflow.files import PathLike, write_text
from bossflow.identity import Model
from bossflow.records import Record

Kind = Literal["plan", "stock", "paper", "adaptive", "before"]


class Row(Record):
    """One solver at one count of calls. The estimates are None if it blew up."""

    name: str
    kind: Kind
    calls: int
    samples: int
    error: Estimate | None = None
    worst: float | None = None
    psnr: float | None = None
    over_plan: Estimate | None = None  # its error over that of the plan with as many calls, paired by noise
    distances: dict[str, Distances] = {}


class Straightness(Record):
    """‖v(σ) − the chord from noise to sample‖² along the flow, and its integral. A straight flow has 0."""

    sigmas: list[float]
    deviations: list[float]
    total: float


class Figures(Record):
    summary: list[str]
    model: Model
    split: str  # "test", or "validation" for the samples that chose the plan
    samples: int
    conditions: list[str]  # of the samples in the pictures
    conditions_held_out: bool
    reference_calls: int
    reference_error: float
    compared_with: str | None  # what the distribution distances are measured to
    rows: list[Row]
    schedules: dict[str, list[list[float]]]
    straightness: dict[str, Straightness]


@dataclass(frozen=True)
class Gallery:
    title: str
    strips: list[tuple[str, Image.Image]]


def _data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


@dataclass(frozen=True, repr=False)
class Report:
    figures: Figures
    galleries: list[Gallery]

    @property
    def summary(self) -> str:
        return " ".join(self.figures.summary)

    def __repr__(self) -> str:
        return self.summary

    def html(self) -> str:
        from bossflow.evaluation import charts  # matplotlib is slow to import

        pages = jinja2.Environment(loader=jinja2.PackageLoader("bossflow.evaluation", "."), autoescape=True)
        pages.filters |= {"url": _data_url, "short": lambda value: f"{value:.3g}"}
        return pages.get_template("report.html").render(
            f=self.figures, galleries=self.galleries, charts=charts.draw(self.figures)
        )

    def save(self, path: PathLike) -> None:
        """Write the page, and the figures beside it as .json. A path that ends in .json gets the figures alone."""
        if processes.rank() == 0:
            write_text(Path(path).with_suffix(".json"), self.figures.model_dump_json(indent=1) + "\n")
            if Path(path).suffix.lower() != ".json":
                write_text(path, self.html())
