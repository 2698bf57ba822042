"""Samples as pictures."""

from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from bossflow.flow import Flow


def to_image(pixels: Tensor) -> Image.Image:
    """From (1 or 3, height, width) in [0, 1]."""
    return Image.fromarray(
        (pixels.float().nan_to_num().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2).cpu().numpy()
    )


def _heat_maps(samples: Tensor, scale: float) -> Tensor:
    """Any samples as grey maps: the first plane of each, or a vector's entries side by side."""
    planes = samples[:, None] if samples.ndim == 2 else samples.reshape(len(samples), -1, *samples.shape[-2:])[:, 0]
    return torch.nn.functional.interpolate(planes[:, None].float(), (64, 64)) / (2 * scale) + 0.5


def strip(flow: Flow, samples: Tensor, scale: float) -> Image.Image:
    """Samples side by side, about 100 px high. `scale` is their usual size, for those that are not images."""
    decoded = flow.decode(samples.to(flow.device)) if flow.decode else _heat_maps(samples, scale)
    image = to_image(torch.cat(list(decoded), -1))
    zoom = 112 // image.height or 192 / max(image.height, 192)
    size = round(image.width * zoom), round(image.height * zoom)
    return image.resize(size, Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.LANCZOS)


def sheet(rows: Sequence[tuple[str, Image.Image]]) -> Image.Image:
    """Strips one above another, each with its label on the left."""
    font, gap = ImageFont.load_default(15), 6
    measure = ImageDraw.Draw(Image.new("L", (1, 1)))
    left = 2 * gap + max(int(measure.textbbox((0, 0), label, font)[2]) for label, _ in rows)
    size = left + max(image.width for _, image in rows) + gap, sum(image.height + gap for _, image in rows) + gap
    canvas, top = Image.new("RGB", size, "white"), gap
    for label, image in rows:
        ImageDraw.Draw(canvas).text((gap, top + image.height // 2), label, "black", font, anchor="lm")
        canvas.paste(image, (left, top))
        top += image.height + gap
    return canvas
