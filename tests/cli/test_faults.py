import random
import shutil
import time

import filelock
import pytest
from commands import refusal, results, run, start
from problems import save_unet


@pytest.fixture(params=["search", "sample", "straighten"])
def command(request, unet_folder, searched):
    plan = "--plan", searched / "plan-2.json"
    options = {
        "search": ("--steps", 2, "--budget", 400),
        "sample": (*plan, "--count", 200),
        "straighten": (*plan, "--updates", 24, "--samples", 32),
    }
    return request.param, unet_folder, *options[request.param], "--batch-size", 8


def test_a_run_killed_at_any_moment_resumes_to_the_same_result(command, tmp_path):
    """The kills fall at random shares of an undisturbed run's time, so a slow machine changes nothing."""
    began = time.monotonic()
    run(*command, "--out", tmp_path / "undisturbed")
    seconds, wanted, chance = time.monotonic() - began, results(tmp_path / "undisturbed"), random.Random(0)
    kills = 0
    while kills < 20:
        process, _pipe = start(*command, "--out", tmp_path / "out")
        process.join(seconds * chance.random())
        process.kill()
        process.join()
        if process.exitcode:
            assert process.exitcode == -9
            kills += 1
            run(*command, "--out", tmp_path / "out")
            assert results(tmp_path / "out") == wanted
        shutil.rmtree(tmp_path / "out")


def test_a_write_that_fails_is_named_and_loses_nothing(command, tmp_path):
    """A limit on the size of files fails a write part-way, as a full disk does."""
    limit = 100 if command[0] == "sample" else 3000
    assert "Cannot write" in refusal(*command, "--out", tmp_path / "out", RLIMIT_FSIZE=limit)
    for folder in ("out", "undisturbed"):
        run(*command, "--out", tmp_path / folder)
    assert results(tmp_path / "out") == results(tmp_path / "undisturbed")


def test_an_unwritable_folder_is_found_before_the_work(command, tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write to" in refusal(*command, "--out", tmp_path / "file" / "out")


def test_a_second_run_in_one_folder_is_turned_away(command, tmp_path):
    with filelock.FileLock(tmp_path / ".bossflow" / "lock"):
        assert "Another bossflow run" in refusal(*command, "--out", tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_another_model_neither_reuses_nor_overwrites(command, tmp_path):
    save_unet(tmp_path / "other", seed=1)
    other, out = (command[0], tmp_path / "other", *command[2:]), tmp_path / "out"
    run(*command, "--out", out)
    first = results(out)
    assert "--overwrite" in refusal(*other, "--out", out)
    assert results(out) == first
    run(*other, "--out", out, "--overwrite")
    run(*other, "--out", tmp_path / "fresh")
    assert results(out) == results(tmp_path / "fresh") != first


def test_a_mistake_with_overwrite_loses_nothing(unet_folder, searched, tmp_path):
    shutil.copytree(searched, tmp_path, dirs_exist_ok=True)
    assert "do not fit" in refusal("search", unet_folder, "--steps", 4, "--grid", 3, "--out", tmp_path, "--overwrite")
    assert results(tmp_path) == results(searched)


def test_running_out_of_memory_is_named(tmp_path):
    save_unet(tmp_path / "huge", sample_size=10**7)
    assert "Out of memory" in refusal("search", tmp_path / "huge", "--steps", 2, "--out", tmp_path)
