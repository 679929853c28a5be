"""Many chips on a torus: collectives, sharded programs and plans. Event-level, not clocked."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpusim.pod.ici.collectives import Collective, collective
    from tpusim.pod.planning.result import Plan, Step
    from tpusim.pod.planning.search import plan, step
    from tpusim.pod.spmd.marks import constrain, per_chip, pipeline
    from tpusim.pod.spmd.result import Comparison, Run
    from tpusim.pod.spmd.running import run
    from tpusim.pod.spmd.validating import validate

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
    "planning.result": ("Plan", "Step"),
    "planning.search": ("plan", "step"),
    "spmd.marks": ("constrain", "per_chip", "pipeline"),
    "spmd.result": ("Comparison", "Run"),
    "spmd.running": ("run",),
    "spmd.validating": ("validate",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"tpusim.pod.{module}"), name)
    raise AttributeError(f"module 'tpusim.pod' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
