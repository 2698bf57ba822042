"""How a search spends its model calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bossflow.draws import PROBE_CALLS
from bossflow.errors import BossflowError
from bossflow.reference import PILOT_INTERVALS
from bossflow.searching.times import ATTEMPTS
from bossflow.stock import FAMILIES


@dataclass(frozen=True)
class Effort:
    """The defaults cost under 1,500 calls to record and fit, and 2,500 in all, for any one K up to 10."""

    trajectories: int = 32
    intervals: int = 24
    fitting: int = 22  # calls a trajectory for each K: a small K gets several attempts
    pilots: int = 3
    validation: int = 11
    few: int = 2  # validation noises that check the reference, and that choose among the stock families

    def attempts(self, steps: int) -> int:
        return min(max(self.fitting // steps, 1), len(ATTEMPTS))

    def per_trajectory(self, steps: Sequence[int]) -> int:
        return self.intervals + sum(k * self.attempts(k) for k in steps)

    def search_calls(self, steps: Sequence[int]) -> int:
        return self.trajectories * self.per_trajectory(steps)

    def calls(self, steps: Sequence[int], entrants: int) -> int:
        """At most this many, with `entrants` plans validated for each K."""
        checks = self.validation * (self.intervals + entrants * sum(steps))
        checks += self.few * (2 * self.intervals + FAMILIES * sum(steps))
        return PROBE_CALLS + self.pilots * PILOT_INTERVALS + self.search_calls(steps) + checks


def default_effort(steps: int) -> Effort:
    """The reference stays twice as fine as the plan. It doubles in tiers, so that nearby K share a recording."""
    return Effort(intervals=Effort.intervals * 2 ** max(0, math.ceil(math.log2(steps / 12))))


def within(budget: int, steps: Sequence[int], entrants: int, fixed: dict[str, int]) -> Effort:
    """The effort that keeps to `budget` for all of `steps`. `fixed` holds the fields that the user has set."""
    usual = default_effort(max(steps))
    share = budget / usual.calls(steps, entrants)
    effort = Effort(
        trajectories=0,
        intervals=max(round(usual.intervals * share**0.3), 2 * max(steps), 8),
        fitting=round(usual.fitting * min(share, 2)),
        pilots=min(max(round(usual.pilots * share), 1), 8),
        validation=min(max(round(usual.validation * share**0.8), 2), 256),
        few=1 if share < 0.5 else 2,
    )
    effort = replace(effort, **fixed)
    if "trajectories" not in fixed:
        spare = budget - effort.calls(steps, entrants)
        effort = replace(effort, trajectories=max(spare // effort.per_trajectory(steps), 2))
    if (needed := effort.calls(steps, entrants)) > budget:
        raise BossflowError(f"A budget of {budget} calls is too small: this search needs {needed} or more. Raise it.")
    return effort
