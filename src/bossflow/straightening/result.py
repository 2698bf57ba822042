"""A straightened flow with its plan, and its folder. docs/formats.md describes the folder."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from pydantic import JsonValue, PositiveInt

from bossflow import processes
from bossflow.errors import BossflowError
from bossflow.evaluation.report import Report
from bossflow.files import PathLike, read_tensors, read_text, write_tensors, write_text
from bossflow.flow import Flow
from bossflow.identity import Weights
from bossflow.plan import Plan
from bossflow.records import Record, parse_record
from bossflow.straightening.recipe import Train
from bossflow.straightening.student import student_of, trainable

MANIFEST = "straightened.json"
FILES = r"straightened\.(json|safetensors)|pytorch_lora_weights(_2)?\.safetensors|plan\.json|straightening\.(html|json)"
WeightsFile = Literal[
    "straightened.safetensors", "pytorch_lora_weights.safetensors", "pytorch_lora_weights_2.safetensors"
]
# diffusers loads a second expert's LoRA from a file of its own, under the first one's prefix.
FIRST, SECOND = "transformer.", "transformer_2."


class Manifest(Record):
    format: Literal["bossflow-straightened"] = "bossflow-straightened"
    version: int = 1
    train: Train
    rank: PositiveInt
    base: Weights | None
    origin: dict[str, JsonValue]  # arguments for `load`
    weights: dict[WeightsFile, str]  # SHA-256 of each file


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_destination(flow: Flow, folder: Path) -> None:
    if any((folder / name).exists() for name in ("config.json", "model_index.json")):
        raise BossflowError(
            f"{folder} holds a model, which stays as it is. Save the straightened {flow.name} elsewhere."
        )


@dataclass(frozen=True)
class Result:
    flow: Flow
    plan: Plan
    report: Report  # before and after, on held-out noise
    train: Train
    rank: int

    def save(self, folder: PathLike) -> None:
        """Write a folder that `bossflow.load` opens."""
        folder, base = Path(folder), self.flow.teacher
        assert base is not None
        check_destination(base, folder)
        if processes.rank() == 0:
            files: dict[WeightsFile, dict[str, torch.Tensor]] = {}
            for key, weight in trainable(self.flow).items():
                if self.train == "full":
                    files.setdefault("straightened.safetensors", {})[key] = weight
                elif key.startswith(SECOND):
                    files.setdefault("pytorch_lora_weights_2.safetensors", {})[key.replace(SECOND, FIRST, 1)] = weight
                else:
                    files.setdefault("pytorch_lora_weights.safetensors", {})[key] = weight
            for name, weights in files.items():
                write_tensors(folder / name, weights, {"format": "pt"})
            self.plan.save(folder / "plan.json")
            self.report.save(folder / "straightening.html")
            digests = {name: file_digest(folder / name) for name in files}
            manifest = Manifest(
                train=self.train, rank=self.rank, base=base.describe().weights, origin=base.origin, weights=digests
            )
            write_text(folder / MANIFEST, manifest.model_dump_json(indent=1) + "\n")  # last: it vouches for the rest
        processes.wait()


def read_manifest(folder: Path) -> Manifest:
    manifest = parse_record(Manifest, read_text(folder / MANIFEST, "manifest", 64 << 20), str(folder / MANIFEST))
    for name, wanted in manifest.weights.items():
        if not (folder / name).exists() or file_digest(folder / name) != wanted:
            raise BossflowError(f"{folder / name} is missing or damaged. Restore it, or straighten again.")
    return manifest


@torch.no_grad()
def restore(folder: Path, manifest: Manifest, base: Flow) -> Flow:
    found = base.describe().weights
    if manifest.base and (difference := manifest.base.differs(found) if found else "it had weights"):
        raise BossflowError(f"{folder} was straightened from another model than {base.name}: {difference}. Use base=.")
    student = student_of(base, manifest.train, manifest.rank)
    stored = {
        key.replace(FIRST, SECOND, 1) if name.endswith("_2.safetensors") else key: weight
        for name in manifest.weights
        for key, weight in read_tensors(folder / name).items()
    }
    weights = trainable(student)
    if {key: weight.shape for key, weight in stored.items()} != {key: weight.shape for key, weight in weights.items()}:
        raise BossflowError(f"The weights in {folder} do not match the layers of {base.name}. Straighten it again.")
    for key, weight in weights.items():
        weight.copy_(stored[key])
    return replace(student, name=str(folder))
