"""Each listed pipeline's real class, with tiny weights."""

import copy
from functools import cache

import accelerate
import diffusers
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig
from peft import LoraConfig
from problems import uniform

import bossflow
from benchmarks.tiny_pipelines import BUILDERS, CLASSES, build
from bossflow import BossflowError, solvers
from bossflow.bands import rings_for, unpacked_shape
from bossflow.identity import checksum
from bossflow.integrations.diffusers.parts import denoisers
from bossflow.integrations.export import export

PROMPTS = [f"a {thing}" for thing in CLASSES[:5]] + ["a bright large boot"]
LORA = "pytorch_lora_weights.safetensors"


@cache
def searched(name, dtype=torch.float32):
    pipe, arguments = build(name, dtype)
    return bossflow.search(bossflow.from_pipeline(pipe, PROMPTS, **arguments), 3, budget=180)


def bent(plan):
    """The plan with weights that differ by band, so that no stock solver could stand in for it."""
    bands = rings_for(unpacked_shape(plan.model.shape, plan.model.patches))
    table = solvers.adams(plan.sigmas).table * torch.linspace(1, 0.8, bands.count)[:, None]
    return plan.of_table("Bent", plan.sigmas, table, bands).but(model=plan.model)


def noise_for(flow, count=2):
    return torch.randn(count, *flow.shape, generator=torch.Generator().manual_seed(0)).to(flow.dtype)


def call(pipe, arguments, noise, run=None):
    listed = {"negative_prompt": [arguments["negative_prompt"]] * len(noise)} if "negative_prompt" in arguments else {}
    return (run or pipe)(PROMPTS[: len(noise)], latents=noise.clone(), output_type="latent", **arguments | listed)[0]


def gap(found, wanted):
    return ((found.float() - wanted).norm() / wanted.norm()).item()


def times_seen(pipe):
    """A list that fills with (network, timestep) at each step."""
    seen = []
    for name, network in denoisers(pipe).items():

        def note(_, args, kwargs, name=name):
            entry = name, (kwargs["timestep"] if "timestep" in kwargs else args[1]).flatten()[0].item()
            seen.extend([entry] * (entry not in seen[-1:]))

        network.register_forward_pre_hook(note, with_kwargs=True)
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", BUILDERS)
def test_an_applied_plan_equals_sample_and_can_be_undone(name, dtype):
    (pipe, arguments), plan = build(name, dtype), bent(searched(name, dtype))
    flow, original = bossflow.from_pipeline(pipe, PROMPTS, **arguments), pipe.scheduler
    noise = noise_for(flow)
    wanted, seen = bossflow.sample(flow, plan, noise=noise, conditions=PROMPTS[:2]), times_seen(pipe)
    assert gap(call(bossflow.apply(pipe, plan), arguments, noise), wanted) < (1e-4 if dtype == torch.float32 else 3e-2)
    timesteps = flow.convention.timestep(torch.tensor(plan.sigmas[:-1]))
    expected = {"flux": timesteps / 1000, "qwen": timesteps / 1000, "z-image": 1 - timesteps / 1000}.get(
        name, timesteps
    )
    assert [time for _, time in seen] == pytest.approx(
        expected.tolist(), rel=1e-4 if dtype == torch.float32 else 1e-2, abs=1e-6
    )
    assert bossflow.remove(pipe).scheduler is original


@pytest.mark.parametrize("name", BUILDERS)
def test_the_pipelines_own_scheduler_is_a_rival_as_it_really_runs(name):
    pipe, arguments = build(name)
    flow = bossflow.from_pipeline(pipe, PROMPTS, **arguments)
    noise, own = noise_for(flow), flow.own_solver(3)
    stock = call(pipe, arguments | {"num_inference_steps": 3 - (name == "sd")}, noise)
    assert gap(bossflow.sample(flow, own, noise=noise, conditions=PROMPTS[:2]), stock) < 2e-3
    validation = searched(name).provenance["validation"]
    assert own.name in validation["errors"]
    assert validation["held_out_conditions"]


@pytest.mark.parametrize("name", BUILDERS)
def test_a_straightened_lora_loads_in_stock_diffusers(name, tmp_path):
    pipe, arguments = build(name)
    flow, before = bossflow.from_pipeline(pipe, PROMPTS, batch_size=16, **arguments), checksum(denoisers(pipe))
    plan = solvers.euler([flow.convention.start, 0.5, 0])
    result = bossflow.straighten(flow, plan, updates=3, samples=8, rank=4, keep_table=True, learning_rate=5e-3)
    result.save(tmp_path)
    assert checksum(denoisers(pipe)) == before
    pipe.load_lora_weights(tmp_path, weight_name=LORA)
    if name == "wan-two-experts":
        pipe.load_lora_weights(tmp_path, "late", weight_name=LORA.replace(".", "_2."), load_into_transformer_2=True)
    noise = noise_for(flow)
    trained = bossflow.sample(result.flow, result.plan, noise=noise, conditions=PROMPTS[:2])
    assert gap(call(bossflow.apply(pipe, tmp_path / "plan.json"), arguments, noise), trained) < 1e-4
    pipe.disable_lora()
    assert gap(call(pipe, arguments, noise), trained) > 5e-4


@pytest.mark.parametrize("name", BUILDERS)
def test_the_exported_snippet_runs_the_euler_plan_exactly(name, tmp_path):
    (pipe, arguments), plan, snippet = build(name), searched(name), {}
    flow = bossflow.from_pipeline(pipe, PROMPTS, **arguments)
    statement = export(plan, [], tmp_path)
    assert "error" in statement or "give up nothing" in statement
    exec((tmp_path / "diffusers_snippet.py").read_text(), snippet)
    noise, euler = noise_for(flow), solvers.euler(plan.provenance["validation"]["best_euler"]["sigmas"])
    wanted = bossflow.sample(flow, euler, noise=noise, conditions=PROMPTS[:2])
    assert gap(call(pipe, arguments, noise, lambda *a, **k: snippet["sample"](pipe, *a, **k)), wanted) < 1e-3
    assert "e" not in (tmp_path / "comfyui_sigmas.txt").read_text()


@pytest.mark.parametrize("name", ["flux", "wan", "sdxl"])
def test_an_applied_plan_survives_saving_and_other_sizes(name, tmp_path):
    (pipe, arguments), plan = build(name), bent(searched(name))
    arguments |= {"height": 2 * arguments["height"]}
    flow = bossflow.from_pipeline(pipe, PROMPTS, **arguments)
    bossflow.apply(pipe, plan).save_pretrained(tmp_path)
    loaded, noise = type(pipe).from_pretrained(tmp_path), noise_for(flow, 3)
    assert gap(call(loaded, arguments, noise), bossflow.sample(flow, plan, noise=noise, conditions=PROMPTS[:3])) < 1e-4
    assert type(bossflow.remove(loaded).scheduler) is type(bossflow.remove(pipe).scheduler)


@pytest.mark.parametrize("name", ["flux", "sd3", "qwen", "z-image", "wan-two-experts", "sdxl"])
def test_decoding_is_the_pipelines_own_and_calls_no_model(name):
    pipe, arguments = build(name)
    flow = bossflow.from_pipeline(pipe, PROMPTS, **arguments)
    plan, noise = uniform(2, flow.convention.start), noise_for(flow, 1)
    wanted = bossflow.apply(pipe, plan)(PROMPTS[0], latents=noise.clone(), output_type="pt", **arguments)[0]
    x, seen = bossflow.sample(flow, plan, noise=noise), times_seen(pipe)
    assert gap(flow.decode(x), wanted if wanted.ndim == 4 else wanted[:, 2]) < 1e-3
    assert not seen


def test_one_step_on_a_scheduler_with_a_terminal_shift():
    pipe, arguments = build("qwen")
    flow = bossflow.from_pipeline(pipe, PROMPTS, **arguments)
    plan, seen = bossflow.search(flow, 1, budget=180), times_seen(pipe)
    assert call(bossflow.apply(pipe, plan), arguments, noise_for(flow)).isfinite().all()
    assert len(seen) == 1


def test_times_closer_than_bfloat16_are_still_distinct_steps():
    (pipe, arguments), steps = build("flux", torch.bfloat16), []
    bossflow.apply(pipe, solvers.euler([1, 0.9999, 0.9998, 0.5, 0]))
    pipe("a boot", output_type="latent", callback_on_step_end=lambda _, i, *__: steps.append(i) or {}, **arguments)
    assert steps == [0, 1, 2, 3]


def test_flux_with_a_multistep_scheduler_still_runs_the_plan():
    pipe, arguments = build("flux")
    pipe.scheduler = diffusers.UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    seen = times_seen(bossflow.apply(pipe, solvers.euler([1, 0.9, 0.6, 0])))
    pipe("a boot", output_type="latent", **arguments)
    assert [time for _, time in seen] == pytest.approx([1, 0.9, 0.6])


def test_each_call_goes_to_the_right_expert():
    pipe, arguments = build("wan-two-experts")
    flow, plan = bossflow.from_pipeline(pipe, PROMPTS, **arguments), solvers.euler([1, 0.876, 0.874, 0.3, 0])
    seen = times_seen(pipe)
    bossflow.sample(flow, plan, seeds=[0])
    bossflow.apply(pipe, plan)("a boot", output_type="latent", **arguments)
    assert [name for name, _ in seen] == ["transformer", "transformer", "transformer_2", "transformer_2"] * 2


@pytest.mark.parametrize("kind", [diffusers.FluxImg2ImgPipeline, diffusers.FluxInpaintPipeline])
def test_starting_from_a_picture_is_refused_with_the_reason(kind):
    pipe, _ = build("flux")
    for attempt in (bossflow.from_pipeline, lambda other: bossflow.apply(other, uniform(3))):
        with pytest.raises(BossflowError, match="stock scheduler"):
            attempt(kind.from_pipe(pipe))
    derived, picture = kind.from_pipe(bossflow.apply(pipe, uniform(3))), torch.rand(1, 3, 8, 8)
    mask = {"mask_image": picture[:, :1]} if "Inpaint" in kind.__name__ else {}
    with pytest.raises(BossflowError, match="stock scheduler"):
        derived("a boot", image=picture, strength=0.6, height=8, width=8, **mask)


def test_another_model_step_count_or_guidance_never_passes_silently(caplog):
    (pipe, arguments), plan = build("sd3"), searched("sd3")
    with pytest.raises(BossflowError, match="another model"):
        bossflow.apply(build("sd3", seed=1)[0], plan)
    bossflow.apply(pipe, plan)
    for request in ({"num_inference_steps": 5}, {"sigmas": [1, 0.9, 0.2]}):
        with pytest.raises(BossflowError, match="plan of 3 steps"):
            pipe("a boot", **arguments | request)
    pipe("a boot", **arguments | {"guidance_scale": 9.0})
    assert "in place of the pipeline's 28" in caplog.text
    assert "fitted at guidance_scale=3.0" in caplog.text
    pipe.transformer = build("sd3", seed=1)[0].transformer
    with pytest.raises(BossflowError, match="another model"):
        pipe("a boot", **arguments)


def test_prompts_are_encoded_once_and_the_pipeline_comes_back_after_an_error():
    (pipe, arguments), encoded, calls = build("sd3"), [], []
    pipe.text_encoder.register_forward_hook(lambda *_: encoded.append(1))
    before, scheduler = dict(vars(pipe)), copy.deepcopy(vars(pipe.scheduler))
    flow = bossflow.from_pipeline(pipe, PROMPTS, **arguments)
    bossflow.sample(flow, uniform(3), seeds=range(20))
    assert len(encoded) == 2 * len(PROMPTS)  # each with its negative prompt
    pipe.transformer.register_forward_hook(lambda *_: calls.append(1) or (1 / (20 - len(calls)) and None))
    with pytest.raises(ZeroDivisionError):
        bossflow.search(flow, 3)
    assert vars(pipe).keys() == before.keys()
    assert all(value is before[name] for name, value in vars(pipe).items())
    assert repr(vars(pipe.scheduler)) == repr(scheduler)


@pytest.mark.parametrize("sequential", [False, True])
def test_offloading_works_as_the_user_set_it(sequential):
    pipe, arguments = build("flux")
    # cpu_offload is what enable_sequential_cpu_offload calls; that method itself fails without an accelerator.
    accelerate.cpu_offload(pipe.transformer, "cpu") if sequential else pipe.enable_model_cpu_offload(device="cpu")
    flow = bossflow.from_pipeline(pipe, PROMPTS, **arguments)
    plan, noise = bossflow.search(flow, 3, budget=180), noise_for(flow)
    assert plan.weights == searched("flux").weights
    wanted = bossflow.sample(flow, plan, noise=noise, conditions=PROMPTS[:2])
    assert gap(call(bossflow.apply(pipe, plan), arguments, noise), wanted) < 1e-4
    assert hasattr(pipe.transformer, "_hf_hook")


def test_a_users_lora_counts_and_stays_under_ours(tmp_path):
    pipe, arguments = build("flux")
    config = LoraConfig(r=2, lora_alpha=8, target_modules=["to_v"], init_lora_weights=False)
    pipe.transformer.add_adapter(config, "style")
    with pytest.raises(BossflowError, match="LoRA layers"):
        bossflow.apply(pipe, searched("flux"))
    flow = bossflow.from_pipeline(pipe, PROMPTS, **arguments)
    result, noise = bossflow.straighten(flow, uniform(2), updates=3, samples=8, keep_table=True), noise_for(flow)
    result.save(tmp_path)
    assert pipe.get_active_adapters() == ["style"]
    pipe.load_lora_weights(tmp_path, "fast", weight_name=LORA)
    pipe.set_adapters(["style", "fast"])
    trained = bossflow.sample(result.flow, result.plan, noise=noise, conditions=PROMPTS[:2])
    assert gap(call(bossflow.apply(pipe, result.plan), arguments, noise), trained) < 1e-4


@pytest.mark.parametrize("train", ["lora", "full"])
def test_a_bfloat16_pipeline_trains_with_checkpointing_and_offloading(train):
    pipe, arguments = build("flux", torch.bfloat16)
    pipe.enable_model_cpu_offload(device="cpu")
    flow, before = bossflow.from_pipeline(pipe, PROMPTS, **arguments), checksum(denoisers(pipe))
    result = bossflow.straighten(flow, uniform(1), train=train, updates=8, keep_table=True, checkpointing=True)
    errors = result.plan.provenance["validation"]["errors"]
    assert errors["Straightened"] < errors["Before"]
    assert checksum(denoisers(pipe)) == before
    assert not pipe.transformer.is_gradient_checkpointing


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pipe: {"skip_guidance_layers": [0]}, "step's index"),
        (lambda pipe: {"hieght": 8}, "no argument hieght"),
        (lambda pipe: {"num_inference_steps": 8}, "sets num_inference_steps itself"),
        (lambda pipe: pipe.scheduler.register_to_config(invert_sigmas=True), "backwards"),
    ],
)
def test_what_cannot_work_is_refused_before_any_call(change, cause):
    pipe, arguments = build("sd3")
    seen = times_seen(pipe)
    with pytest.raises(BossflowError, match=cause):
        bossflow.from_pipeline(pipe, PROMPTS, **arguments | (change(pipe) or {}))
    assert not seen


def test_a_step_cache_is_refused():
    pipe, arguments = build("flux")
    pipe.transformer.enable_cache(FirstBlockCacheConfig())
    with pytest.raises(BossflowError, match="step cache"):
        bossflow.from_pipeline(pipe, PROMPTS, **arguments)


def test_guidance_that_goes_by_the_steps_index_is_found_out():
    class EarlyGuidance(diffusers.StableDiffusion3Pipeline):
        @property
        def guidance_scale(self):
            return 1.5 if getattr(getattr(self.scheduler, "_stepper", None), "index", 0) > 3 else 30.0

    pipe, arguments = build("sd3")
    with pytest.raises(BossflowError, match="step's index"):
        bossflow.from_pipeline(EarlyGuidance(**pipe.components), PROMPTS, **arguments)
