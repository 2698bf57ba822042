"""The one stepper: it runs any plan for sampling, fitting, training, diffusers and ComfyUI."""

import torch
from torch import Tensor

from bossflow.bands import basis_for
from bossflow.plan import Plan


class Stepper:
    """Hand `step` the velocity at each state, and it returns the next state.

    The state is float32 or wider, and no step waits for the device. A `table` (K, bands, K+1) stands in for the
    plan's weights, and gradients reach it.
    """

    def __init__(self, plan: Plan, x: Tensor, patches: tuple[int, int] | None = None, table: Tensor | None = None):
        self.dtype = torch.promote_types(x.dtype, torch.float32)
        self.basis = basis_for(plan.bands, x.shape[1:], patches, x.device, self.dtype)
        weights = plan.table if table is None else table
        # Stepping by the change of each row leaves Euler one term a step, and lets old velocities go.
        start = torch.eye(1, plan.steps + 1).to(weights).expand_as(weights[:1])
        changes = weights.diff(dim=0, prepend=start)
        used = (changes != 0).any(1) if table is None else torch.ones(plan.steps, plan.steps + 1, dtype=torch.bool)
        self.terms = [[j for j in range(k + 2) if row[j]] for k, row in enumerate(used.tolist())]
        self.last_use = {j: k for k, terms in enumerate(self.terms) for j in terms}
        self.changes = changes.to(self.dtype).to(x.device, non_blocking=x.is_cuda)
        self.spectrum = self.basis.split(x.to(self.dtype, copy=True))
        self.history = {0: self.spectrum}
        self.index = 0

    def step(self, velocity: Tensor) -> Tensor:
        k = self.index
        self.history[k + 1] = self.basis.split(velocity.to(self.dtype))
        spectrum = self.spectrum.clone()
        for j in self.terms[k]:
            spectrum.addcmul_(self.history[j], self.basis.spread(self.changes[k, :, j]))
        self.history = {j: term for j, term in self.history.items() if self.last_use.get(j, -1) > k}
        self.spectrum, self.index = spectrum, k + 1
        return self.basis.merge(spectrum)
