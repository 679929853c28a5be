"""The name by which a user knows a program, which is the title of its reports."""

import inspect
from functools import partial
from pathlib import Path

_WHOLE_MODULE = ("apply", "__call__", "forward")  # methods that stand for their object
_LAUNCHERS = ("tpusim.lang.", "tpusim.emulator.", "jax._src.pallas.")
_MAX_WRAPPERS = 64


def title_of(fn: object) -> str:
    """Its function's name or its module's class, through `partial`, `jit` and other wrappers.

    It is empty for a kernel that is run as it is, whose own name serves.
    """
    for _ in range(_MAX_WRAPPERS):
        if inspect.ismethod(fn):
            owner, method = type(fn.__self__).__name__, getattr(fn, "__name__", "__call__")
            return owner if method in _WHOLE_MODULE else f"{owner}.{method}"
        if (inner := _wrapped(fn)) is None or _is_renamed(fn, inner):
            break
        fn = inner
    if _only_launches_a_kernel(fn):
        return ""
    name = getattr(fn, "__name__", None) or (_is_ours(fn) and getattr(fn, "name", None))
    if name == "<lambda>" and inspect.isfunction(fn):
        return f"lambda ({Path(fn.__code__.co_filename).name}:{fn.__code__.co_firstlineno})"
    return name if isinstance(name, str) else type(fn).__name__


def _wrapped(fn: object) -> object:
    holds_func = isinstance(fn, partial) or _is_ours(fn)
    return (holds_func and getattr(fn, "func", None)) or getattr(fn, "__wrapped__", None)


def _only_launches_a_kernel(fn: object) -> bool:
    module = fn.__globals__.get("__name__", "") if inspect.isfunction(fn) else ""
    return bool(module.startswith(_LAUNCHERS))


def _is_ours(fn: object) -> bool:
    return type(fn).__module__.startswith("tpusim.")


def _is_renamed(wrapper: object, inner: object) -> bool:
    """Whether someone gave it a name other than its own code's, and than that of what it wraps."""
    name = getattr(wrapper, "__name__", None)
    own = wrapper.__code__.co_name if inspect.isfunction(wrapper) else None
    usual = own, getattr(inner, "__name__", type(inner).__name__)
    is_given = isinstance(name, str) and not name.startswith("<") and name not in usual
    return is_given and not hasattr(wrapper, "func")
