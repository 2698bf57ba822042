"""The docs' Python, `bossflow` commands and plans run as written, but on tiny models. The examples run as they are."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest
from commands import run

import bossflow
from benchmarks.tiny_pipelines import build
from bossflow.solvers import is_euler

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALLER = {
    r'google/ddpm-cifar10-32|(?<=[ "])demo(?=[ "])': "unet",
    r"width=1024(?=,|\))": "width=4, max_sequence_length=6",
    r"1024": "4",
    r'"cuda"': '"cpu"',
    r"(?<=updates[= ])500|(?<=count )50000": "4",
    r"--loss paper": "--loss paper --updates 4",
    r"--set width=4": "--set width=4 --set max_sequence_length=6",
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_and_samples_work(page, unet_folder, tmp_path, monkeypatch):
    text, names = page.read_text(), {}
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or f"# {anchor}\n".replace("-", " ") in target.read_text().lower().replace("-", " ")
    monkeypatch.chdir(tmp_path)
    Path("unet").symlink_to(unet_folder)
    build("flux")[0].save_pretrained("black-forest-labs/FLUX.1-dev")
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        for pattern, replacement in SMALLER.items():
            code = re.sub(pattern, replacement, code)
        if language == "python":
            exec(code, names)
        elif language == "json":
            Path("plan.json").write_text(code)
            assert is_euler(bossflow.load_plan("plan.json"))
        for line in re.findall(r"^bossflow (.*)", code, re.MULTILINE):
            run(*shlex.split(line, comments=True))


def test_the_reference_gives_each_functions_real_arguments():
    listed = dict(re.findall(r"^\| `(\w+)\((.*?)\)`", (ROOT / "docs/reference.md").read_text(), re.MULTILINE))
    assert set(listed) == {name for name in bossflow.__all__ if name.islower()}
    for name, arguments in listed.items():
        assert re.findall(r"\w+", arguments) == list(inspect.signature(getattr(bossflow, name)).parameters)


@pytest.mark.parametrize("name", ["torchcfm_style", "flow_matching_style", "robot_actions"])
def test_an_example_beats_the_stock_solvers(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert "lower error" in runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["report"].summary
