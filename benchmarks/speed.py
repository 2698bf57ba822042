"""Times, each beside its peer in the same run. Name some of them, or none for all."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import diffusers
import torch
from torch import nn

import bossflow
from benchmarks import fixtures
from benchmarks.common import CIFAR, bench, report, run, seconds
from bossflow import solvers
from bossflow.bands import Bands, rings_for
from bossflow.integrations.diffusers.scheduler import scheduler_for
from bossflow.plan import Plan
from bossflow.searching.times import bellman_times, schedules_to_try
from bossflow.stock import trace

LATENTS = {"flux": (16, 128, 128), "wan": (16, 21, 60, 104)}


def _stepped(scheduler: diffusers.SchedulerMixin, steps: int, x: torch.Tensor, velocity: torch.Tensor) -> None:
    scheduler.set_timesteps(steps)
    for t in scheduler.timesteps:
        x = scheduler.step(velocity, t, x, return_dict=False)[0]


def stepper() -> None:
    """A plan with all the bands that a search gives these latents, through the diffusers scheduler."""
    unipc = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    for name, shape in LATENTS.items():
        bands = Bands(edges=rings_for(shape, fine=True).edges, axes=torch.linalg.qr(torch.randn(16, 16)).Q.tolist())
        x, velocity = torch.randn(2, 1, *shape)
        for steps in (4, 10):
            plan = Plan.of_table("", torch.linspace(1, 0, steps + 1), torch.rand(steps, bands.count, steps + 1), bands)
            schedulers = {
                "ours": scheduler_for(plan, unipc, True),
                "one_band": scheduler_for(solvers.adams(plan.sigmas, corrector=True), unipc, True),
                "unipc": unipc,
            }
            times = {key: seconds(partial(_stepped, s, steps, x, velocity), 7) for key, s in schedulers.items()}
            report(f"stepper-{name}-{steps}", ms_a_step={key: 1000 * value / steps for key, value in times.items()})


def _share_in(network: nn.Module, job: Callable[[], object]) -> tuple[float, float]:
    """The seconds of `job`, and the share of them inside `network`."""
    marks: list[float] = []
    network.register_forward_pre_hook(lambda *_: marks.append(-time.perf_counter()))
    network.register_forward_hook(lambda *_: marks.append(time.perf_counter()))
    total = seconds(job)
    return total, sum(marks) / total


def outside() -> None:
    flow = bossflow.load(CIFAR)
    total, inside = _share_in(flow.network, lambda: bossflow.search(flow, 6))
    with bench("cifar") as b:
        recording = b.rivals.recording
        assert recording.gram.any()
        times = seconds(lambda: (schedules_to_try(recording, [*range(1, 21)]), bellman_times(recording, 20)), 3)
    report("outside-cifar", search_seconds=total, share_outside=1 - inside, schedules_seconds=times)


def pipeline() -> None:
    pipe, arguments = fixtures.tiny_flux()
    total, inside = _share_in(
        pipe.transformer, lambda: bossflow.search(bossflow.from_pipeline(pipe, fixtures.PROMPTS, **arguments), 6)
    )
    report("outside-pipeline", search_seconds=total, over_bare_calls=1 / inside)


def images(steps: int = 4, count: int = 32) -> None:
    """UniPC gets the most steps at which it is still no better than the plan."""
    pipe = diffusers.DDPMPipeline.from_pretrained(CIFAR)
    unipc = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config)
    step = unipc.step
    unipc.step = lambda *a, generator=None, **k: step(*a, **k)  # the pipeline passes one; UniPC takes none
    pipe.scheduler = unipc
    pipe.set_progress_bar_config(disable=True)
    with bench("cifar") as b:
        flow, arena = b.draws.flow, b.arena(64)

        def error(steps: int) -> float:
            unipc.set_timesteps(steps)
            return arena.trial(trace("UniPC", unipc, flow.convention)).error

        plan = b.search(steps)
        wanted = arena.trial(plan).error
        calls = next(n for n in range(steps + 2, 40) if error(n + 1) < wanted)
        ours = seconds(partial(bossflow.sample, flow, plan, seeds=range(count)), 2)
        stock = min(
            seconds(partial(pipe, size, num_inference_steps=calls, output_type="np")) * count / size
            for size in (8, count)
        )
        report(
            f"images-{steps}",
            a_second={"ours": count / ours, "stock": count / stock},
            errors={"ours": wanted, "stock": error(calls)},
            stock_calls=calls,
            gain=stock / ours,
            from_faster_calls=stock / ours * steps / calls,
        )


def command_line() -> None:
    def command(*arguments: str) -> None:
        subprocess.run([sys.executable, "-m", "bossflow", *arguments], check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as out:
        demo = seconds(lambda: command("search", "demo", "--steps", "4,6,10", "--out", out))
    report("command-line", help_seconds=seconds(lambda: command("--help"), 5), demo_seconds=demo)


if __name__ == "__main__":
    run(stepper, outside, pipeline, images, command_line)
