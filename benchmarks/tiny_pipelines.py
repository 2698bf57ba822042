"""diffusers' real pipeline classes with tiny random weights, text encoders included, for tests and benchmarks."""

from collections.abc import Callable
from typing import Any

import diffusers as df
import tokenizers
import torch
import transformers as tf

CLASSES = ["shirt", "trouser", "pullover", "dress", "coat", "sandal", "blouse", "sneaker", "bag", "boot"]
WORDS = ["<pad>", "<unk>", "<end>", "a", "bright", "dim", "large", "small", "left", "centre", "right", *CLASSES]
WIDTH = 32
TEXT = {"vocab_size": len(WORDS), "hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
T5 = {"vocab_size": len(WORDS), "d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
Built = tuple[Any, dict[str, Any]]  # a pipeline and the arguments to call it with


def tokenizer() -> Any:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}a {{ message.content }}{% endfor %}"
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", unk_token="<unk>", model_max_length=8, chat_template=template
    )


def clip(projected: bool = False, width: int = WIDTH) -> Any:
    config = tf.CLIPTextConfig(**TEXT | {"hidden_size": width}, projection_dim=width)
    return (tf.CLIPTextModelWithProjection if projected else tf.CLIPTextModel)(config)


def vae() -> Any:
    return df.AutoencoderKL(block_out_channels=(4,), latent_channels=4, norm_num_groups=1, shift_factor=0.0)


def video_vae(kind: Any) -> Any:
    scales = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    return kind(base_dim=3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **scales)


def flux(heads: int = 2, single_layers: int = 1) -> Built:
    transformer = df.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=single_layers,
        attention_head_dim=16,
        num_attention_heads=heads,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 6, 6),
    )
    scheduler = df.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    t5 = tf.T5EncoderModel(tf.T5Config(**T5))
    pipe = df.FluxPipeline(scheduler, vae(), clip(), tokenizer(), t5, tokenizer(), transformer)
    return pipe, {"height": 8, "width": 12, "max_sequence_length": 6, "true_cfg_scale": 2.0, "negative_prompt": "a"}


def sd3() -> Built:
    transformer = df.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        caption_projection_dim=16,
        pooled_projection_dim=WIDTH,
        pos_embed_max_size=8,
    )
    encoders = (
        clip(True, 16),
        tokenizer(),
        clip(True, 16),
        tokenizer(),
        tf.T5EncoderModel(tf.T5Config(**T5)),
        tokenizer(),
    )
    pipe = df.StableDiffusion3Pipeline(transformer, df.FlowMatchEulerDiscreteScheduler(shift=3.0), vae(), *encoders)
    return pipe, {"height": 8, "width": 8, "max_sequence_length": 6, "guidance_scale": 3.0}


def sana() -> Built:
    transformer = df.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=8,
        num_cross_attention_heads=2,
        cross_attention_head_dim=8,
        cross_attention_dim=16,
        caption_channels=WIDTH,
    )
    scheduler = df.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    pipe = df.SanaPipeline(tokenizer(), tf.Gemma2Model(tf.Gemma2Config(**DECODER)), None, transformer, scheduler)
    plain = {"use_resolution_binning": False, "complex_human_instruction": None, "negative_prompt": "a"}
    return pipe, {"height": 128, "width": 128, "max_sequence_length": 6, **plain}


def qwen() -> Built:
    transformer = df.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 6, 6),
    )
    rope = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
    encoder = tf.Qwen2_5_VLForConditionalGeneration(
        tf.Qwen2_5_VLConfig(text_config=DECODER | rope, vision_config=vision)
    )
    scheduler = df.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.02)
    pipe = df.QwenImagePipeline(scheduler, video_vae(df.AutoencoderKLQwenImage), encoder, tokenizer(), transformer)
    return pipe, {"height": 32, "width": 48, "negative_prompt": "a"}


def z_image() -> Built:
    transformer = df.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=WIDTH,
        axes_dims=[4, 6, 6],
        axes_lens=[128, 32, 32],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    encoder = tf.Qwen3Model(tf.Qwen3Config(**DECODER))
    pipe = df.ZImagePipeline(df.FlowMatchEulerDiscreteScheduler(shift=3.0), vae(), encoder, tokenizer(), transformer)
    return pipe, {"height": 8, "width": 8, "max_sequence_length": 6, "guidance_scale": 2.0}


def wan(experts: int = 1) -> Built:
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 1, "rope_max_seq_len": 32}
    first, *second = (
        df.WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=WIDTH, freq_dim=32, **sizes)
        for _ in range(experts)
    )
    scheduler = df.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    encoder = tf.UMT5EncoderModel(tf.UMT5Config(**T5))
    late = {"transformer_2": second[0], "boundary_ratio": 0.875} if second else {}
    pipe = df.WanPipeline(tokenizer(), encoder, video_vae(df.AutoencoderKLWan), scheduler, transformer=first, **late)
    return pipe, {"height": 32, "width": 32, "num_frames": 5, "max_sequence_length": 6, "negative_prompt": "a"}


def text_unet(**options: Any) -> Any:
    return df.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
        norm_num_groups=2,
        **options,
    )


SD_NOISE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def stable_diffusion() -> Built:
    scheduler = df.PNDMScheduler(**SD_NOISE, skip_prk_steps=True)
    pipe = df.StableDiffusionPipeline(vae(), clip(), tokenizer(), text_unet(), scheduler, None, None, None, False)
    return pipe, {"height": 8, "width": 8, "guidance_scale": 3.0, "negative_prompt": "a"}


def sdxl() -> Built:
    unet = text_unet(
        addition_embed_type="text_time", addition_time_embed_dim=4, projection_class_embeddings_input_dim=40
    )
    scheduler = df.EulerDiscreteScheduler(**SD_NOISE, timestep_spacing="leading")
    pipe = df.StableDiffusionXLPipeline(
        vae(), clip(False, 16), clip(True, 16), tokenizer(), tokenizer(), unet, scheduler
    )
    return pipe, {"height": 8, "width": 8, "guidance_scale": 3.0}


BUILDERS: dict[str, Callable[..., Built]] = {
    "flux": flux,
    "sd3": sd3,
    "sana": sana,
    "qwen": qwen,
    "z-image": z_image,
    "wan": wan,
    "wan-two-experts": lambda: wan(2),
    "sd": stable_diffusion,
    "sdxl": sdxl,
}


def build(name: str, dtype: torch.dtype = torch.float32, seed: int = 0, **sizes: int) -> Built:
    torch.manual_seed(seed)
    pipe, arguments = BUILDERS[name](**sizes)
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            torch.nn.Module.to(part.eval(), dtype)
    pipe.set_progress_bar_config(disable=True)
    return pipe, arguments
