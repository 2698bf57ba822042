"""Claiming an output folder, so that runs neither collide nor overwrite each other's results."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock

from bossflow import processes
from bossflow.errors import BossflowError
from bossflow.files import PARTIAL, write_text
from bossflow.store import digest

STORE = "recording"


def results_in(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name))


def _take(folder: Path, command: str, settings: Any, results: str, overwrite: bool, stack: ExitStack) -> None:
    private = folder / ".bossflow"
    try:
        private.mkdir(parents=True, exist_ok=True)
        stack.enter_context(filelock.FileLock(private / "lock", timeout=0))
    except filelock.Timeout as error:
        raise BossflowError(f"Another bossflow run is using {folder}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise BossflowError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from error
    for place in (folder, private, folder / STORE):
        for leftover in place.glob(f"*{PARTIAL}"):
            leftover.unlink()
    marker, wanted = private / command, digest(settings)
    if not marker.exists() or marker.read_bytes() != wanted.encode():
        found = results_in(folder, results)
        if found and not overwrite:
            raise BossflowError(
                f"{found[0]} was made with another model or other settings. Choose another --out, or add --overwrite."
            )
        for path in found:
            path.unlink()
    write_text(marker, wanted)


@contextmanager
def claim(folder: Path, command: str, settings: Any, results: str, overwrite: bool) -> Iterator[None]:
    """Hold `folder` for one run. `results` matches the names of the files that the command writes there."""
    with ExitStack() as stack:
        if processes.rank() == 0:
            _take(folder, command, settings, results, overwrite, stack)
        processes.wait()
        yield
        processes.wait()
