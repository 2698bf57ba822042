"""How well a plan carries over to another resolution or guidance, on the tiny Flux."""

import bossflow
from benchmarks import fixtures
from benchmarks.common import bench, report


def main() -> None:
    with bench("flux") as b:
        carried = b.search(6)
    pipe, arguments = fixtures.tiny_flux()
    changes = {"12x12": {"height": 12, "width": 12}, "16x24": {"width": 24}, "guidance-8": {"true_cfg_scale": 8.0}}
    for name, change in changes.items():
        with bench(bossflow.from_pipeline(pipe, fixtures.PROMPTS, **arguments | change)) as b:
            plans = {"carried": carried, "searched": b.search(6), "stock": b.rivals.best_stock(6)}
            report(f"transfer-{name}", **{key: b.arena(64).trial(plan).error for key, plan in plans.items()})


if __name__ == "__main__":
    main()
