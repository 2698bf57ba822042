"""Judging images by the features of DINOv2 and Inception."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from bossflow import processes
from bossflow.errors import BossflowError, brief, optional
from bossflow.evaluation import statistics
from bossflow.evaluation.inception import load_inception
from bossflow.evaluation.statistics import Estimate
from bossflow.files import PathLike
from bossflow.flow import Flow
from bossflow.records import Record

DINO = "facebook/dinov2-small"
FEWEST = 16
SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"}
Features = dict[str, Tensor]


class Distances(Record):
    samples: int  # on each side; a Fréchet distance is biased upward, and compares only at equal counts
    paired: Estimate  # cosine distance to the reference's sample from the same noise
    frechet: float
    kernel: Estimate


def load_dino(device: torch.device) -> Callable[[Tensor], Tensor]:
    try:
        model = optional("transformers", "metrics").AutoModel.from_pretrained(DINO).to(device)
    except OSError as error:
        raise BossflowError(f"Cannot download {DINO}: {brief(error)}") from error
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)[..., None, None]

    def features(images: Tensor) -> Tensor:
        resized = functional.interpolate(images, (224, 224), mode="bicubic", antialias=True).clamp(0, 1)
        return model((resized - mean) / spread).pooler_output

    return features


def read_image(path: Path) -> Tensor:
    try:
        with Image.open(path) as image:
            return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1) / 255
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BossflowError(f"Cannot read the image {path}: {brief(error)}. Remove or replace it.") from error


def real_images(folder: PathLike, count: int) -> list[Path]:
    """`count` files spread over the folder. All of its images must be readable, and of one size."""
    paths = sorted(p for p in Path(folder).rglob("*") if p.suffix.lower() in SUFFIXES and not p.name.startswith("."))
    if not paths:
        raise BossflowError(f"There are no images in {folder}. Name a folder of PNG or JPEG files.")
    size = read_image(paths[0]).shape[1:]
    for path in paths[1:]:
        if (other := read_image(path).shape[1:]) != size:
            raise BossflowError(
                f"{path} is {other[1]}×{other[0]}, but {paths[0].name} is {size[1]}×{size[0]}. Use one size."
            )
    if len(paths) < count:
        raise BossflowError(
            f"{folder} has too few images: {len(paths)}, for {count} samples. Add some, or lower samples."
        )
    return [paths[i * len(paths) // count] for i in range(count)]


@dataclass(frozen=True)
class Judges:
    networks: dict[str, Callable[[Tensor], Tensor]]
    device: torch.device

    @torch.no_grad()
    def features(self, batches: Iterable[Tensor]) -> Features:
        """Of every process's images (batch, 1 or 3, height, width), rounded to 8 bits as a saved file would be."""
        found: dict[str, list[Tensor]] = {name: [] for name in self.networks}
        for batch in batches:
            for images in batch.split(8):
                images = (images.to(self.device).float() * 255).round().expand(-1, 3, -1, -1) / 255
                for name, network in self.networks.items():
                    found[name].append(network(images).float().cpu())
        return {name: torch.cat(processes.gather(parts)) for name, parts in found.items()}


def judges_for(flow: Flow, samples: int, dino: bool, inception: PathLike | None) -> Judges:
    if flow.decode is None:
        raise BossflowError(
            f"{flow.name} does not make images, so it has no image metrics. Give from_callable a decode."
        )
    if samples < FEWEST:
        raise BossflowError(f"{samples} samples are too few for image metrics. Use at least {FEWEST}, and better 500.")
    optional("torchmetrics", "metrics")
    networks: dict[str, Callable[[Tensor], Tensor]] = {}
    if inception is not None:
        networks["Inception"] = load_inception(inception, flow.device)
    if dino:
        networks["DINOv2"] = load_dino(flow.device)
    return Judges(networks, flow.device)


def distances(ours: Features, reference: Features, target: Features) -> dict[str, Distances]:
    return {
        name: Distances(
            samples=len(features),
            paired=statistics.mean((1 - functional.cosine_similarity(features, reference[name])).double().numpy()),
            frechet=statistics.frechet_distance(features, target[name]),
            kernel=statistics.kernel_distance(features, target[name]),
        )
        for name, features in ours.items()
    }
