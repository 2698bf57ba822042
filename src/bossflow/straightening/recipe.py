"""The settings that decide a straightening's result."""

from dataclasses import dataclass
from typing import Literal

from bossflow.errors import BossflowError, one_of, whole_number

Train = Literal["plan", "lora", "full"]
Loss = Literal["auto", "paper", "reflow", "distill"]
TeacherKind = Literal["auto", "paper"]


@dataclass(frozen=True)
class Recipe:
    train: Train
    loss: Loss
    updates: int | None
    minutes: float | None
    samples: int | None
    batch: int
    learning_rate: float | None
    rank: int
    teacher: TeacherKind
    keep_table: bool

    def __post_init__(self) -> None:
        for name, literal in (("train", Train), ("loss", Loss), ("teacher", TeacherKind)):
            one_of(name, getattr(self, name), literal)
        for name in ("updates", "samples", "batch", "rank"):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value)
        for name in ("minutes", "learning_rate"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int | float) and 0 < value < 1e30):
                raise BossflowError(f"{name} must be a number above 0, not {value!r}.")
        if self.updates is not None and self.minutes is not None:
            raise BossflowError("Give the budget as updates or as minutes, not both.")
        if self.train == "plan" and not self.trains_table:
            raise BossflowError("train='plan' trains the table alone, which needs loss='auto' and no keep_table.")

    @property
    def trains_table(self) -> bool:
        """The paper's losses are defined for Euler steps, so they leave the table alone."""
        return self.loss == "auto" and not self.keep_table
