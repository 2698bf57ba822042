"""Model outputs on disk, named by a digest of all that decides them.

This is what keeps memory flat and makes work resumable: a rerun finds what it has done, and any change of
model, noise or solver leads to other names.
"""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from bossflow.files import PathLike, read_tensors, read_text, write_tensors, write_text
from bossflow.records import Record, parse_record

VERSION = 1  # part of every name, so files of another meaning are never mistaken for ours
HEADER = "recording.json"


class Header(Record):
    format: Literal["bossflow-recording"] = "bossflow-recording"
    version: int = VERSION


def digest(*parts: Any) -> str:
    """A stable hash of tensors, arrays, containers and anything with a stable repr."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = part.tolist()
        if isinstance(part, Tensor):
            hashed.update(f"{part.dtype}{part.shape}".encode())
            hashed.update(part.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        elif isinstance(part, dict):
            hashed.update(digest(*sorted(part.items(), key=lambda item: str(item[0]))).encode())
        elif isinstance(part, list | tuple):
            hashed.update(digest(*part).encode())
        else:
            hashed.update(repr(part).encode() + b"\0")
    return hashed.hexdigest()[:32]


@dataclass(frozen=True)
class Store:
    folder: Path

    def path(self, key: Any, suffix: str = "safetensors") -> Path:
        return self.folder / f"{digest(VERSION, key)}.{suffix}"

    def cached(self, key: Any, compute: Callable[[], Tensor]) -> Tensor:
        """The tensor stored under `key`, on the CPU; computed first if it is not there."""
        path = self.path(key)
        if not path.exists():
            write_tensors(path, {"value": compute()})
            if not (self.folder / HEADER).exists():
                write_text(self.folder / HEADER, Header().model_dump_json() + "\n")
        return read_tensors(path)["value"]


@contextmanager
def open_store(folder: PathLike | None) -> Iterator[Store]:
    """A store in `folder`, or in a temporary one that is removed afterwards."""
    if folder and (header := Path(folder, HEADER)).exists():
        parse_record(Header, read_text(header, "header", 1 << 20), str(header))
    with ExitStack() as stack:
        yield Store(Path(folder or stack.enter_context(tempfile.TemporaryDirectory(prefix="bossflow-"))))
