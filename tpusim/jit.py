"""How tpusim uses Numba: one set of options, and a disk cache that follows the source.

Importing this module imports Numba, which is slow, so nothing that `--help` needs may import it.
"""

import gc
import hashlib
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, ClassVar, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parent
_IMPORT = re.compile(r"^from (tpusim[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
# Jitted code never allocates, so it can skip reference counts, which are atomic and slow.
_OPTIONS = {"error_model": "numpy", "_nrt": False}


# A helper is compiled again for each integer type that it is called with. This makes them one type.
wide: Callable[[Any], int] = cast(Any, np.int64)


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Keeps a helper as plain LLVM code, for the entry points that link it to optimise.

    Numba would optimise it and make machine code at each level of nesting, which more than doubles
    the first run's wait. Were these hooks renamed, that would come back, and nothing would break.
    """

    _final_module: Any

    def add_ir_module(self, module: Any) -> None:
        # LLVM would copy a small loop into each caller, and vectorise every copy.
        for function in module.functions:
            is_own = not function.is_declaration and function.linkage in ("", "external")
            if is_own and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        whole, self._final_module = self._final_module, self._final_module.clone()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_final_module()
        self._final_module = whole


class _LeanCompiler(Compiler):  # type: ignore[misc]
    """Leaves out the passes that would find nothing to do, but be slow to find it."""

    def define_pipelines(self) -> Any:
        needless = {"nopython_rewrites", "inline_overloads"}  # for whole-array arithmetic
        if not any(isinstance(x, CodeType) for x in self.state.func_id.code.co_consts):
            needless.add("inline_closure_likes")
        pipelines = super().define_pipelines()
        for pipeline in pipelines:
            pipeline.passes = [x for x in pipeline.passes if x[0].name() not in needless]
            pipeline.finalize()
        return pipelines


class _HelperCompiler(_LeanCompiler):
    # Numba would compile a helper again for each set of options that a caller has.
    _compiled: ClassVar[dict[Any, Any]] = {}

    def compile_extra(self, function: Any) -> Any:
        key = function, tuple(self.state.args)
        if key not in self._compiled:
            codegen = self.state.targetctx.codegen()
            self.state.library = _HelperLibrary(codegen, function.__qualname__)
            self._compiled[key] = super().compile_extra(function)
        return self._compiled[key]._replace(metadata={})  # where each caller notes its timings


class _EntryCompiler(_LeanCompiler):
    def compile_extra(self, function: Any) -> Any:
        _announce()
        collects = gc.isenabled()
        gc.disable()  # collections find little here, and take a tenth of the time
        try:
            return super().compile_extra(function)
        finally:
            if collects:
                gc.enable()


@cache
def _announce() -> None:
    logging.getLogger("tpusim").warning(
        "tpusim: compiling the simulator with Numba, for about 30 seconds; later runs reuse it"
    )


_ENTRY_OPTIONS = {**_OPTIONS, "pipeline_class": _EntryCompiler, "no_cfunc_wrapper": True}
_HELPER_OPTIONS = {**_OPTIONS, "pipeline_class": _HelperCompiler, "no_cfunc_wrapper": True}


def jit(function: Function) -> Function:
    """Compile an entry point: called from Python, cached on disk, run without the GIL."""
    folder = _cache_folder(function.__module__)
    previous = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = folder or previous
    try:
        compiled = numba.njit(cache=bool(folder), nogil=True, **_ENTRY_OPTIONS)
        return cast(Function, compiled(function))
    finally:
        numba.config.CACHE_DIR = previous


def jitable(function: Function) -> Function:
    """Let jitted code call `function`, never inlined. Called from Python, it stays Python."""
    return cast(Function, register_jitable(forceinline=False, **_HELPER_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """Like `jitable`, for a few lines in a hot loop."""
    return cast(Function, register_jitable(forceinline=True, **_HELPER_OPTIONS)(function))


def llvm(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Define a function by the LLVM code that it emits."""
    return cast(Callable[..., Any], intrinsic(typer))


@llvm
def pointer(_: Any, address: Any, scalar_type: Any) -> Any:
    """`pointer(address, np.uint16)[i]` reads or writes raw memory, with no checks."""
    result = types.CPointer(scalar_type.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = context.cast(builder, args[0], signature.args[0], types.intp)
        return builder.inttoptr(wide, context.get_value_type(result))

    return result(address, scalar_type), emit


@cache
def _cache_folder(module: str) -> str:
    """A folder named after the source of `module` and all it imports; empty if none is writable.

    Numba's own check misses edits to callees in other files.
    """
    sources: dict[Path, bytes] = {}
    _gather_sources(Path(sys.modules[module].__file__ or ""), sources)
    digest = hashlib.sha256(b"".join(sources[path] for path in sorted(sources))).hexdigest()
    try:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        root = Path(os.environ.get("NUMBA_CACHE_DIR") or home) / "tpusim"
        folder = root / f"{module}-{digest[:16]}"
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        return ""
    return str(folder)


def _gather_sources(path: Path, sources: dict[Path, bytes]) -> None:
    if path in sources or not path.is_file():
        return
    sources[path], imports = _read_source(path)
    for imported in imports:
        _gather_sources(imported, sources)


@cache
def _read_source(path: Path) -> tuple[bytes, list[Path]]:
    source = path.read_bytes()
    imports = []
    for module, names in _IMPORT.findall(source.decode()):
        base = _PACKAGE.joinpath(*module.split(".")[1:])
        if base.is_dir():
            imports.append(base / "__init__.py")
            imports += [base / f"{name}.py" for name in re.findall(r"\w+", names)]
        else:
            imports.append(base.with_suffix(".py"))
    return source, imports
