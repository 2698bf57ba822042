"""Sample a flow or diffusion model in a few steps."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bossflow.errors import BossflowError as BossflowError
    from bossflow.evaluation import evaluate as evaluate
    from bossflow.flow import Flow as Flow
    from bossflow.flow import from_callable as from_callable
    from bossflow.integrations.diffusers.pipeline import from_pipeline as from_pipeline
    from bossflow.integrations.diffusers.scheduler import apply as apply
    from bossflow.integrations.diffusers.scheduler import remove as remove
    from bossflow.loading import load as load
    from bossflow.plan import Plan as Plan
    from bossflow.plan import load_plan as load_plan
    from bossflow.sampling import sample as sample
    from bossflow.searching import search as search
    from bossflow.straightening import straighten as straighten

# Names are imported on first use, so that `import bossflow` and `bossflow --help` do not wait for PyTorch.
_HOMES = {
    "BossflowError": "errors",
    "Flow": "flow",
    "Plan": "plan",
    "apply": "integrations.diffusers.scheduler",
    "evaluate": "evaluation",
    "from_callable": "flow",
    "from_pipeline": "integrations.diffusers.pipeline",
    "load": "loading",
    "load_plan": "plan",
    "remove": "integrations.diffusers.scheduler",
    "sample": "sampling",
    "search": "searching",
    "straighten": "straightening",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bossflow' has no attribute {name!r}")
    return getattr(importlib.import_module(f"bossflow.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
