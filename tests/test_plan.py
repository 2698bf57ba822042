import json
import random
import tracemalloc

import pytest
import torch
from problems import flow_of

import bossflow
from bossflow import BossflowError
from bossflow.plan import MAX_BYTES


@pytest.fixture(scope="module")
def plan():
    return bossflow.search(flow_of(shape=(2, 4), name="modèle"), 2, budget=200)


def test_a_saved_plan_reads_back_equal(plan, tmp_path):
    plan.save(tmp_path / "new" / "plan.json")
    assert bossflow.load_plan(tmp_path / "new" / "plan.json") == plan
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["plan.json"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_plan_reads_the_same_however_an_editor_saved_it(plan, tmp_path, encoding):
    text = "\r\n" + plan.model_dump_json(indent=2).replace("\n", "\r\n") + "\r\n\r\n"
    (tmp_path / "plan.json").write_bytes(text.encode(encoding))
    assert bossflow.load_plan(tmp_path / "plan.json") == plan


def mutated(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.85:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutated(value[key], chance)
        if chance.random() < 0.1:
            del value[key]
        return value
    return chance.choice([None, True, -1, 0, 1e308, float("nan"), 10**400, "x", [], {}, [[1], [1, 2]], [[]], [0.5]])


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_plan_gives_our_error_or_a_finite_sample(plan, tmp_path):
    chance, path, refused = random.Random(0), tmp_path / "plan.json", 0
    for trial in range(1500):
        data = bytearray(plan.model_dump_json().encode())
        if trial % 3:
            data = json.dumps(mutated(json.loads(data), chance)).encode()
        else:
            first = chance.randrange(len(data))
            data[first : first + chance.choice([0, 1, 5, 10**6])] = chance.randbytes(chance.randrange(3))
        path.write_bytes(data)
        try:
            assert bossflow.sample(flow_of(shape=(2, 4)), bossflow.load_plan(path), seeds=[0]).isfinite().all()
        except BossflowError:
            refused += 1
    assert refused > 700


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace('"version":1', '"version":7'), "format version 7"),
        (lambda text: text[:-20], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text.replace('"method"', '"deep":' + "[" * 300 + "]" * 300 + ',"method"'), "recursion limit"),
        (lambda text: text.replace('"sigmas":[', '"sigmas":[' + "1," * 2000, 1), "at most 1001"),
        (lambda text: text + " " * MAX_BYTES, "limit of 32 MB"),
    ],
)
def test_a_bad_plan_is_refused_with_the_cause_in_little_memory(plan, tmp_path, change, cause):
    (tmp_path / "plan.json").write_text(change(plan.model_dump_json()))
    tracemalloc.start()
    with pytest.raises(BossflowError, match=cause):
        bossflow.load_plan(tmp_path / "plan.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * MAX_BYTES


def test_a_plan_for_another_shape_is_refused(plan):
    with pytest.raises(BossflowError, match=r"shape \(2, 4\)"):
        bossflow.sample(flow_of(shape=(3,)), plan, noise=torch.zeros(1, 3))


def test_a_missing_plan_is_named(tmp_path):
    with pytest.raises(BossflowError, match=r"nothing\.json"):
        bossflow.load_plan(tmp_path / "nothing.json")
