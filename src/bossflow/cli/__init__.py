"""The command line: its options only. Each command imports its work when it runs, so that --help is quick."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bossflow.errors import BossflowError

app = typer.Typer(
    help="Sample a flow or diffusion model in a few steps.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, Argument(help="'demo', a hub id, a diffusers or straightened folder, or a checkpoint file.")]
Out = Annotated[Path | None, Option(help="Where results go; by default under out/, by the model's name.")]
PlanFile = Annotated[Path | None, Option(help="A plan file; by default a straightened folder's own.")]
Seed = Annotated[int, Option(help="Chooses the noises.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace results that were made with other settings.")]
Device = Annotated[str | None, Option(help="cpu, cuda or mps; by default the best at hand.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16; by default the fastest that does no harm.")]
BatchSize = Annotated[int | None, Option(help="Samples through the model at once.")]
Preset = Annotated[
    str | None, Option(help="For a checkpoint: cifar10, celeba-hq, afhq-cat, lsun-church, lsun-bedroom.")
]
Prompts = Annotated[Path | None, Option(help="For a pipeline: a file with one prompt on each line.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="For a pipeline: a call argument, such as height=512, or offload=true."),
]


@app.command()
def search(
    model: Model,
    steps: Annotated[str, Option(help="Model calls a sample, such as 6 or 4,6,10.")],
    out: Out = None,
    method: Annotated[str, Option(help="auto fits a solver; bellman is the paper's search.")] = "auto",
    budget: Annotated[int | None, Option(help="The most model calls to spend.")] = None,
    samples: Annotated[int | None, Option(help="Trajectories to record.")] = None,
    grid: Annotated[int | None, Option(help="Intervals in a recorded trajectory.")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    device: Device = None,
    dtype: Dtype = None,
    batch_size: BatchSize = None,
    preset: Preset = None,
    prompts: Prompts = None,
    settings: Settings = None,
) -> None:
    """Find the best plan for each number of steps."""
    from bossflow.cli import commands

    job = commands.Job(model, out, overwrite, device, dtype, batch_size, preset, prompts, settings)
    commands.search(job, steps, method, seed, samples, grid, budget)


@app.command()
def sample(
    model: Model,
    plan: PlanFile = None,
    out: Out = None,
    count: Annotated[int, Option(help="How many samples. Each is a file named by its seed.")] = 16,
    seed: Annotated[int, Option(help="The first seed.")] = 0,
    raw: Annotated[bool, Option("--raw", help="Write .npy tensors in place of pictures.")] = False,
    overwrite: Overwrite = False,
    device: Device = None,
    dtype: Dtype = None,
    batch_size: BatchSize = None,
    preset: Preset = None,
    prompts: Prompts = None,
    settings: Settings = None,
) -> None:
    """Write samples. A rerun carries on where the last one stopped."""
    from bossflow.cli import commands

    job = commands.Job(model, out, overwrite, device, dtype, batch_size, preset, prompts, settings)
    commands.sample(job, plan, seed, count, raw)


@app.command()
def evaluate(
    model: Model,
    plan: Annotated[list[Path] | None, Option(help="A plan file, or a folder of them. May be repeated.")] = None,
    out: Out = None,
    samples: Annotated[int, Option(help="Held-out noises.")] = 64,
    dino: Annotated[bool, Option("--dino", help="Add DINOv2 distances.")] = False,
    inception: Annotated[Path | None, Option(help="Inception weights, for FID and KID.")] = None,
    real: Annotated[Path | None, Option(help="A folder of real images to measure the distances to.")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    device: Device = None,
    dtype: Dtype = None,
    batch_size: BatchSize = None,
    preset: Preset = None,
    prompts: Prompts = None,
    settings: Settings = None,
) -> None:
    """Compare plans with the stock solvers, and write a report."""
    from bossflow.cli import commands

    job = commands.Job(model, out, overwrite, device, dtype, batch_size, preset, prompts, settings)
    commands.evaluate(job, plan or [], samples=samples, seed=seed, dino=dino, inception=inception, real=real)


@app.command()
def straighten(
    model: Model,
    plan: Annotated[Path, Option(help="The plan file to straighten along.")],
    out: Out = None,
    train: Annotated[str, Option(help="plan, lora or full.")] = "lora",
    loss: Annotated[str, Option(help="auto, paper, reflow or distill.")] = "auto",
    updates: Annotated[int | None, Option(help="The budget in updates; 500 if no budget is given.")] = None,
    minutes: Annotated[float | None, Option(help="The budget in minutes, the teacher's time included.")] = None,
    samples: Annotated[int | None, Option(help="Teacher trajectories; by default to suit the budget.")] = None,
    batch: Annotated[int, Option(help="Trajectories an update, accumulated over --batch-size.")] = 8,
    learning_rate: Annotated[float | None, Option(help="By default, to suit the loss and the weights.")] = None,
    rank: Annotated[int, Option(help="The LoRA's rank.")] = 16,
    teacher: Annotated[str, Option(help="auto, or paper for 100 Euler steps.")] = "auto",
    keep_table: Annotated[bool, Option("--keep-table", help="Leave the plan as it is, so Euler stays Euler.")] = False,
    checkpointing: Annotated[bool, Option("--checkpointing", help="Recompute activations, to save memory.")] = False,
    log_with: Annotated[str | None, Option(help="An accelerate tracker, such as tensorboard.")] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
    device: Device = None,
    dtype: Dtype = None,
    batch_size: BatchSize = None,
    preset: Preset = None,
    prompts: Prompts = None,
    settings: Settings = None,
) -> None:
    """Fine-tune the model along a plan's steps. A rerun resumes."""
    from bossflow.cli import commands

    job = commands.Job(model, out, overwrite, device, dtype, batch_size, preset, prompts, settings)
    recipe = {"train": train, "loss": loss, "learning_rate": learning_rate, "rank": rank, "keep_table": keep_table}
    budget = {"updates": updates, "minutes": minutes, "samples": samples, "batch": batch, "teacher": teacher}
    commands.straighten(job, plan, recipe | budget | {"seed": seed}, checkpointing=checkpointing, log_with=log_with)


@app.command()
def export(
    result: Annotated[Path, Argument(help="A plan file, or a straightened folder.")],
    out: Annotated[Path | None, Option(help="By default, a folder beside the result.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write Euler sigmas and LoRAs that stock diffusers and ComfyUI can use."""
    from bossflow.cli import commands

    commands.export(result, out, overwrite)


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # an ASCII terminal has no ×
    log = logging.getLogger("bossflow")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app(prog_name="bossflow")
    except (BossflowError, OSError) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except MemoryError:
        sys.exit("error: Out of memory. Lower --batch-size, and run the same command again to resume.")
