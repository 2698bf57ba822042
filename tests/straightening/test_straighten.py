import copy
import sys

import pytest
import torch
from accelerate.tracking import GeneralTracker
from problems import Trainable, error, flow_of, mixture_velocity, uniform

import bossflow
from bossflow import BossflowError
from bossflow.straightening import losses

QUICK = {"updates": 16, "samples": 32}


@pytest.fixture(scope="module")
def flow():
    return flow_of(Trainable(), (2,))


@pytest.fixture(scope="module")
def plan(flow):
    return bossflow.search(flow, 2)


def outputs(result):
    return bossflow.sample(result.flow, result.plan, seeds=range(8))


def test_each_loss_equals_its_formula():
    """With v(x, σ) = σ, states 3, 2, 0 at times 1, 0.5, 0 have slopes 2 and 4, and a chord of slope 3."""
    flow, states = flow_of(lambda x, t: t[:, None], (1,)), torch.tensor([3.0, 2.0, 0.0]).view(3, 1, 1)
    batch = losses.Batch(states[0], None, states, torch.tensor([[0.25], [0.75]]))
    assert {name: loss(flow, uniform(2), None, batch).item() for name, loss in losses.LOSSES.items()} == {
        "paper": (1 - 2) ** 2 + (0.5 - 4) ** 2,
        "distill": (1 - 3) ** 2 + (0.5 - 3) ** 2,
        "reflow": (0.75 - 3) ** 2 + (0.25 - 3) ** 2,
        "auto": 3 - 0.5 - 0.25,
    }


@pytest.mark.parametrize("loss", ["auto", "paper", "reflow", "distill"])
@pytest.mark.parametrize("train", ["lora", "full"])
def test_training_lowers_the_error_and_leaves_the_model_alone(loss, train):
    model = Trainable()
    flow, before = flow_of(model, (2,)), copy.deepcopy(model.state_dict())
    result = bossflow.straighten(flow, uniform(2), train=train, loss=loss, updates=80, learning_rate=5e-3)
    assert error(result.flow, result.plan, flow) < 0.85 * error(flow, uniform(2))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_the_table_alone_trains_on_a_plain_function():
    result = bossflow.straighten(flow_of(), uniform(3), train="plan", **QUICK)
    assert error(flow_of(), result.plan) < error(flow_of(), uniform(3)) / 2


@pytest.mark.parametrize("train", ["plan", "lora", "full"])
def test_a_saved_result_samples_the_same(flow, plan, tmp_path, train):
    result = bossflow.straighten(flow, plan, train=train, **QUICK)
    result.save(tmp_path)
    loaded = bossflow.load(tmp_path, base=flow)
    assert torch.equal(
        bossflow.sample(loaded, bossflow.load_plan(tmp_path / "plan.json"), seeds=range(8)), outputs(result)
    )
    assert "Before" in (tmp_path / "straightening.html").read_text()


def test_a_damaged_result_or_another_base_is_refused(flow, plan, tmp_path):
    bossflow.straighten(flow, plan, train="full", **QUICK).save(tmp_path)
    other = Trainable()
    other.last.weight.data += 1
    with pytest.raises(BossflowError, match="another model"):
        bossflow.load(tmp_path, base=flow_of(other, (2,)))
    (tmp_path / "straightened.safetensors").write_bytes(b"")
    with pytest.raises(BossflowError, match="missing or damaged"):
        bossflow.load(tmp_path, base=flow)


@pytest.mark.parametrize("options", [{"batch_size": 3}, {"checkpointing": True}])
def test_accumulation_and_checkpointing_change_nothing(flow, options):
    recipe = QUICK | {"train": "full", "loss": "paper", "learning_rate": 3e-3}
    other = flow_of(Trainable(), (2,), batch_size=options.get("batch_size"))
    found = bossflow.straighten(other, uniform(2), checkpointing="checkpointing" in options, **recipe)
    assert torch.allclose(outputs(found), outputs(bossflow.straighten(flow, uniform(2), **recipe)), atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("train", ["lora", "full"])
def test_half_precision_trains_float32_weights(dtype, train):
    flow = flow_of(Trainable().to(dtype), (2,))
    result = bossflow.straighten(flow, uniform(2), train=train, keep_table=True, updates=60, learning_rate=5e-3)
    assert {weight.dtype for weight in result.flow.network.parameters() if weight.requires_grad} == {torch.float32}
    assert error(result.flow, result.plan, flow) < 0.8 * error(flow, uniform(2))


class Notebook(GeneralTracker):
    """Keeps what is logged, and presses Ctrl-C at one update."""

    name, requires_logging_directory, tracker = "notebook", False, None

    def __init__(self, stop=None):
        super().__init__()
        self.stop, self.pages = stop, {}

    def log(self, values, step=None):
        self.pages[step] = values
        if step == self.stop:
            raise KeyboardInterrupt


def test_an_interrupted_run_resumes_to_the_same_result(flow, plan, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        bossflow.straighten(flow, plan, cache=tmp_path, log_with=Notebook(stop=9), **QUICK)
    notebook = Notebook()
    resumed = bossflow.straighten(flow, plan, cache=tmp_path, log_with=notebook, **QUICK)
    assert list(notebook.pages) == list(range(9, 17))
    assert set(notebook.pages[16]) == {"loss", "validation_error"}
    assert torch.equal(outputs(resumed), outputs(bossflow.straighten(flow, plan, **QUICK)))


def test_a_budget_in_minutes_ends(flow):
    result = bossflow.straighten(flow, uniform(2), minutes=0.02)
    assert error(result.flow, result.plan, flow) < error(flow, uniform(2))


def test_training_that_only_harms_changes_nothing(flow):
    plan = bossflow.search(flow, 8)
    result = bossflow.straighten(flow, plan, train="full", loss="reflow", **QUICK)
    assert torch.equal(outputs(result), bossflow.sample(flow, plan, seeds=range(8)))
    assert "nothing was changed" in result.report.summary


def test_evaluate_measures_a_student_against_its_teacher(flow):
    result = bossflow.straighten(flow, uniform(1), train="full", updates=100, learning_rate=1e-2)
    rows = bossflow.evaluate(result.flow, result.plan, samples=512).figures.rows
    measured = next(row.error.value for row in rows if row.kind == "plan")
    assert measured == pytest.approx(error(result.flow, result.plan, flow, range(512)), rel=0.3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"train": "full", "loss": "paper", "learning_rate": 1e4}, "diverged"),
        ({"train": "some"}, "train must be"),
        ({"minutes": 1}, "not both"),
        ({"learning_rate": -1}, "above 0"),
        ({"train": "plan", "loss": "paper"}, "table alone"),
        ({"log_with": "diary"}, "Cannot log"),
    ],
)
def test_bad_settings_are_named(flow, options, cause):
    with pytest.raises(BossflowError, match=cause):
        bossflow.straighten(flow, uniform(2), **QUICK | options)


def test_a_function_has_no_weights_to_train():
    with pytest.raises(BossflowError, match="no weights"):
        bossflow.straighten(flow_of(mixture_velocity), uniform(2))


def test_a_missing_extra_names_its_install_command(flow, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(BossflowError, match=r"pip install '\.\[lora\]'"):
        bossflow.straighten(flow, uniform(2))
