"""The report's charts, drawn from its figures."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from bossflow.evaluation.report import Figures, Row
from bossflow.stock import family


def _against_calls(figures: Figures, label: str, value: Callable[[Row], float], log: bool, axes: Axes) -> None:
    lines = defaultdict(list)
    for row in figures.rows:
        if row.error is not None and row.kind != "adaptive" and (log or row.distances):
            lines[family(row.name), row.kind == "plan"].append((row.calls, value(row)))
    for (name, ours), points in lines.items():
        style = {"color": "black", "linewidth": 2.5} if ours else {"linewidth": 1.2, "markersize": 4}
        axes.plot(*zip(*sorted(points), strict=True), marker="s" if ours else "o", label=name[:30], **style)
    if log:
        axes.axhline(max(figures.reference_error, 1e-16), color="grey", linestyle=":", label="Reference's own error")
        axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Model calls", ylabel=label)


def _step_sizes(schedules: list[list[float]], axes: Axes) -> None:
    for sigmas in schedules:
        axes.plot(1 - np.array(sigmas[:-1]), -np.diff(sigmas), marker="o", label=f"K = {len(sigmas) - 1}")
    axes.set(xlabel="Time, from noise (0) to data (1)", ylabel="Step size", xlim=(-0.03, 1), ylim=(0, None))


def _straightness(figures: Figures, axes: Axes) -> None:
    for name, curve in figures.straightness.items():
        axes.plot(1 - np.array(curve.sigmas), curve.deviations, label=f"{name} (total {curve.total:.3g})")
    axes.set(xlabel="Time, from noise (0) to data (1)", ylabel="Squared deviation from a straight line", ylim=(0, None))


def _image(paint: Callable[[Axes], None]) -> Image.Image:
    # Names come from users' files, so dollar signs in them must not be read as formulas.
    figure = Figure((5.4, 4.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    paint(axes)
    axes.grid(alpha=0.25)
    with matplotlib.rc_context({"text.parse_math": False}):
        figure.legend(loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def draw(figures: Figures) -> dict[str, Image.Image]:
    def error(row: Row) -> float:
        return max(row.error.value if row.error else 0, 1e-16)

    def kernel(network: str, row: Row) -> float:
        return row.distances[network].kernel.value

    painters = {"Error against calls": partial(_against_calls, figures, "Mean squared error", error, True)}
    for name in dict.fromkeys(name for row in figures.rows for name in row.distances):
        painters[f"{name} kernel distance against calls"] = partial(
            _against_calls, figures, "Kernel distance", partial(kernel, name), False
        )
    painters |= {f"Step sizes: {name}": partial(_step_sizes, found) for name, found in figures.schedules.items()}
    if figures.straightness:
        painters["Straightness over time"] = partial(_straightness, figures)
    return {title: _image(paint) for title, paint in painters.items()}
