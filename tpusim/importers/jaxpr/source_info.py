"""Finds the line of the user's JAX code that an equation or an exception comes from."""

import os
import traceback
from functools import cache
from pathlib import Path

from jax.extend.core import JaxprEqn

from tpusim.importers.jaxpr.jax_internals import is_user_filename
from tpusim.ir import Source

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"


@cache
def _is_user_file(path: str) -> bool:
    """The kernels that ship with JAX count as the user's."""
    return is_user_filename(path) and not path.startswith(_PACKAGE)


def source_of(equation: JaxprEqn, caller: Source | None) -> Source | None:
    """An equation within one of JAX's own functions has the line of its caller."""
    info = equation.source_info
    scope = "/".join(filter(None, (caller and caller.scope, str(info.name_stack))))
    frames = zip(*info.traceback.raw_frames(), strict=True) if info.traceback else ()
    for code, offset in frames:
        if _is_user_file(code.co_filename):
            return Source(code.co_filename, info.traceback.code_addr2line(code, offset), scope)
    return caller and caller._replace(scope=scope)


def raised_at(error: Exception) -> Source | None:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [Source(frame.f_code.co_filename, line) for frame, line in frames]
    return next((line for line in reversed(lines) if _is_user_file(line.path)), None)
