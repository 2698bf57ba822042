"""Prompts for a pipeline: the user's list or file, or a built-in set."""

import io
import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from bossflow.errors import BossflowError
from bossflow.files import PathLike, read_text

BUILT_IN = Path(__file__).parent / "models" / "prompts.txt"
MAX_PROMPTS = 100_000
MAX_LENGTH = 20_000
MAX_BYTES = 32 << 20


def checked_prompts(prompts: Sequence[str] | PathLike | None) -> list[str]:
    """The distinct prompts, in order. A path names a file with one on each line, where blank lines do not count."""
    if prompts is None or isinstance(prompts, os.PathLike):
        text = read_text(prompts or BUILT_IN, "prompts file", MAX_BYTES)
        if "\0" in text:
            raise BossflowError(f"{prompts} is not a text file. Save one prompt on each line, as UTF-8.")
        lines = (line.strip() for line in io.StringIO(text, newline=None))
        prompts = list(islice(filter(None, lines), MAX_PROMPTS + 1))
    if isinstance(prompts, str) or not all(isinstance(prompt, str) for prompt in prompts):
        raise BossflowError("prompts must be a list of strings, or the pathlib.Path of a file with one on each line.")
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise BossflowError(f"There are {'too many' if prompts else 'no'} prompts. Give from 1 to {MAX_PROMPTS:,}.")
    if max(map(len, prompts)) > MAX_LENGTH:
        raise BossflowError(f"A prompt is over {MAX_LENGTH:,} characters long. Put one prompt on each line.")
    return list(dict.fromkeys(prompts))
