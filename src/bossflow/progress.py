"""Progress bars, shown on a terminal only, and the log that tells users what is going on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from bossflow import processes

log = logging.getLogger("bossflow")
console = Console(stderr=True, markup=False, highlight=False, emoji=False)


@contextmanager
def bar(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `update(advance=, note=)`."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    hidden = not console.is_terminal or processes.rank() > 0
    with Progress(*columns, console=console, transient=True, disable=hidden) as progress:
        task = progress.add_task(title, total=total, completed=done, note="")
        yield lambda **fields: progress.update(task, **fields)
