"""Sharing work among the processes that `accelerate launch` started. Alone, each function is trivial."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def share(items: Sequence[T]) -> Sequence[T]:
    """This process's run of `items`. Runs follow each other in the order of the ranks."""
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]


def gather(items: list[T]) -> list[T]:
    """Every process's items, in the order of the ranks."""
    if count() == 1:
        return items
    parts: list[Any] = [None] * count()
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def wait() -> None:
    gather([])


def add_in_place(tensor: Tensor) -> None:
    if count() > 1:
        dist.all_reduce(tensor)
