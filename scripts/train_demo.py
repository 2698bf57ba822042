"""Train the embedded demo model: class-conditional flow matching on Fashion-MNIST.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando SE, MIT licence).
Get it with `apt-get install dataset-fashion-mnist`. Training takes about 15 minutes on two cores.
"""

import gzip
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import typer
from diffusers import FlowMatchEulerDiscreteScheduler, UNet2DModel
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

DATA = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(folder: Path = DATA) -> tuple[Tensor, Tensor]:
    """Images (60000, 1, 28, 28) in [-1, 1], and their labels."""

    def read(name: str, header: int) -> Tensor:
        return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header))

    images = read("train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    return images / 127.5 - 1, read("train-labels-idx1-ubyte.gz", 8).long()


def train(model: nn.Module, loss: Callable[[], Tensor], updates: int, rate: float = 3e-3) -> nn.Module:
    """Minimise `loss` with Muon on the hidden matrices and AdamW on the rest; return averaged weights."""
    hidden = [p for p in model.parameters() if p.ndim > 1 and min(p.shape[:2]) >= 16]
    rest = [p for p in model.parameters() if all(p is not q for q in hidden)]
    # Muon takes matrices only, so it steps flat views of the convolution kernels.
    views = [p.detach().view(len(p), -1) for p in hidden]
    optimizers = [
        torch.optim.Muon(views, rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, rate, weight_decay=0.0),
    ]
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    for update in range(updates):
        model.zero_grad()
        value = loss()
        value.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for view, weight in zip(views, hidden, strict=True):
            view.grad = None if weight.grad is None else weight.grad.reshape(view.shape)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate * min((update + 1) / 50, 1.0, 2 * (1 - update / updates))
            optimizer.step()
        average.update_parameters(model)
        if update % 100 == 0:
            print(f"{update}/{updates} loss {value.item():.4f}", flush=True)
    return average.module


def main(out: Path = Path("src/bossflow/models/demo"), data: Path = DATA, updates: int = 3000, batch: int = 64) -> None:
    torch.manual_seed(0)
    images, labels = fashion_mnist(data)
    unet = UNet2DModel(
        sample_size=28,
        in_channels=1,
        out_channels=1,
        block_out_channels=(16, 32, 96),
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 3,
        up_block_types=("UpBlock2D",) * 3,
        norm_num_groups=8,
        num_class_embeds=10,
        attention_head_dim=16,
    )

    def loss() -> Tensor:
        rows = torch.randint(len(images), (batch,))
        clean, sigma = images[rows], torch.rand(batch)
        noise = torch.randn_like(clean)
        x = clean.lerp(noise, sigma.view(-1, 1, 1, 1))
        return nn.functional.mse_loss(unet(x, 1000 * sigma, labels[rows]).sample, noise - clean)

    train(unet, loss, updates).half().save_pretrained(out)
    FlowMatchEulerDiscreteScheduler().save_pretrained(out)


if __name__ == "__main__":
    typer.run(main)
