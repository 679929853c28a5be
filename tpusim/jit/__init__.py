"""How tpusim uses Numba: three decorators, with one set of options and a disk cache.

Importing this package imports Numba, which is slow, so nothing that `--help` needs may import it.
"""

from collections.abc import Callable
from typing import NoReturn, SupportsInt, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable

from tpusim.errors import Error
from tpusim.jit.cache_key import cache_folder
from tpusim.jit.intrinsics import Pointer, llvm, pointer
from tpusim.jit.numba_internals import ENTRY_OPTIONS, HELPER_OPTIONS, enable_cache

__all__ = ["Pointer", "inlined", "jit", "jitable", "llvm", "pointer", "wide"]

Function = TypeVar("Function", bound=Callable[..., object])

# A helper is compiled again for each integer type that it is called with. This makes them one type.
wide = cast(Callable[[SupportsInt], int], np.int64)


def jit(function: Function) -> Function:
    """Compile an entry point: called from Python, cached on disk, run without the GIL."""
    if numba.config.DISABLE_JIT:  # jitted code uses raw pointers, so it cannot run as Python
        return cast(Function, _needs_jit)
    compiled = numba.njit(nogil=True, **ENTRY_OPTIONS)(function)
    if folder := cache_folder(function.__module__):
        enable_cache(compiled, folder)
    return cast(Function, compiled)


def jitable(function: Function) -> Function:
    """Let jitted code call `function`, never inlined. Called from Python, it stays Python."""
    return cast(Function, register_jitable(forceinline=False, **HELPER_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Like `jitable`, for a few lines in a hot loop."""
    return cast(Function, register_jitable(forceinline=True, **HELPER_OPTIONS)(function))


def _needs_jit(*_: object) -> NoReturn:
    raise Error(
        "tpusim needs Numba's JIT compiler, which NUMBA_DISABLE_JIT has turned off; unset that "
        "variable, or set it to 0"
    )
