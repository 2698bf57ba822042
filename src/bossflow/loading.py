"""Opening a model by name: the demo, a hub id, a diffusers folder, a checkpoint file or a straightened folder."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from bossflow.errors import BossflowError, brief
from bossflow.files import PathLike, read_text
from bossflow.flow import Flow, batch_size_for
from bossflow.integrations.diffusers.unet import UNETS, load_unet
from bossflow.straightening import result

DEMO = Path(__file__).parent / "models" / "demo"
DTYPES = {"float32": torch.float32, "fp32": torch.float32, "float16": torch.float16, "fp16": torch.float16}
DTYPES |= {"bfloat16": torch.bfloat16, "bf16": torch.bfloat16, "auto": None}  # type: ignore[dict-item]


def _device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=name or torch.accelerator.current_accelerator(True) or "cpu").device
    except (AssertionError, RuntimeError) as error:
        raise BossflowError(f"The device {name!r} is not available ({brief(error)}). Try cpu, cuda or mps.") from error


def _dtype(name: str | torch.dtype | None) -> torch.dtype | None:
    key = str(name or "auto").lower().removeprefix("torch.")
    if key not in DTYPES:
        raise BossflowError(f"dtype must be auto, float32, bfloat16 or float16, not {name!r}.")
    return DTYPES[key]


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise BossflowError(
            f"There is no model {name!r}: it is no folder or file here, and the Hugging Face Hub did not give it "
            f"({type(error).__name__}). Check the name, or try 'demo'."
        ) from error


def _unet_kind(folder: Path) -> str | None:
    """The class of a bare U-Net, or None for a whole pipeline."""
    for file in ("model_index.json", "config.json", "unet/config.json"):
        if (folder / file).exists():
            config = json.loads(read_text(folder / file, "configuration", 1 << 20))
            kind = config.get("unet", [None, config.get("_class_name")])[1]
            if kind in UNETS or file == "model_index.json":
                return kind if kind in UNETS else None
    raise BossflowError(f"{folder} holds no diffusers pipeline or U-Net. Wrap other models with from_callable.")


def load(
    model: PathLike,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    batch_size: int | None = None,
    preset: str | None = None,
    prompts: Sequence[str] | PathLike | None = None,
    base: Flow | None = None,
    **call_arguments: Any,
) -> Flow:
    """Open "demo", a hub id, a diffusers folder, a folder from `straighten`, or a RectifiedFlow file with its `preset`.

    By default the model goes to the best device, in bfloat16 where that is fast and harmless. `prompts` and
    `call_arguments` are for pipelines, as in `from_pipeline`. `base` is the original of a straightened folder, for
    one that cannot be opened by name.
    """
    name, place, kind = str(model), _device(device), _dtype(dtype)
    path = DEMO if name == "demo" else Path(name).expanduser()
    if (path / result.MANIFEST).exists():
        manifest = result.read_manifest(path)
        if base is None and not manifest.origin:
            raise BossflowError(f"{name} was straightened from a model made in Python. Use load(folder, base=flow).")
        given = {"dtype": dtype, "preset": preset, "prompts": prompts}
        options: dict[str, Any] = manifest.origin | {k: v for k, v in given.items() if v is not None} | call_arguments
        return result.restore(path, manifest, base or load(device=place, batch_size=batch_size, **options))
    local = path.exists()
    origin = {"model": str(path.resolve()) if local and name != "demo" else name}
    try:
        folder = path if local else _download(name, ["*.json"])
        unet = None if path.is_file() else _unet_kind(folder)
        if (unet or path.is_file()) and (prompts is not None or call_arguments):
            raise BossflowError(f"{name} is no text pipeline, so it takes no {', '.join(call_arguments) or 'prompts'}.")
        if path.is_file():
            from bossflow.integrations.rectified_flow import load_checkpoint

            flow = load_checkpoint(path, preset, place, kind)
            origin["preset"] = str(preset)
        elif unet:
            if not local:
                _download(name, ["*diffusion_pytorch_model.safetensors"])
                if not any(folder.glob("**/*.safetensors")):
                    _download(name, ["*diffusion_pytorch_model.bin"])
            flow = load_unet(folder, name, unet, place, kind)
        else:
            from bossflow.integrations.diffusers.pipeline import load_pipeline

            flow = load_pipeline(str(path) if local else name, place, kind, prompts, call_arguments)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise BossflowError(f"Cannot open the model {name}: {brief(error)}") from error
    size = flow.batch_size if batch_size is None else batch_size_for(flow.shape, batch_size)
    return replace(
        flow, name=name, revision=None if local else folder.name, batch_size=size, origin=flow.origin | origin
    )
