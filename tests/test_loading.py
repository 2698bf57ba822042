import json
from pathlib import Path

import diffusers
import pytest
import torch
from problems import error, save_unet, uniform

import bossflow
from bossflow import BossflowError, solvers
from bossflow.loading import DEMO

DEVICES = ["cpu", *filter(None, [torch.accelerator.current_accelerator(True)])]


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_euler_on_a_diffusion_model_is_ddim(tmp_path, prediction):
    scheduler = diffusers.DDIMScheduler(prediction_type=prediction, clip_sample=False, timestep_spacing="trailing")
    unet, z = save_unet(tmp_path, scheduler), torch.randn(2, 3, 4, 4)
    flow, x = bossflow.load(tmp_path, device="cpu"), z
    scheduler.set_timesteps(5)
    for t in scheduler.timesteps:
        x = scheduler.step(unet(x, t).sample.detach(), t, x).prev_sample
    plan = solvers.euler([*(flow.convention.sigma(t) for t in scheduler.timesteps.tolist()), 0])
    assert flow.convention.start == pytest.approx(0.9937, abs=1e-4)
    assert (bossflow.sample(flow, plan, noise=z) - x).norm() < 1e-3 * x.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "bf16", "FP16"])
def test_every_precision_searches_and_samples_alike(unet_folder, device, dtype):
    flow = bossflow.load(unet_folder, device=device, dtype=dtype)
    plan = bossflow.search(flow, 3, budget=250)
    x, exact = (bossflow.sample(f, plan, seeds=[1]).cpu() for f in (flow, bossflow.load(unet_folder, device="cpu")))
    assert x.dtype == torch.float32
    assert (x - exact).norm() < 0.05 * exact.norm()


def test_the_demo_is_small_and_its_plan_beats_euler():
    assert sum(path.stat().st_size for path in DEMO.iterdir()) < 4e6
    flow = bossflow.load("demo")
    plan = bossflow.search(flow, 4, budget=500)
    assert error(flow, plan, seeds=range(4)) < error(flow, uniform(4), seeds=range(4)) / 2


def test_a_plan_for_other_weights_is_not_used_silently(unet_folder, tmp_path):
    save_unet(tmp_path, seed=1)
    plan = bossflow.search(bossflow.load(unet_folder), 2, budget=200)
    with pytest.warns(UserWarning, match="another model"):
        bossflow.sample(bossflow.load(tmp_path), plan, seeds=[0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"dtype": "int8"}, "dtype"), ({"device": "abacus"}, "device"), ({"height": 8}, "no text pipeline")],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(BossflowError, match=cause):
        bossflow.load("demo", **options)


def test_a_missing_or_damaged_model_is_named(tmp_path):
    with pytest.raises(BossflowError, match="There is no model"):
        bossflow.load(tmp_path / "nothing")
    with pytest.raises(BossflowError, match="holds no diffusers"):
        bossflow.load(tmp_path)
    save_unet(tmp_path)
    (tmp_path / "diffusion_pytorch_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(BossflowError, match="Cannot open"):
        bossflow.load(tmp_path)


class Marker:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_checkpoint_runs_code(tmp_path):
    from bossflow.evaluation.inception import load_inception
    from bossflow.straightening.trainer import read_checkpoint

    save_unet(tmp_path)
    (tmp_path / "diffusion_pytorch_model.safetensors").unlink()
    path = tmp_path / "diffusion_pytorch_model.bin"
    torch.save({"model": Marker(tmp_path / "ran")}, path)
    for read in (
        lambda: bossflow.load(tmp_path),
        lambda: bossflow.load(path, preset="cifar10"),
        lambda: load_inception(path, torch.device("cpu")),
        lambda: read_checkpoint(path),
    ):
        with pytest.raises(BossflowError):
            read()
    assert not (tmp_path / "ran").exists()


def test_no_pipeline_folder_runs_its_own_code(tmp_path):
    (tmp_path / "transformer").mkdir()
    (tmp_path / "transformer" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    index = {"_class_name": "FluxPipeline", "transformer": ["own", "Network"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    with pytest.raises(BossflowError):
        bossflow.load(tmp_path)
    assert not (tmp_path / "ran").exists()
