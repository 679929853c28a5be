"""Run a TPU kernel with no TPU, and get the bits, the cycles, and why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tpusim.errors import Error

if TYPE_CHECKING:
    from tpusim.chips import Chip, chip
    from tpusim.debugger.array_recorder import record_array
    from tpusim.debugger.debug import Debugger, debug
    from tpusim.importers.jaxpr import from_jax
    from tpusim.importers.program_files import load
    from tpusim.importers.scalesim.run_topology import run_topology
    from tpusim.ir.types import Shape
    from tpusim.numerics.casts import cast
    from tpusim.runtime.compiled import compile
    from tpusim.runtime.result import Result
    from tpusim.runtime.run import run
    from tpusim.tuner.tune import Trial, Tuning, tune
    from tpusim.validator.dtype_comparison import compare_dtypes
    from tpusim.validator.validate import Validation, validate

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
    "debugger.array_recorder": ("record_array",),
    "validator.dtype_comparison": ("compare_dtypes",),
    "debugger.debug": ("Debugger", "debug"),
    "runtime.result": ("Result",),
    "runtime.run": ("run",),
    "runtime.compiled": ("compile",),
    "importers.scalesim.run_topology": ("run_topology",),
    "tuner.tune": ("Trial", "Tuning", "tune"),
    "validator.validate": ("Validation", "validate"),
    "chips": ("Chip", "chip"),
    "importers.jaxpr": ("from_jax",),
    "importers.program_files": ("load",),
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
