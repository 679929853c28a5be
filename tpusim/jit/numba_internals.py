"""Every use of Numba's private API, mostly to shorten the first run's compilation.

Numba may rename any of this in a minor release, and an override that is never called fails
silently. So tests/jit shows that each takes effect. Run those tests on a new release before raising
the bound in pyproject.toml.
"""

import gc
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from types import CodeType, FunctionType
from typing import ClassVar

from llvmlite import binding as llvm_binding
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext as Context
from numba.core.caching import IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_machinery import PassManager
from numba.core.dispatcher import Dispatcher
from numba.core.typing import BaseContext as TypingContext
from numba.core.typing import Signature

__all__ = ["Context", "Signature", "cgutils"]  # for the modules that emit LLVM code

TypedValue = tuple[ir.Value, types.Type]

# Numba's passes for whole-array arithmetic, and for inner functions.
_ARRAY_PASSES = frozenset({"nopython_rewrites", "inline_overloads"})
_CLOSURE_PASS = "inline_closure_likes"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Keeps a helper as plain LLVM code, for the entry points that link it to optimise.

    Numba would optimise it and make machine code at each level of nesting, which more than doubles
    the first run's wait.
    """

    _final_module: llvm_binding.ModuleRef

    def add_ir_module(self, module: ir.Module) -> None:
        # LLVM would copy a small loop into each caller, and vectorise every copy.
        for function in module.functions:
            is_own = not function.is_declaration and function.linkage in ("", "external")
            if is_own and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        # Numba is about to make machine code, which LLVM skips for this linkage.
        whole, self._final_module = self._final_module, self._final_module.clone()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_final_module()
        self._final_module = whole


class _LeanCompiler(Compiler):  # type: ignore[misc]
    """Leaves out the passes that would find nothing to do, but be slow to find it."""

    def define_pipelines(self) -> list[PassManager]:
        needless = set(_ARRAY_PASSES)
        if not any(isinstance(x, CodeType) for x in self.state.func_id.code.co_consts):
            needless.add(_CLOSURE_PASS)
        pipelines: list[PassManager] = super().define_pipelines()
        for pipeline in pipelines:
            pipeline.passes = [x for x in pipeline.passes if x[0].name() not in needless]
            pipeline.finalize()
        return pipelines


class _HelperCompiler(_LeanCompiler):
    # Numba would compile a helper again for each set of options that a caller has.
    _compiled: ClassVar[dict[tuple[FunctionType, tuple[types.Type, ...]], CompileResult]] = {}

    def compile_extra(self, function: FunctionType) -> CompileResult:
        key = function, tuple(self.state.args)
        if key not in self._compiled:
            codegen = self.state.targetctx.codegen()
            self.state.library = _HelperLibrary(codegen, function.__qualname__)
            self._compiled[key] = super().compile_extra(function)
        return self._compiled[key]._replace(metadata={})  # where each caller notes its timings


class _EntryCompiler(_LeanCompiler):
    def compile_extra(self, function: FunctionType) -> CompileResult:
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

    def load(self, key: object) -> object:
        # A new index numbers the data files afresh, so one of them may hold another signature.
        stored_key, data = super().load(key) or (None, None)
        return data if stored_key == key else None

    def save(self, key: object, data: object) -> None:
        with suppress(OSError):  # a full disk costs the next run a compilation, and no more
            super().save(key, (key, data))

    def _load_index(self) -> object:
        return super()._load_index() if _is_intact(self._index_path) else {}

    def _load_data(self, name: str) -> object:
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


@cache
def _announce() -> None:
    logging.getLogger("tpusim").warning(
        "tpusim: compiling the simulator with Numba, which takes a while; later runs reuse it"
    )


# Jitted code never allocates, so it can skip reference counts (`_nrt`), which are atomic and slow.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
ENTRY_OPTIONS = {**_OPTIONS, "pipeline_class": _EntryCompiler}
HELPER_OPTIONS = {**_OPTIONS, "pipeline_class": _HelperCompiler}


def enable_cache(function: Dispatcher, folder: str) -> None:
    """Keep an entry point's machine code under `folder`, in checked files."""
    previous, config.CACHE_DIR = config.CACHE_DIR, folder
    try:
        function.enable_caching()
    finally:
        config.CACHE_DIR = previous
    # Numba has no hook for this.
    function._cache._cache_file.__class__ = _CheckedFiles  # type: ignore[attr-defined]


def cpu_features() -> str:
    """The features that Numba compiles for and keys its cache on, such as `+avx,-avx512f`."""
    return str(get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES)


def emit_call(
    context: Context, builder: ir.IRBuilder, callee: Callable[..., object], *args: TypedValue
) -> TypedValue:
    """From an intrinsic, call any function that jitted code can."""
    kind, signature = _resolve(context.typing_context, callee, tuple(t for _, t in args))
    values = [context.cast(builder, *arg, to) for arg, to in zip(args, signature.args, strict=True)]
    return context.get_function(kind, signature)(builder, values), signature.return_type


@cache  # or Numba would compile the callee again for each caller's set of options
def _resolve(
    context: TypingContext, callee: Callable[..., object], operands: tuple[types.Type, ...]
) -> tuple[types.Type, Signature]:
    kind = context.resolve_value_type(callee)
    return kind, kind.get_call_type(context, operands, {})
