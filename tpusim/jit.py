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
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from types import CodeType
from typing import Any, ClassVar, NoReturn, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core.caching import IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic, register_jitable

from tpusim.errors import Error

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parent
_IMPORT = re.compile(r"^from (tpusim[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
# Jitted code never allocates, so it can skip reference counts, which are atomic and slow.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_CHECKSUM_BYTES = hashlib.sha256().digest_size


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


class _CheckedFiles(IndexDataCacheFile):  # type: ignore[misc]
    """A function's cache files, each of which ends in a checksum. A damaged one is a miss.

    Numba would raise on a file that is cut off, and run the machine code in one that is garbled.
    """

    def load(self, key: Any) -> Any:
        # A new index numbers the data files afresh, so one of them may hold another signature.
        stored_key, data = super().load(key) or (None, None)
        return data if stored_key == key else None

    def save(self, key: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk costs the next run a compilation, and no more
            super().save(key, (key, data))

    def _load_index(self) -> Any:
        return super()._load_index() if _is_intact(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _is_intact(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[BytesIO]:
        yield (content := BytesIO())
        with super()._open_for_write(path) as file:
            file.write(content.getvalue() + _checksum(path, content.getvalue()))


def _checksum(path: str, content: bytes) -> bytes:
    return hashlib.sha256(Path(path).name.encode() + content).digest()


def _is_intact(path: str) -> bool:
    try:
        stored = Path(path).read_bytes()
    except OSError:
        return False
    return stored[-_CHECKSUM_BYTES:] == _checksum(path, stored[:-_CHECKSUM_BYTES])


def _needs_jit(*_: Any) -> NoReturn:
    raise Error(
        "tpusim needs Numba's JIT compiler, which NUMBA_DISABLE_JIT has turned off; unset that "
        "variable, or set it to 0"
    )


@cache
def _announce() -> None:
    logging.getLogger("tpusim").warning(
        "tpusim: compiling the simulator with Numba, for about 30 seconds; later runs reuse it"
    )


_ENTRY_OPTIONS = {**_OPTIONS, "pipeline_class": _EntryCompiler, "no_cfunc_wrapper": True}
_HELPER_OPTIONS = {**_OPTIONS, "pipeline_class": _HelperCompiler, "no_cfunc_wrapper": True}


def jit(function: Function) -> Function:
    """Compile an entry point: called from Python, cached on disk, run without the GIL."""
    if numba.config.DISABLE_JIT:  # jitted code uses raw pointers, so it cannot run as Python
        return cast(Function, _needs_jit)
    folder = _cache_folder(function.__module__)
    previous = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = folder or previous
    try:
        compiled = numba.njit(cache=bool(folder), nogil=True, **_ENTRY_OPTIONS)(function)
    finally:
        numba.config.CACHE_DIR = previous
    if folder:
        compiled._cache._cache_file.__class__ = _CheckedFiles  # Numba has no hook for this
    return cast(Function, compiled)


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
