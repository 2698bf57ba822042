"""Reading users' files, and writing ours so that no half-written one is ever seen."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from bossflow.errors import BossflowError, brief

PathLike = str | os.PathLike[str]
PARTIAL = ".bossflow-partial"


def read_text(path: PathLike, what: str, limit: int) -> str:
    """The text of a UTF-8 or UTF-16 file, with or without a byte order mark, of at most `limit` bytes."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise BossflowError(f"The {what} {path} is over the limit of {limit >> 20} MB. Is it the right file?")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise BossflowError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise BossflowError(
            f"The {what} {path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from error


def read_tensors(path: PathLike) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, SafetensorError) as error:
        raise BossflowError(f"Cannot read {path}: {brief(error)}. Restore the file, or delete it and rerun.") from error


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once it is written whole."""
    path = Path(path)
    scratch = path.parent / f".{uuid.uuid4().hex}{PARTIAL}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or brief(error)
        raise BossflowError(f"Cannot write {path}: {cause}. Free some space or choose another place.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_tensors(path: PathLike, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as scratch:
        plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(plain, scratch, metadata)
