"""Files that version 1 of each format wrote. Never write them again: every later release has to open them."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from problems import uniform

import bossflow
from bossflow import BossflowError
from bossflow.integrations.diffusers.scheduler import PlanScheduler

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def flow():
    return bossflow.load(STORED / "model", device="cpu")


def test_a_plan_and_a_straightened_folder_give_their_samples(flow):
    noise, planned, straightened = torch.from_numpy(np.load(STORED / "samples.npy"))
    plan = bossflow.load_plan(STORED / "plan.json")
    assert torch.allclose(bossflow.sample(flow, plan, noise=noise), planned, atol=1e-4)
    student, plan = (
        bossflow.load(STORED / "straightened", base=flow),
        bossflow.load_plan(STORED / "straightened/plan.json"),
    )
    assert torch.allclose(bossflow.sample(student, plan, noise=noise), straightened, atol=1e-4)


def test_a_saved_scheduler_keeps_its_plan():
    assert PlanScheduler.from_pretrained(STORED / "scheduler").loaded_plan == bossflow.load_plan(STORED / "plan.json")


def test_a_recording_is_reused(flow, tmp_path):
    shutil.copytree(STORED / "recording", tmp_path, dirs_exist_ok=True)
    calls = []
    flow.network.register_forward_hook(lambda *_: calls.append(1))
    plan = bossflow.search(flow, 2, method="bellman", grid=4, samples=2, cache=tmp_path)
    assert len(calls) == 2  # the check that the model is deterministic
    assert plan == bossflow.search(flow, 2, method="bellman", grid=4, samples=2)


def test_a_checkpoint_resumes(flow, tmp_path, caplog):
    shutil.copytree(STORED / "recording", tmp_path, dirs_exist_ok=True)
    caplog.set_level(logging.INFO, "bossflow")
    bossflow.straighten(flow, uniform(2), train="plan", updates=8, samples=8, cache=tmp_path)
    assert "Resuming after update 4" in caplog.text


@pytest.mark.parametrize("name", ["straightened/straightened.json", "recording/recording.json"])
def test_a_newer_version_is_refused_by_name(flow, tmp_path, name):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text((STORED / name).read_text().replace(": ", ":").replace('"version":1', '"version":2'))
    with pytest.raises(BossflowError, match="format version 2"):
        bossflow.search(bossflow.load(tmp_path / "straightened", base=flow), 2, cache=tmp_path / "recording")
