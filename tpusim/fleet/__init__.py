"""Many jobs and their faults: goodput and placement. Event-level, not clocked."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpusim.fleet.faults.goodput import goodput
    from tpusim.fleet.faults.goodput_result import Goodput
    from tpusim.fleet.placement import Job, Node, Placement, place
    from tpusim.fleet.sweeps import Sweep, sweep

__all__ = ["Goodput", "Job", "Node", "Placement", "Sweep", "goodput", "place", "sweep"]

# Names are imported on first use, so that each simulation loads only what it needs.
_HOMES = {
    "faults.goodput_result": ("Goodput",),
    "faults.goodput": ("goodput",),
    "placement": ("Job", "Node", "Placement", "place"),
    "sweeps": ("Sweep", "sweep"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"tpusim.fleet.{module}"), name)
    raise AttributeError(f"module 'tpusim.fleet' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
