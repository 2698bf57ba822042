"""The Inception network of FID and KID (Szegedy et al., 2015), run from a file of weights alone.

It reads the file that pytorch-fid and torch-fidelity use. Those libraries need torchvision, which ties users to
one build of PyTorch, and a TorchScript copy would be code from a checkpoint.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from bossflow.errors import BossflowError
from bossflow.files import PathLike, read_tensors

# A block is branches side by side, a branch is layers in a row, and "a+b" is two layers side by side.
# "/2" has stride 2, and neither it nor "!" is padded.
_A = "1x1 | 5x5_1 5x5_2 | 3x3dbl_1 3x3dbl_2 3x3dbl_3 | avg _pool"
_B = "3x3/2 | 3x3dbl_1 3x3dbl_2 3x3dbl_3/2 | max/2"
_C = "1x1 | 7x7_1 7x7_2 7x7_3 | 7x7dbl_1 7x7dbl_2 7x7dbl_3 7x7dbl_4 7x7dbl_5 | avg _pool"
_D = "3x3_1 3x3_2/2 | 7x7x3_1 7x7x3_2 7x7x3_3 7x7x3_4/2 | max/2"
_E = "1x1 | 3x3_1 3x3_2a+3x3_2b | 3x3dbl_1 3x3dbl_2 3x3dbl_3a+3x3dbl_3b | avg _pool"
_MIXED = {"5b 5c 5d": _A, "6a": _B, "6b 6c 6d 6e": _C, "7a": _D, "7b": _E, "7c": _E.replace("avg", "max")}
BLOCKS = {"Conv2d_": "1a_3x3/2 2a_3x3! 2b_3x3 max/2 3b_1x1 4a_3x3! max/2"} | {
    f"Mixed_{name}.branch": block for names, block in _MIXED.items() for name in names.split()
}


@dataclass(frozen=True)
class Inception:
    kernels: dict[str, tuple[Tensor, Tensor]]

    def __call__(self, images: Tensor) -> Tensor:
        """Features (batch, 2048) of images (batch, 3, height, width) in [0, 1]."""
        x = functional.interpolate(images, (299, 299), mode="bilinear") * 2 - 1
        x = x.contiguous(memory_format=torch.channels_last)
        for prefix, block in BLOCKS.items():
            x = torch.cat([self._branch(x, prefix, branch) for branch in block.split("|")], 1)
        return x.float().mean((2, 3))

    def _branch(self, x: Tensor, prefix: str, branch: str) -> Tensor:
        for layers in branch.split():
            x = torch.cat([self._layer(x, prefix, layer) for layer in layers.split("+")], 1)
        return x

    def _layer(self, x: Tensor, prefix: str, layer: str) -> Tensor:
        name = layer.removesuffix("/2").removesuffix("!")
        stride, padded = 1 + layer.endswith("/2"), int(name == layer)
        if name == "max":
            return functional.max_pool2d(x, 3, stride, padded)
        if name == "avg":
            return functional.avg_pool2d(x, 3, stride, padded, count_include_pad=False)
        weight, bias = self.kernels[prefix + name]
        return functional.conv2d(x, weight, bias, stride, [n // 2 * padded for n in weight.shape[2:]]).relu_()


def load_inception(path: PathLike, device: torch.device) -> Inception:
    try:
        safe = Path(path).suffix.lower() == ".safetensors"
        state = read_tensors(path) if safe else torch.load(path, map_location="cpu", weights_only=True)
        kernels = {}
        for name in (key.removesuffix(".conv.weight") for key in state if key.endswith(".conv.weight")):
            mean, variance, scale, shift = (
                state[f"{name}.bn.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
            )
            weight, bias = fuse_conv_bn_weights(state[f"{name}.conv.weight"], None, mean, variance, 1e-3, scale, shift)
            kernels[name] = weight.detach().to(device, memory_format=torch.channels_last), bias.detach().to(device)
        network = Inception(kernels)
        network(torch.zeros(1, 3, 8, 8, device=device))
    except Exception as error:  # a wrong or damaged file raises almost anything
        raise BossflowError(
            f"{path} is not a file of Inception weights. Name pytorch-fid's pt_inception-2015-12-05 file; "
            "a TorchScript file holds code, so it is not opened."
        ) from error
    return network
