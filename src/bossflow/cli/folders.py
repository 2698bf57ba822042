"""Claiming an output folder, so that runs neither collide nor overwrite each other's results."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Claim:
    marker: Path  # holds a digest of the settings that made the folder's results
    settings: str
    kept: list[Path]  # results that these same settings made
    stale: list[Path]

    def clear(self) -> None:
        """Make way for new results. A run that fails before this leaves the old ones."""
        if processes.rank() == 0:
            for path in self.stale:
                path.unlink()
            write_text(self.marker, self.settings)
        processes.wait()


def _take(folder: Path, command: str, settings: str, results: str, stack: ExitStack) -> Claim:
    private = folder / ".bossflow"
    try:
        private.mkdir(parents=True, exist_ok=True)
        stack.enter_context(filelock.FileLock(private / "lock", timeout=0))
        tempfile.TemporaryFile(dir=folder).close()
    except filelock.Timeout as error:
        raise BossflowError(f"Another bossflow run is using {folder}. Wait for it, or choose another --out.") from error
    except OSError as error:
        raise BossflowError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from error
    for place in (folder, private, folder / STORE):
        for leftover in place.glob(f"*{PARTIAL}"):
            leftover.unlink()
    marker, found = private / command, results_in(folder, results)
    same = marker.exists() and marker.read_bytes() == settings.encode()
    return Claim(marker, settings, found if same else [], [] if same else found)


@contextmanager
def claim(folder: Path, command: str, settings: Any, results: str, overwrite: bool) -> Iterator[Claim]:
    """Hold `folder` for one run. `results` matches the names of the files that the command writes there."""
    with ExitStack() as stack:
        mine = [_take(folder, command, digest(settings), results, stack)] if processes.rank() == 0 else []
        [held] = processes.gather(mine)
        if held.stale and not overwrite:
            raise BossflowError(
                f"{held.stale[0]} was made with another model or other settings. "
                "Choose another --out, or add --overwrite."
            )
        yield held
        processes.wait()
