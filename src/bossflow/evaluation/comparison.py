"""Turning trials into a report."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image
from torch import Tensor

from bossflow.draws import holds_out
from bossflow.evaluation import statistics
from bossflow.evaluation.perception import Distances
from bossflow.evaluation.report import Figures, Gallery, Kind, Report, Row, Straightness
from bossflow.pictures import strip
from bossflow.reference import Recording
from bossflow.searching import Outcome
from bossflow.searching.times import candidate_times
from bossflow.stock import family
from bossflow.trials import Arena, Trial

SHOWN = 8


def straightness(recording: Recording) -> Straightness:
    sigmas = candidate_times(recording)
    states, velocities = recording.rows(sigmas)
    deviations = recording.energy(velocities - (states[0] - states[-1]) / sigmas[0]).sum(0)
    return Straightness(sigmas=sigmas.tolist(), deviations=deviations.tolist(), total=-np.trapezoid(deviations, sigmas))


def verdict(plan: Trial, stock: list[Trial]) -> str:
    """One sentence on a plan, against the stock solvers at its own count of calls and above."""
    calls = f"{plan.calls} calls" if plan.calls > 1 else "1 call"
    if not np.isfinite(plan.error):
        return f"The plan of {calls} blows up on this model."
    counts = sorted({trial.calls for trial in stock if trial.calls >= plan.calls})
    best = [min((trial for trial in stock if trial.calls == count), key=lambda trial: trial.error) for count in counts]
    name, gain = family(best[0].name), statistics.ratio(best[0].errors, plan.errors)
    if gain.high < 1:
        return f"At {calls} the plan loses to {name}, with {1 / gain.value:.2g}× its error."
    if gain.low <= 1:
        return f"At {calls} the plan is level with {name}: no difference shows on {len(plan.errors)} samples."
    matched = best[next((i for i, trial in enumerate(best) if trial.error < plan.error), len(best)) - 1]
    lead = f"{gain.value:.2g}× lower error than {name}"
    if matched is best[0]:
        return f"At {calls} the plan has {lead}."
    verb = "match" if plan.calls > 1 else "matches"
    return f"{calls} {verb} {family(matched.name)} at {matched.calls}, with {lead} at {plan.calls}."


@dataclass
class Comparison:
    """Trials on one arena, gathered for a report."""

    arena: Arena
    floor: float
    trials: dict[Trial, Kind] = field(default_factory=dict)
    straightness: dict[str, Straightness] = field(default_factory=dict)
    distances: dict[Trial, dict[str, Distances]] = field(default_factory=dict)
    compared_with: str | None = None

    def __post_init__(self) -> None:
        self.shown = range(min(SHOWN, self.arena.draws.count))
        self.truth = self.arena.picked(self.arena.truth, self.shown)

    def of_kind(self, kind: Kind) -> list[Trial]:
        return [trial for trial, its in self.trials.items() if its == kind]

    def _row(self, trial: Trial) -> Row:
        row = Row(name=trial.name, kind=self.trials[trial], calls=trial.calls, samples=len(trial.errors))
        if not np.isfinite(trial.error):
            return row
        plans = [p for p in self.of_kind("plan") if p.calls == trial.calls and np.isfinite(p.error)]
        comparable = plans and plans[0] is not trial and len(trial.errors) == len(plans[0].errors)
        peak = (self.truth.max() - self.truth.min()).item()
        found = {
            "error": statistics.mean(trial.errors),
            "worst": float(trial.errors.max()),
            "psnr": float(10 * np.log10((peak**2 + 1e-30) / (trial.error + 1e-30))),
            "over_plan": statistics.ratio(trial.errors, plans[0].errors) if comparable else None,
            "distances": self.distances.get(trial, {}),
        }
        return row.model_copy(update=found)

    def _strip(self, samples: Tensor) -> Image.Image:
        return strip(self.arena.draws.flow, samples, self.truth.abs().max().item() or 1.0)

    def _labelled(self, trial: Trial, indices: range | list[int]) -> tuple[str, Image.Image]:
        adaptive = self.trials[trial] == "adaptive"
        samples = trial.source(self.shown) if adaptive else self.arena.picked(trial.source, indices)
        return f"{family(trial.name)}, {trial.calls} calls\nerror {trial.error:.2g}", self._strip(samples)

    def _galleries(self) -> list[Gallery]:
        sound = [trial for trial in self.trials if np.isfinite(trial.error)]
        label = f"Reference, {self.arena.reference.steps} calls"
        exact = [self._labelled(trial, self.shown) for trial in sound if self.trials[trial] == "adaptive"]
        exact.append((label, self._strip(self.truth)))
        galleries, worst = [], []
        for calls in dict.fromkeys(plan.calls for plan in self.of_kind("plan")):
            equal = sorted((trial for trial in sound if trial.calls == calls), key=lambda trial: -trial.error)
            also_ran = [trial for trial in equal if self.trials[trial] == "stock"][:-1]
            strips = [self._labelled(trial, self.shown) for trial in equal if trial not in also_ran]
            galleries.append(Gallery(f"Samples in {calls} calls", strips + exact))
            for plan in (trial for trial in equal if self.trials[trial] == "plan"):
                indices = np.argsort(-plan.errors)[:4].tolist()
                worst += [
                    self._labelled(plan, indices),
                    (label, self._strip(self.arena.picked(self.arena.truth, indices))),
                ]
        return [*galleries, Gallery("Each plan's worst samples, above the reference's", worst)]

    def report(self, summary: list[str] | None = None) -> Report:
        draws, plans = self.arena.draws, self.of_kind("plan")
        conditions = draws.inputs(self.shown)[1]
        schedules = {"Plans": plans, "Bellman Euler": [t for t in self.trials if t.name == "Bellman Euler"]}
        rivals = [trial for trial in self.of_kind("stock") if np.isfinite(trial.error)]
        figures = Figures(
            summary=summary or [verdict(plan, rivals) for plan in plans],
            model=draws.flow.describe(),
            split=draws.split,
            samples=draws.count,
            conditions=[]
            if conditions is None
            else [str(c.tolist() if isinstance(c, Tensor) else c)[:300] for c in conditions],
            conditions_held_out=holds_out(draws.flow.conditions),
            reference_calls=self.arena.reference.steps,
            reference_error=self.floor,
            compared_with=self.compared_with,
            rows=[self._row(trial) for trial in sorted(self.trials, key=lambda trial: (trial.calls, trial.error))],
            schedules={name: [t.plan.sigmas for t in trials if t.plan] for name, trials in schedules.items() if trials},
            straightness=self.straightness,
        )
        return Report(figures, self._galleries())


def of_search(outcomes: Mapping[int, Outcome]) -> Report:
    """The report of a search, from the validation samples that it already has."""
    finest = outcomes[max(outcomes)]
    comparison = Comparison(finest.arena, finest.floor, straightness={"Model": straightness(finest.recording)})
    for outcome in outcomes.values():
        for trial in outcome.trials:
            assert trial.plan is not None
            paper = family(trial.name) in ("Bellman Euler", "Uniform Euler", "Fitted")
            again = trial if outcome.arena is finest.arena else finest.arena.trial(trial.plan)
            if trial.name == outcome.plan.name:
                comparison.trials[again] = "plan"
            if trial.name != outcome.plan.name or not paper:
                comparison.trials[replace(again)] = "paper" if paper else "stock"
    return comparison.report()
