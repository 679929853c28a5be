"""Recognises a program from PyTorch, JAX or ONNX that was given without its importer, and says what
to give instead. It imports none of them: an object can be theirs only if the user has."""

import inspect
import os
import sys
import traceback
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

from tpusim.errors import Error


class Framework(NamedTuple):
    name: str
    importer: str
    packages: tuple[str, ...]  # whose classes it runs; the first is its own


TORCH = Framework("PyTorch", "from_torch", ("torch",))
JAX = Framework("JAX", "from_jax", ("jax", "jaxlib", "flax", "equinox"))
FRAMEWORKS = TORCH, JAX

ONNX_FIX = (
    "convert it with jaxonnxruntime's call_onnx_model, and pass the function that it gives to "
    "tpusim.from_jax (docs/importing.md has the recipe)"
)
TORCH_FIX = (
    "build the module in Python, load the weights into it, and run tpusim.from_torch(module.eval())"
    " or `tpusim run file.py:module`"
)
TORCH_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt")


class WrongImporter(Error):
    def __init__(self, message: str, framework: Framework = JAX) -> None:
        super().__init__(message)
        self.framework = framework


def owner_of(fn: object) -> object:
    """The function, or the object whose method it is, within any partials."""
    while isinstance(fn, partial):
        fn = fn.func
    return fn.__self__ if inspect.ismethod(fn) else fn


def framework_of(thing: object) -> Framework | None:
    """Whose class it is, or is an instance of."""
    return _first_of(_packages_of(thing))


def origin_of(owner: object, framework: Framework) -> tuple[str, str]:
    """The words that say whose it is, and the call that imports it."""
    name = getattr(owner, "__name__", None)  # a jitted function's class would mean nothing
    name, kind = (name, "function") if type(name) is str else (type(owner).__name__, "model")
    return f"{name} is from {framework.name}", f"tpusim.{framework.importer}({kind})"


def _packages_of(thing: object) -> set[str]:
    classes = inspect.getmro(thing if inspect.isclass(thing) else type(thing))
    return {str(each.__module__).partition(".")[0] for each in classes}


def _first_of(packages: Iterable[str]) -> Framework | None:
    found = set(packages)
    return next((x for x in FRAMEWORKS if not found.isdisjoint(x.packages)), None)


def refuse_model_data(thing: object) -> None:
    """Raise if it is a model's file, weights or class, which no importer takes."""
    kind, framework = type(thing).__name__, framework_of(thing)
    if isinstance(thing, str | os.PathLike):
        refuse_model_file(os.fsdecode(thing))
    elif "onnx" in _packages_of(thing) or kind in ("ModelProto", "InferenceSession"):
        raise Error(f"an ONNX model cannot run as it is; {ONNX_FIX}")
    elif isinstance(thing, Mapping) and TORCH in map(framework_of, thing.values()):
        raise Error(f"a state_dict has weights but no code; {TORCH_FIX}")
    elif framework is TORCH and kind == "ExportedProgram":
        raise Error("an ExportedProgram is no function; pass tpusim.from_torch(exported.module())")
    elif framework and inspect.isclass(thing):
        name = thing.__name__
        raise Error(f"{name} is a class; pass a model, as tpusim.{framework.importer}({name}(...))")


def refuse_model_file(path: str) -> None:
    """By its name alone, so that a pickle is never opened."""
    if path.lower().endswith(TORCH_SUFFIXES):
        raise Error(f"{path} is a PyTorch file, whose pickles could run code; {TORCH_FIX}")
    if path.lower().endswith(".onnx"):
        raise Error(f"{path} is an ONNX model; {ONNX_FIX}")


def refuse_foreign_arguments(leaves: Iterable[object], own: Framework | None = None) -> None:
    """Raise for a model, or an array that NumPy cannot read, that is for another importer."""
    for leaf in leaves:
        if (framework := framework_of(leaf)) not in (None, own) and not _converts(leaf):
            assert framework
            raise WrongImporter(
                f"an argument, of type {type(leaf).__name__}, is from {framework.name}, and this "
                f"program cannot take it; for a {framework.name} function, pass "
                f"tpusim.{framework.importer}(function)",
                framework,
            )


def tracing_framework(leaves: Iterable[object]) -> Framework | None:
    """The one whose own traced arrays are among them."""
    traced = (x for x in leaves if framework_of(x) and hasattr(x, "shape") and not _converts(x))
    return next(map(framework_of, traced), None)


def _converts(leaf: object) -> bool:
    try:
        leaf.__array__()  # type: ignore[attr-defined]
    except Exception:
        return False
    return True


def wrong_importer(fn: object, error: Exception, own: Framework | None = None) -> Error | None:
    """What to raise instead, if tracing `fn` failed because it is for another importer."""
    owner = owner_of(fn)
    if (framework := framework_of(owner)) not in (None, own):
        assert framework
        what, call = origin_of(owner, framework)
        return WrongImporter(f"{what}; pass {call} instead", framework)
    frames = traceback.walk_tb(error.__traceback__)
    callers = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
    if own is None and any(name.startswith("tpusim.importers.") for name in callers):
        return None  # a NumPy function called an imported one, whose own error this is
    packages, text = {name.partition(".")[0] for name in callers}, str(error)
    # JAX strips its frames from its errors, and PyTorch's C functions have none.
    packages |= {"jax"} if "tpusim.trace.tracer.Array" in text and "JAX" in text else set()
    packages |= {"torch"} if "torch" in sys.modules and "Tensor" in text else set()
    if own:
        packages -= set(own.packages)
    if not (framework := _first_of(packages)):
        return None
    given = f"{framework.name} was given a value traced for {own.name if own else 'NumPy'}"
    return WrongImporter(f"{given}; pass tpusim.{framework.importer}(function) instead", framework)


def named_frameworks(fn: object) -> list[Framework]:
    """Those whose modules or objects the function's file names."""
    if not inspect.isfunction(owner := owner_of(fn)):
        owner = type(owner).__call__
    packages: set[str] = set()
    for value in list(getattr(owner, "__globals__", {}).values()):
        is_module = inspect.ismodule(value)
        packages |= {value.__name__.partition(".")[0]} if is_module else _packages_of(value)
    return [x for x in FRAMEWORKS if not packages.isdisjoint(x.packages)]
