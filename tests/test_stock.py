import diffusers
import pytest
import torch
from problems import flow_of, mixture_velocity, save_unet

import bossflow
from bossflow import stock
from bossflow.convention import Convention

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # inside diffusers


def test_each_flow_plan_equals_its_diffusers_scheduler():
    z, plans = torch.randn(2, 1, 6), {plan.name: plan for plan in stock.stock_plans(Convention(), 5)}
    assert {stock.family(name) for name in plans} == {"Euler", "UniPC", "DPM-Solver++", "DEIS"}
    for name, kind, config in stock.settings(Convention()):
        scheduler, x = stock.scheduler_for(kind, config, 5), z
        for t in scheduler.timesteps:
            x = scheduler.step(mixture_velocity(x, t.expand(2) / 1000), t, x).prev_sample
        assert torch.allclose(bossflow.sample(flow_of(shape=(1, 6)), plans[name], noise=z), x, atol=1e-4), name


def test_each_diffusion_plan_equals_its_diffusers_scheduler(tmp_path):
    unet, z = save_unet(tmp_path, diffusers.DDPMScheduler()), torch.randn(1, 3, 4, 4)
    flow = bossflow.load(tmp_path, device="cpu")
    plans = {plan.name: plan for plan in stock.stock_plans(flow.convention, 4)}
    assert len(plans) > 40
    for name, kind, config in stock.settings(flow.convention):
        scheduler, x = stock.scheduler_for(kind, config, 4), z
        for t in scheduler.timesteps:
            x = scheduler.step(unet(x, t).sample.detach(), t, x).prev_sample
        assert (bossflow.sample(flow, plans[name], noise=z) - x).norm() / x.norm() == pytest.approx(0, abs=1e-3), name
