"""Run a TPU kernel with no TPU, and get the bits, the cycles, and why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tpusim.errors import Error

if TYPE_CHECKING:
    from tpusim.api.arrays import record_array
    from tpusim.api.comparing import compare_dtypes
    from tpusim.api.compiling import compile
    from tpusim.api.debugging import Debugger, debug
    from tpusim.api.result import Result
    from tpusim.api.running import run
    from tpusim.api.topologies import run_topology
    from tpusim.api.tuning import Trial, Tuning, tune
    from tpusim.api.validating import Validation, validate
    from tpusim.chips import Chip, chip
    from tpusim.frontends.jaxpr import from_jax
    from tpusim.frontends.programs import load
    from tpusim.ir.types import Shape
    from tpusim.numerics.casts import cast

__version__ = "0.1.0"
__all__ = [
    "Chip",
    "Debugger",
    "Error",
    "Result",
    "Shape",
    "Trial",
    "Tuning",
    "Validation",
    "cast",
    "chip",
    "compare_dtypes",
    "compile",
    "debug",
    "from_jax",
    "load",
    "record_array",
    "run",
    "run_topology",
    "tune",
    "validate",
]

# Names are imported on first use, because Numba takes a second to load.
_HOMES = {
    "api.arrays": ("record_array",),
    "api.comparing": ("compare_dtypes",),
    "api.debugging": ("Debugger", "debug"),
    "api.result": ("Result",),
    "api.running": ("run",),
    "api.compiling": ("compile",),
    "api.topologies": ("run_topology",),
    "api.tuning": ("Trial", "Tuning", "tune"),
    "api.validating": ("Validation", "validate"),
    "chips": ("Chip", "chip"),
    "frontends.jaxpr": ("from_jax",),
    "frontends.programs": ("load",),
    "ir.types": ("Shape",),
    "numerics.casts": ("cast",),
}
_PACKAGES = ("fleet", "kernels", "lang", "mxu", "nn", "pod", "sparsecore")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"tpusim.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"tpusim.{module}"), name)
    raise AttributeError(f"module 'tpusim' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
