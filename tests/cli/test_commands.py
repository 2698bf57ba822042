import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from commands import refusal, results, run
from PIL import Image

import bossflow
from benchmarks.tiny_pipelines import CLASSES, build


def test_search_tells_its_cost_first_and_a_second_k_keeps_the_first(unet_folder, tmp_path):
    output = run("search", unet_folder, "--steps", "2, 3", "--out", tmp_path)
    assert output.index("model calls") < output.index("Bellman Euler")
    assert set(results(tmp_path)) == {"plan-2.json", "plan-3.json", "report.html", "report.json", "samples.png"}
    assert bossflow.load_plan(tmp_path / "plan-3.json") == bossflow.search(bossflow.load(unet_folder), 3)
    run("search", unet_folder, "--steps", 4, "--out", tmp_path)
    assert len(json.loads((tmp_path / "report.json").read_text())["summary"]) == 3


def test_the_papers_search_ends_with_a_report_too(unet_folder, tmp_path):
    output = run("search", unet_folder, "--steps", 3, "--method", "bellman", "--grid", 10, "--out", tmp_path)
    assert bossflow.load_plan(tmp_path / "plan-3.json").name == "Bellman Euler"
    assert "Uniform Euler" in output
    assert "give up nothing" in run("export", tmp_path / "plan-3.json")


def test_sample_writes_each_seed_as_the_library_makes_it(unet_folder, searched, tmp_path):
    command = "sample", unet_folder, "--plan", searched / "plan-2.json", "--seed", 5, "--count", 3, "--out", tmp_path
    run(*command)
    run(*command, "--raw")
    wanted = bossflow.sample(bossflow.load(unet_folder), bossflow.load_plan(searched / "plan-2.json"), seeds=[7])[0]
    assert len(results(tmp_path)) == 6
    assert np.allclose(np.load(tmp_path / "000007.npy"), wanted, atol=1e-4)
    pixels = (127.5 * wanted + 127.5).clamp(0, 255).permute(1, 2, 0)
    assert np.allclose(Image.open(tmp_path / "000007.png"), pixels, atol=0.51)


def test_every_command_takes_a_straightened_folder(unet_folder, searched, tmp_path):
    before = results(unet_folder)
    run("straighten", unet_folder, "--plan", searched / "plan-2.json", "--updates", 8, "--out", tmp_path / "fast")
    run("sample", tmp_path / "fast", "--count", 1, "--out", tmp_path / "samples")
    assert "Straightened" in run("evaluate", tmp_path / "fast", "--samples", 8, "--out", tmp_path)
    assert set(results(tmp_path / "samples")) == {"000000.png"}
    assert "holds a model" in refusal("straighten", unet_folder, "--plan", searched, "--out", unet_folder)
    assert results(unet_folder) == before


def test_a_pipeline_goes_from_its_folder_to_a_comfyui_lora(tmp_path):
    pipe, arguments = build("flux")
    pipe.save_pretrained(model := tmp_path / "flux")
    (tmp_path / "prompts.txt").write_text("\r\n\r\n".join(CLASSES), encoding="utf-8-sig")
    prompts, settings = ["--prompts", tmp_path / "prompts.txt"], [f"--set={k}={v}" for k, v in arguments.items()]
    run("search", model, *prompts, *settings, "--steps", 2, "--budget", 200, "--out", tmp_path)
    assert set(json.loads((tmp_path / "report.json").read_text())["conditions"]) < set(CLASSES)
    plan, fast = tmp_path / "plan-2.json", tmp_path / "fast"
    run("straighten", model, *prompts, "--plan", plan, "--loss", "paper", "--updates", 4, "--out", fast)
    run("sample", fast, "--count", 1, "--out", tmp_path / "samples")
    assert Image.open(tmp_path / "samples" / "000000.png").size == (12, 8)
    run("export", fast)
    assert set(results(fast / "export")) == {"comfyui_lora.safetensors", "comfyui_sigmas.txt", "diffusers_snippet.py"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["search", "./no/such/model", "--steps", 4], "There is no model"),
        (["search", "demo", "--steps", 0], "steps must be"),
        (["search", "demo", "--steps", "four"], "steps must be"),
        (["search", "demo", "--steps", 4, "--set", "height"], "NAME=VALUE"),
        (["sample", "demo"], "Name a plan"),
        (["sample", "demo", "--plan", __file__], "damaged"),
        (["evaluate", "demo", "--plan", "missing.json"], "Cannot read the plan"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, tmp_path):
    assert cause in refusal(*arguments, "--out", tmp_path)
    assert not results(tmp_path)


def test_two_processes_give_the_results_of_one(unet_folder, searched, tmp_path):
    plan, script = searched / "plan-2.json", tmp_path / "three_commands.py"
    jobs = {
        "search": ["--steps", 2],
        "sample": ["--plan", plan, "--count", 5, "--raw"],
        "straighten": ["--plan", plan, "--updates", 8, "--train", "full", "--loss", "auto"],
        "evaluate": ["--plan", plan, "--samples", 5],
    }
    lines = [[name, unet_folder, *more, "--device", "cpu", "--out", tmp_path / name] for name, more in jobs.items()]
    script.write_text(
        f"from bossflow.cli import app\nfor line in {[list(map(str, line)) for line in lines]}:\n"
        "    app(line, standalone_mode=False)"
    )
    # Without a GPU, --multi_gpu still starts the processes, and they talk over gloo.
    launch = ["accelerate.commands.launch", "--multi_gpu", "--num_processes=2", "--main_process_port=0"]
    subprocess.run([sys.executable, "-m", *launch, script], check=True, timeout=300)
    flow, alone, shared = bossflow.load(unet_folder), *map(bossflow.load_plan, (plan, tmp_path / "search" / plan.name))
    assert shared.sigmas == pytest.approx(alone.sigmas, abs=1e-5)
    assert torch.allclose(shared.table, alone.table, atol=1e-3)
    wanted = bossflow.sample(flow, alone, seeds=range(5))
    assert np.allclose([np.load(path) for path in sorted((tmp_path / "sample").glob("*.npy"))], wanted, atol=1e-4)
    result, folder = bossflow.straighten(flow, alone, train="full", updates=8), tmp_path / "straighten"
    trained = bossflow.sample(result.flow, result.plan, seeds=range(5))
    found = bossflow.sample(bossflow.load(folder), bossflow.load_plan(folder / "plan.json"), seeds=range(5))
    assert (found - trained).norm() < 0.05 * (trained - wanted).norm()
    rows = json.loads((tmp_path / "evaluate" / "evaluation.json").read_text())["rows"]
    errors = [row.error.value for row in bossflow.evaluate(flow, alone, samples=5).figures.rows if row.calls == 2]
    assert [row["error"]["value"] for row in rows if row["calls"] == 2] == pytest.approx(errors, rel=1e-2)
