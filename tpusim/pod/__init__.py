"""Many chips on a torus: collectives, sharded programs and plans. Event-level, not clocked."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpusim.pod.ici.collectives import Collective, collective
    from tpusim.pod.planner.plan_search import plan, step
    from tpusim.pod.planner.step_result import Plan, Step
    from tpusim.pod.spmd.constraints import constrain, per_chip, pipeline
    from tpusim.pod.spmd.sharded_result import Comparison, Run
    from tpusim.pod.spmd.sharded_run import run
    from tpusim.pod.spmd.sharded_validation import validate

__all__ = [
    "Collective",
    "Comparison",
    "Plan",
    "Run",
    "Step",
    "collective",
    "constrain",
    "per_chip",
    "pipeline",
    "plan",
    "run",
    "step",
    "validate",
]

# Names are imported on first use, so that a collective does not wait for the compiler to load.
_HOMES = {
    "ici.collectives": ("Collective", "collective"),
    "planner.step_result": ("Plan", "Step"),
    "planner.plan_search": ("plan", "step"),
    "spmd.constraints": ("constrain", "per_chip", "pipeline"),
    "spmd.sharded_result": ("Comparison", "Run"),
    "spmd.sharded_run": ("run",),
    "spmd.sharded_validation": ("validate",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"tpusim.pod.{module}"), name)
    raise AttributeError(f"module 'tpusim.pod' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
