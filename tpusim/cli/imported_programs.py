"""Gives a JAX or PyTorch PROGRAM its importer, and random inputs that suit it."""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout, suppress
from functools import partial
from typing import Any
from warnings import catch_warnings

import tpusim
from tpusim.trace.foreign_programs import (
    FRAMEWORKS,
    TORCH,
    Framework,
    WrongImporter,
    framework_of,
    named_frameworks,
    owner_of,
    refuse_model_data,
)

Program = Callable[..., Any]
Trace = Callable[[Program], object]  # raises if the program cannot be traced


def imported_by_type(thing: Any) -> Any:
    """A module, its method or a jitted function says by its class where it is from."""
    refuse_model_data(thing)
    framework = framework_of(owner_of(thing))
    return _imported(thing, framework) if framework and callable(thing) else thing


def imported_by_trial(program: Program, as_numpy: Trace, as_imported: Trace) -> Program:
    """A plain function is NumPy's if it traces as that, or else gets the importer that it needs."""
    loaded = [x for x in FRAMEWORKS if x.packages[0] in sys.modules]
    if not loaded or hasattr(owner_of(program), "for_xla"):
        return program
    if (error := failure(partial(as_numpy, program))) is None:
        return program
    if isinstance(error, WrongImporter):
        return _imported(program, error.framework)
    for candidate in (_imported(program, x) for x in named_frameworks(program)):
        if _lacks_keywords(program) or failure(partial(as_imported, candidate)) is None:
            return candidate
    return program


def failure(attempt: Callable[[], object]) -> Exception | None:
    """What it raises. It prints and warns of nothing, since the run will do so again."""
    try:
        with redirect_stdout(None), catch_warnings(action="ignore"):
            attempt()
    except Exception as error:
        return error
    return None


def parameter_dtype(program: Program) -> str | None:
    """That of a model's first floating parameter."""
    model = owner_of(program)
    model = owner_of(getattr(model, "__wrapped__", None))
    parameters: Iterable[object]
    if (framework := framework_of(model)) is TORCH:
        parameters = getattr(model, "parameters", list)()
    else:
        parameters = sys.modules["jax"].tree.leaves(model) if framework else []
    names = (str(getattr(x, "dtype", "")).removeprefix("torch.") for x in parameters)
    return next((name for name in names if name in ("float32", "bfloat16", "float16")), None)


def _imported(program: Program, framework: Framework) -> Program:
    """Its settings stay outside, where `tune` and advice can change them."""
    importer: Callable[[Program], Program] = getattr(tpusim, framework.importer)
    if isinstance(program, partial) and not program.args:
        return partial(importer(program.func), **program.keywords)
    return importer(program)


def _lacks_keywords(program: Program) -> bool:
    """As a function does whose tile sizes `tune` has yet to choose. It cannot be tried."""
    with suppress(ValueError):
        parameters = inspect.signature(program).parameters.values()
        return any(p.kind is p.KEYWORD_ONLY and p.default is p.empty for p in parameters)
    return False
