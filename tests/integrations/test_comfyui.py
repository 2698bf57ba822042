"""Against real ComfyUI. Set COMFYUI to a checkout whose requirements are installed."""

import asyncio
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from problems import uniform

import bossflow
from benchmarks.tiny_pipelines import WIDTH, build
from bossflow import BossflowError, solvers
from bossflow.bands import rings_for
from bossflow.integrations.export import comfyui_lora
from bossflow.straightening.student import student_of, trainable

if "COMFYUI" not in os.environ:
    pytest.skip("COMFYUI is not set", allow_module_level=True)
sys.path.append(os.environ["COMFYUI"])

import comfy.cli_args

comfy.cli_args.args.cpu = True

import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import comfy.utils
import execution
import folder_paths
import nodes
from comfy_extras.nodes_custom_sampler import KSamplerSelect, SamplerCustom

EXAMPLES = Path(__file__).parents[2] / "examples" / "comfyui"
FLUX = {"image_model": "flux", "in_channels": 4, "out_channels": 4, "patch_size": 2, "hidden_size": 32, "num_heads": 2}
FLUX |= {"vec_in_dim": WIDTH, "context_in_dim": WIDTH, "mlp_ratio": 4.0, "depth": 1, "depth_single_blocks": 1}
FLUX |= {"axes_dim": [4, 6, 6], "theta": 10000, "qkv_bias": True, "guidance_embed": False}
WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 24, "num_heads": 2, "ffn_dim": 32, "num_layers": 1}
SD = {"model_channels": 32, "context_dim": WIDTH, "in_channels": 4, "out_channels": 4, "image_size": 8}
SD |= {"num_res_blocks": [1, 1], "channel_mult": [1, 1], "transformer_depth": [0, 1], "transformer_depth_middle": 1}
SD |= {"transformer_depth_output": [0, 0, 1, 1], "use_spatial_transformer": True, "legacy": False}
CONFIGS = {"flux": ("FluxSchnell", FLUX), "wan": ("WAN21_T2V", WAN), "sd": ("SD15", SD)}


def comfy_model(name):
    kind, sizes = CONFIGS[name]
    config = getattr(comfy.supported_models, kind)(dict(sizes))
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({})
    model.latent_format.latent_channels = 4
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(0, 0.1)
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    for file in (EXAMPLES / "bossflow_node.py", *Path(os.environ["COMFYUI"]).glob("comfy_extras/nodes_[cs][ud][s3]*")):
        assert asyncio.run(nodes.load_custom_node(str(file)))
    folder = tmp_path_factory.mktemp("models")
    for kind in ("bossflow", "checkpoints"):
        folder_paths.add_model_folder_path(kind, str(folder))
    (folder / "flux1-dev-fp8.safetensors").touch()

    def load(plan):
        plan.save(folder / "plan-6.json")
        return nodes.NODE_CLASS_MAPPINGS["BossflowPlan"]().load("plan-6.json")

    return load


def text():
    words = torch.randn(1, 6, WIDTH, generator=torch.Generator().manual_seed(1))
    return [[words, {"pooled_output": words[:, 0]}]]


def sampled(model, sampler, sigmas, latent=None):
    latent = {"samples": torch.zeros(1, 4, 8, 8) if latent is None else latent}
    with torch.inference_mode():
        samples = SamplerCustom().sample(model, True, 5, 1.0, text(), text(), sampler, sigmas, latent)[0]["samples"]
    return model.model.process_latent_in(samples)


def test_comfyui_accepts_the_example_workflow(node):
    node(uniform(6))
    valid, *reasons = asyncio.run(
        execution.validate_prompt("", json.loads((EXAMPLES / "workflow.json").read_text()), None)
    )
    assert valid, reasons


@pytest.mark.parametrize("name", ["flux", "sd"])
def test_an_euler_plan_equals_comfyuis_euler(node, name):
    pipe, arguments = build(name)
    flow, model = bossflow.from_pipeline(pipe, ["a"], **arguments), comfy_model(name)
    sampler, sigmas = node(uniform(4, flow.convention.start).but(model=flow.describe()))
    stock = sampled(model, KSamplerSelect().get_sampler("euler")[0], sigmas)
    assert (sampled(model, sampler, sigmas) - stock).norm() < 1e-4 * stock.norm()


def test_a_banded_plan_equals_sample(node):
    model, bands, [[words, extra]] = comfy_model("flux"), rings_for((4, 8, 8)), text()
    plan = solvers.adams([0.95, 0.6, 0.3, 0])
    plan = plan.of_table("Bent", plan.sigmas, plan.table * torch.linspace(1, 0.8, bands.count)[:, None], bands)
    flow = bossflow.from_callable(
        lambda x, t: model.model.diffusion_model(x, t, words, extra["pooled_output"]), (4, 8, 8), noise_at=1
    )
    assert torch.allclose(sampled(model, *node(plan)), bossflow.sample(flow, plan, seeds=[5]), atol=1e-4)


def test_other_sigmas_or_a_starting_picture_are_refused(node):
    model, (sampler, sigmas) = comfy_model("flux"), node(uniform(3))
    with pytest.raises(BossflowError, match="own times"):
        sampled(model, sampler, sigmas[1:])
    with pytest.raises(BossflowError, match="pure noise"):
        sampled(model, sampler, sigmas, torch.ones(1, 4, 8, 8))


def random_lora(name):
    pipe, arguments = build(name)
    student = student_of(bossflow.from_pipeline(pipe, ["a"], **arguments), "lora", 4)
    return pipe, student, {key: weight.data.normal_(0, 0.2) for key, weight in trainable(student).items()}


def test_a_flux_lora_gives_the_same_output_as_in_training():
    (pipe, student, lora), model, [[words, extra]] = random_lora("flux"), comfy_model("flux"), text()
    theirs = model.model.diffusion_model.state_dict()
    for key, target in comfy.utils.flux_to_diffusers(FLUX).items():
        if (weight := pipe.transformer.state_dict().get(key)) is not None:
            name, part, *change = (target, None) if isinstance(target, str) else target
            (theirs[name].narrow(*part) if part else theirs[name]).copy_(change[0](weight) if change else weight)
    patched = comfy.sd.load_lora_for_models(model, None, comfyui_lora(lora), 1.0, 0)[0].patch_model()
    x, t, pooled = torch.randn(1, 4, 8, 8), torch.tensor([0.6]), extra["pooled_output"]
    places = pipe.prepare_latents(1, 4, 8, 8, torch.float32, "cpu", None)[1]
    trained, plain = (
        network(pipe._pack_latents(x, 1, 4, 8, 8), words, pooled, t, places, torch.zeros(6, 3)).sample
        for network in (student.network["transformer"], pipe.transformer)
    )
    found = pipe._pack_latents(patched.diffusion_model(x, t, words, pooled), 1, 4, 8, 8)
    assert (found - trained).norm() < 1e-2 * (plain - trained).norm()


@pytest.mark.parametrize("name", ["wan", "sd"])
def test_comfyui_finds_a_layer_for_each_one_in_a_lora(name):
    lora = random_lora(name)[2]
    assert (
        len(comfy.sd.load_lora_for_models(comfy_model(name), None, comfyui_lora(lora), 1.0, 0)[0].patches)
        == len(lora) / 2
    )
