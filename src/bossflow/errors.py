"""The errors that a user can cause, and the checks that raise them."""

import importlib
import numbers
from types import ModuleType
from typing import Any, get_args


class BossflowError(Exception):
    """Base of every error that a user can cause. The message names the cause and the fix."""


class NotFiniteError(BossflowError):
    """A model or a solver produced NaN or infinity."""


def whole_number(name: str, value: Any, least: int = 1, most: int = 10**9) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise BossflowError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(value)


def one_of(name: str, value: Any, literal: Any) -> None:
    if value not in get_args(literal):
        raise BossflowError(f"{name} must be one of {', '.join(map(repr, get_args(literal)))}, not {value!r}.")


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of bossflow's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise BossflowError(
            f"This needs {module}. Install it from bossflow's folder with: pip install '.[{extra}]'"
        ) from error


def brief(error: BaseException) -> str:
    """Another library's error, short enough for a one-line message."""
    return " ".join(str(error).split())[:300] or type(error).__name__
