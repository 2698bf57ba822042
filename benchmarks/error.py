"""Endpoint error against diffusers' schedulers at equal calls and at twice the calls, and of a 500-call search."""

import typer

from benchmarks.common import bench, report
from bossflow.evaluation.statistics import ratio


def main(model: str, noises: int = 64) -> None:
    with bench(model) as b:
        arena = b.arena(noises)
        for steps in (4, 6, 10):
            plan = b.search(steps)
            ours, peers = arena.trial(plan), [arena.trial(peer) for peer in b.rivals.stock(steps)]
            best = min(peers, key=lambda trial: trial.error)
            report(
                f"error-{model}-{steps}",
                ours=ours.error,
                gain=ratio(best.errors, ours.errors).model_dump(),
                peers={trial.name: trial.error for trial in peers},
                search_calls=plan.provenance["search_calls"],
                calls=plan.provenance["calls"],
                cheap_over_default=arena.trial(b.search(steps, budget=500)).error / ours.error,
            )
        for steps in (4, 5, 6, 8):
            ours, peer = arena.trial(b.search(steps)), arena.trial(b.rivals.best_stock(2 * steps))
            report(
                f"half-{model}-{steps}", ours=ours.error, peer=peer.error, name=peer.name, over=ours.error / peer.error
            )
        report(f"floor-{model}", floor=arena.floor(8))


if __name__ == "__main__":
    typer.run(main)
