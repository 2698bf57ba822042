"""Getting v(x, σ) out of any pipeline, without a copy of its loop.

A shallow copy of the pipeline is called with x as its latents and a scheduler of one step at σ. That scheduler leaves
the call, by an exception, as soon as it is handed the guided prediction. So no model call is wasted, and the user's
own pipeline is never touched.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from bossflow.convention import Convention
from bossflow.errors import BossflowError
from bossflow.flow import evaluating


class _Done(BaseException):  # no pipeline's `except Exception` may swallow it
    def __init__(self, value: Any):
        self.value = value


def leave(value: Any = None) -> NoReturn:
    raise _Done(value)


class Tap:
    """A scheduler with one timestep. It hands `on_step` the prediction and the latents."""

    order = 1
    init_noise_sigma = 1.0

    def __init__(self, convention: Convention, sigma: Tensor, on_step: Callable[[Tensor, Tensor], Tensor]):
        self.config = type("Config", (dict,), {"num_train_timesteps": len(convention.betas) or convention.timesteps})()
        self.sigmas = sigma.detach().reshape(1).float()
        self.timesteps, self.on_step = convention.timestep(sigma.reshape(1).float()), on_step

    def set_timesteps(
        self, num_inference_steps: Any = None, device: Any = None, sigmas: Any = None, mu: Any = None
    ) -> None:
        self.timesteps = self.timesteps.to(device)

    def set_begin_index(self, begin_index: int = 0) -> None:
        pass

    def scale_model_input(self, sample: Tensor, timestep: Tensor) -> Tensor:
        return sample

    def step(self, model_output: Tensor, timestep: Tensor, sample: Tensor, return_dict: bool = False) -> tuple[Tensor]:
        return (self.on_step(model_output, sample),)


def replaying(network: nn.ModuleDict) -> nn.ModuleDict:
    """Stand-ins that call each network once, and then repeat its output. For runs that discard the prediction."""

    def stand_in(part: nn.Module) -> nn.Module:
        twin, outputs = copy.copy(part), list[Any]()

        def replay(*args: Any, **kwargs: Any) -> Any:
            outputs[:] = outputs or [part(*args, **kwargs)]
            return outputs[0]

        vars(twin).update(forward=replay, _forward_hooks={}, _forward_pre_hooks={})
        return twin

    return nn.ModuleDict({name: stand_in(part) for name, part in network.items()})


def _layout(value: Any) -> Any:
    """Encodings can be joined into a batch if their layouts are equal."""
    if isinstance(value, tuple):
        return tuple(map(_layout, value))
    return value.shape if isinstance(value, Tensor) else type(value)


def _joined(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, tuple):
        return tuple(_joined(list(column)) for column in zip(*values, strict=True))
    if isinstance(first, list):
        return [item for value in values for item in value]
    # A tensor without a batch axis, such as Flux's token positions, is the same for every prompt.
    return torch.cat(values) if isinstance(first, Tensor) and len(first) == 1 else first


class Steering:
    """A pipeline with fixed call arguments. Each prompt is encoded once, on first use."""

    def __init__(self, pipe: Any, arguments: dict[str, Any], convention: Convention):
        self.pipe, self.arguments, self.convention = pipe, arguments, convention
        self.encodings: dict[str, tuple] = {}

    def _call(self, prompts: Sequence[str], replaced: dict[str, Any], **extra: Any) -> Any:
        twin = copy.copy(self.pipe)
        vars(twin).update(replaced, _progress_bar_config={"disable": True}, maybe_free_model_hooks=lambda: None)
        arguments = {"output_type": "latent", "num_inference_steps": 1, **self.arguments, **extra}
        for name, value in arguments.items():
            if isinstance(value, str) and "prompt" in name:
                arguments[name] = [value] * len(prompts)
        try:
            # Unwrapping drops the pipeline's no_grad, so that gradients can flow.
            return inspect.unwrap(type(twin).__call__)(twin, prompt=list(prompts), **arguments)
        except _Done as done:
            return done.value

    @torch.no_grad()
    def encode(self, prompts: Sequence[str]) -> None:
        """Keep what `encode_prompt` returns in a real call, which stops before any denoising."""
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self.encodings]
        if new:
            self.pipe.maybe_free_model_hooks()  # with offloading, make room for the text encoders
        for prompt in new:
            results: list[Any] = []

            def keep(*args: Any, results: list[Any] = results, **kwargs: Any) -> Any:
                results.append(self.pipe.encode_prompt(*args, **kwargs))
                return results[-1]

            tap = Tap(self.convention, torch.tensor(0.5), lambda *_: leave())
            vars(tap)["set_timesteps"] = lambda *_, sigmas=None, **__: leave()
            self._call([prompt], {"scheduler": tap, "encode_prompt": keep})
            if not results:
                raise BossflowError(f"{type(self.pipe).__name__} does not encode its prompt before it sets its steps.")
            self.encodings[prompt] = tuple(results)

    def run(self, prompts: Sequence[str], scheduler: Any, network: nn.ModuleDict | None = None, **extra: Any) -> Any:
        """The pipeline's output, or the value that `scheduler` left the call with."""
        self.encode(prompts)
        results = iter(_joined([self.encodings[prompt] for prompt in prompts]))
        replaced = {"scheduler": scheduler, "encode_prompt": lambda *_, **__: next(results), **(network or {})}
        with evaluating(network):
            return self._call(prompts, replaced, **extra)

    def predict(self, dtype: torch.dtype, network: nn.ModuleDict, x: Tensor, sigma: Tensor, prompts: Any) -> Tensor:
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise BossflowError("A pipeline's conditions are prompts: give a list of strings.")
        self.encode(prompts)
        groups = defaultdict(list)
        for row, (prompt, time) in enumerate(zip(prompts, sigma.tolist(), strict=True)):
            groups[time, _layout(self.encodings[prompt])].append(row)
        output = torch.empty_like(x)
        for rows in groups.values():
            tap = Tap(self.convention, sigma[rows[0]], lambda prediction, _: leave(prediction))
            output[rows] = self.run([prompts[row] for row in rows], tap, network, latents=x[rows].to(dtype)).to(x)
        return output
