import json
import re

import numpy as np
import pytest
import torch
from PIL import Image
from problems import SPREAD, Counted, flow_of, gaussian_velocity, mixture_velocity, uniform

import bossflow
from bossflow import BossflowError


def test_the_report_covers_every_rival_at_equal_calls(tmp_path):
    flow = flow_of(shape=(1, 8, 8))
    report = bossflow.evaluate(flow, bossflow.search(flow, [3, 4]), samples=32)
    for calls in (3, 4):
        names = {row.name.partition(" (")[0] for row in report.figures.rows if row.calls == calls}
        assert names >= {"Fitted", "UniPC", "DPM-Solver++", "DEIS", "Euler"}
        assert names >= {f"{steps} {solver}" for steps in ("Uniform", "Bellman") for solver in ("Euler", "Heun")}
    assert re.match(r"3 calls match \S+ at \d+|At 3 calls the plan has", report.summary)
    rk45 = next(row for row in report.figures.rows if row.name == "RK45")
    assert rk45.calls > 20
    assert rk45.error.value < 1e-5
    report.save(tmp_path / "report.html")
    assert json.loads((tmp_path / "report.json").read_text())["summary"] == report.figures.summary
    assert all(url.startswith("data:") for url in re.findall(r'(?:src|href)="(.{5})', report.html()))


def test_the_figures_match_the_closed_form_and_a_loss_is_stated():
    """One Euler step lands on the mean, so its error is the data's variance."""
    report = bossflow.evaluate(flow_of(gaussian_velocity, (500,)), [uniform(1), uniform(4)])
    row = next(row for row in report.figures.rows if row.kind == "plan")
    assert row.error.low < row.error.value < row.error.high < row.worst
    assert row.error.value == pytest.approx(SPREAD**2, rel=0.03)
    assert "At 4 calls the plan loses to" in report.summary


def test_a_straight_flow_has_no_bend():
    straight, bent = (
        bossflow.evaluate(flow_of(velocity), uniform(2), samples=4).figures.straightness["Model"].total
        for velocity in (lambda x, t: torch.ones_like(x), mixture_velocity)
    )
    assert straight < 1e-9 < 0.1 < bent


def test_the_comparisons_noise_is_new_to_the_search():
    def noises(job):
        seen = set()

        def velocity(x, t):
            seen.update(x[t == 1, 0].tolist())
            return mixture_velocity(x, t)

        job(flow_of(velocity))
        return seen

    searched = noises(lambda flow: bossflow.search(flow, 2))
    assert len(noises(lambda flow: bossflow.evaluate(flow, uniform(2), samples=40)) - searched) >= 40


def test_names_and_prompts_stay_text():
    text = "<script>alert(1)</script> $\\oops$"
    flow = flow_of(lambda x, t, prompts: mixture_velocity(x, t), conditions=[text], name=text)
    page = bossflow.evaluate(flow, uniform(2).but(name=text), samples=4).html()
    assert "<script" not in page
    assert page.count("&lt;script&gt;") >= 3


def write_images(folder, count, size=8):
    folder.mkdir(exist_ok=True)
    for i in range(count):
        pixels = np.random.default_rng(i).integers(0, 255, (size, size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{size}-{i}.PNG")


@pytest.mark.parametrize(
    ("prepare", "samples", "cause"),
    [
        (lambda folder: None, 16, "no images"),
        (lambda folder: write_images(folder, 3), 16, "too few images"),
        (lambda folder: write_images(folder, 16), 4, "too few for image metrics"),
        (lambda folder: [write_images(folder, 9, size) for size in (8, 9)], 16, "Use one size"),
        (lambda folder: (folder / "cut.jpg").write_bytes(b"\xff\xd8"), 16, r"Cannot read the image .*cut\.jpg"),
    ],
)
def test_bad_real_images_are_refused_before_any_sampling(tmp_path, prepare, samples, cause):
    prepare(tmp_path)
    model = Counted()
    with pytest.raises(BossflowError, match=cause):
        bossflow.evaluate(flow_of(model, (3, 8, 8)), uniform(2), samples=samples, real=tmp_path)
    assert not model.sigmas


def test_dino_distances_rank_a_fine_solver_above_a_coarse_one(tmp_path):
    from bossflow.evaluation import perception

    flow = flow_of(shape=(1, 8, 8))
    judges = perception.judges_for(flow, 16, True, None)
    truth, fine, coarse = (
        judges.features([flow.decode(bossflow.sample(flow, uniform(k), seeds=range(6)))]) for k in (200, 30, 2)
    )
    near, far = (perception.distances(ours, truth, truth)["DINOv2"] for ours in (fine, coarse))
    assert near.paired.high < far.paired.low
    assert near.frechet < far.frechet


def test_a_frechet_distance_is_printed_with_its_count(tmp_path):
    write_images(tmp_path, 20)
    report = bossflow.evaluate(flow_of(shape=(3, 8, 8)), uniform(1), samples=16, real=tmp_path)
    judged = [row for row in report.figures.rows if row.distances]
    assert report.figures.compared_with == "16 real images"
    assert report.html().count("<small>16 samples</small>") == len(judged) > 5
