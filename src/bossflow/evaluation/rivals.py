"""The solvers that a plan is compared with, each at its best settings."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torchdiffeq
from torch import Tensor

from bossflow import schedules, solvers
from bossflow.errors import NotFiniteError
from bossflow.flow import HALF, Conditions, Flow
from bossflow.plan import Plan
from bossflow.reference import Recording
from bossflow.sampling import first_state
from bossflow.searching import shortlists
from bossflow.searching.times import bellman_times
from bossflow.trials import Arena

SHORTLIST = 3
HEAT = 3
RK45_END = 1e-3  # as in the paper; a last Euler step covers the rest, so the model is never called at σ = 0


@dataclass(frozen=True, eq=False)
class Rivals:
    """Tuned on the search's recording and on validation noises, never on the noises of the comparison."""

    recording: Recording
    tuning_noises: int

    @cached_property
    def _arena(self) -> Arena:
        return Arena(self.recording.draws.of("validation", self.tuning_noises), self.recording.solver)

    def _best(self, plans: list[Plan]) -> Plan:
        return min(plans, key=lambda plan: self._arena.trial(plan).error)

    def stock(self, steps: int) -> list[Plan]:
        """Each of diffusers' families at its best setting, and the model's own solver."""
        own = self.recording.draws.flow.own_solver
        best = [self._best(plans) for plans in shortlists(self.recording, steps, SHORTLIST)]
        return best + list(filter(None, [own and own(steps)]))

    def best_stock(self, steps: int) -> Plan:
        """The best of all families, after a heat on a few noises."""
        entrants = [plan for plans in shortlists(self.recording, steps, SHORTLIST) for plan in plans]
        entrants.sort(key=lambda plan: self._arena.gap(plan, min(HEAT, self.tuning_noises)))
        return self._best(entrants[:SHORTLIST])

    def paper(self, steps: int) -> list[Plan]:
        """Uniform and Bellman steps, under Euler and under Heun."""
        bellman, start, stages = bellman_times(self.recording, steps), self.recording.grid[0], (steps + 1) // 2
        plans = []
        for name, times in (("Uniform", lambda k: schedules.uniform(k, start)), ("Bellman", bellman.__getitem__)):
            plans.append(solvers.euler(times(steps)).but(name=f"{name} Euler"))
            plans.append(solvers.heun(times(stages), euler_last=steps % 2 == 1).but(name=f"{name} Heun"))
        return plans


@torch.no_grad()
def rk45(flow: Flow, noise: Tensor, conditions: Conditions) -> tuple[Tensor, int]:
    """Samples by torchdiffeq's Dormand–Prince solver, and its calls for each. The samples share their steps."""
    calls, start = 0, flow.convention.start

    def field(sigma: Tensor | float, x: Tensor) -> Tensor:
        nonlocal calls
        calls += 1
        parts = [slice(first, first + flow.batch_size) for first in range(0, len(x), flow.batch_size)]
        time = min(max(float(sigma), RK45_END), start)
        return torch.cat(
            [flow.velocity(x[part], time, None if conditions is None else conditions[part]) for part in parts]
        )

    tolerance = 1e-3 if flow.dtype in HALF else 1e-5  # any tighter, and the solver chases rounding noise
    x = first_state(flow, start, noise)
    times = torch.tensor([start, RK45_END]).to(x)
    options = {"step_t": times[1:], "max_num_steps": 500, "dtype": x.dtype}
    try:
        x = torchdiffeq.odeint(field, x, times, rtol=tolerance, atol=tolerance, method="dopri5", options=options)[-1]
    except AssertionError as error:  # how torchdiffeq gives up
        raise NotFiniteError(f"RK45 did not converge: {error}") from error
    return x - RK45_END * field(RK45_END, x), calls
