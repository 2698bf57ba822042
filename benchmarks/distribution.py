"""KID and DINOv2 distances on CIFAR-10, against as many real images.

`real` is an .npz with uint8 `images` (n, 32, 32, 3), and `inception` is pytorch-fid's file of weights.
"""

from pathlib import Path

import numpy as np
import torch
import typer

from benchmarks.common import bench, report
from bossflow.evaluation.perception import Features, distances, judges_for
from bossflow.flow import pixels
from bossflow.plan import Plan


def main(real: Path, inception: Path, samples: int = 512) -> None:
    with bench("cifar") as b:
        arena, judges = b.arena(samples, steps=24), judges_for(b.draws.flow, samples, True, inception)

        def features(plan: Plan) -> Features:
            def joined(rows: range) -> torch.Tensor:
                images = pixels(arena.draws.ends(plan, rows))
                return arena.draws.store.cached(
                    ("features", images), lambda: torch.cat([*judges.features([images]).values()], 1)
                )

            found = torch.cat([joined(rows) for rows in arena.draws.batches()])
            return dict(zip(judges.networks, found.split(2048, 1), strict=True))

        target = judges.features([torch.from_numpy(np.load(real)["images"][:samples]).permute(0, 3, 1, 2) / 255])
        truth = features(arena.reference)
        plans = {"reference": arena.reference}
        for steps in (4, 6, 10):
            small = b.arena(64)
            stock = min(b.rivals.stock(steps), key=lambda plan: small.trial(plan).error)
            bellman = next(plan for plan in b.rivals.paper(steps) if plan.name == "Bellman Euler")
            plans |= {f"{steps}-fitted": b.search(steps), f"{steps}-stock": stock, f"{steps}-bellman": bellman}
        for name, plan in plans.items():
            found = distances(features(plan), truth, target)
            report(
                f"distribution-{name}",
                plan=plan.name,
                error=arena.trial(plan).error,
                **{key: value.model_dump() for key, value in found.items()},
            )


if __name__ == "__main__":
    typer.run(main)
