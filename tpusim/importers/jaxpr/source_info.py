"""Finds the line and the scope of JAX code that an equation or an exception comes from."""

import os
import re
import traceback
from collections.abc import Iterable
from typing import Any

from jax.extend.core import JaxprEqn

from tpusim.ir import Source
from tpusim.ir.builder import active, is_tracing
from tpusim.ir.source_locations import cited_frame, user_source

BACKWARD = "backward"  # ends the scope of an op that computes a gradient

_EINSUM = os.path.join("jax", "_src", "numpy", "einsum.py")  # its scope is its subscripts
_NOISE = ("rematted_computation", "eqx.nn.")  # Equinox's layers have their paths as well
_REPEATED = re.compile(r"(?<![^/])(.+)/\1(?![^/])")


class _InGradient(Source):
    """The equations of a call from here compute a gradient, though their own stacks don't say."""


def source_of(equation: JaxprEqn, caller: Source | None) -> Source | None:
    """An equation's stack ends at the `jit` or the loop around it, and goes on in `caller`."""
    stack = equation.source_info.traceback
    codes, offsets = stack.raw_frames() if stack else ((), ())
    paths = [code.co_filename for code in codes]
    names = equation.source_info.name_stack.stack
    is_backward = isinstance(caller, _InGradient) or "transpose" in _named(names, "Transform")
    own = _named(names, "Scope")
    if own and re.search(",|->", own[-1]) and any(path.endswith(_EINSUM) for path in paths):
        own.pop()
    kind, scope = _InGradient if is_backward else Source, _scope_of(own, caller, is_backward)
    # A kernel cites its own lines, and not the one that launches it.
    in_kernel = is_tracing() and active().in_kernel
    if caller and not in_kernel and not _only_starts_the_run(caller):
        paths.append(caller.path)
    path, at = cited_frame(zip(paths, range(len(paths)), strict=True)) or ("", len(codes))
    if at == len(codes):
        return caller and kind(caller.path, caller.line, scope)
    return kind(path, stack.code_addr2line(codes[at], offsets[at]), scope)


def _only_starts_the_run(caller: Source) -> bool:
    """Such a line is the same for every op, so even a library's says more."""
    running = user_source()
    return running is not None and running[:2] == caller[:2]


def _named(entries: Iterable[Any], kind: str) -> list[str]:
    return [str(entry.name) for entry in entries if type(entry).__name__ == kind]


def _scope_of(own: Iterable[str], caller: Source | None, is_backward: bool) -> str:
    """The named scopes alone, without the `jvp(...)`, `vmap(...)` and so on that JAX adds."""
    names = caller.scope.split("/") if caller and caller.scope else []
    if isinstance(caller, _InGradient):
        names = names[:-1]
    for name in own:
        if names and name.startswith(f"{names[-1]}."):  # Flax, for a method that a module calls
            names[-1] = name
        elif not name.startswith(_NOISE) and not (is_backward and name == "checkpoint"):
            names.append(name)
    if not (is_backward and names):
        return "/".join(names)
    # A custom or rematerialised gradient enters the scopes of its forward pass a second time.
    return "/".join([_REPEATED.sub(r"\1", "/".join(names)), BACKWARD])


def raised_at(error: Exception) -> Source | None:
    frames = [(x.f_code.co_filename, line) for x, line in traceback.walk_tb(error.__traceback__)]
    found = cited_frame(reversed(frames))
    return Source(*found) if found else None
