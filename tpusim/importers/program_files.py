"""Programs from files: StableHLO, as text, bytecode or `jax.export`'s, and tpusim's graph text."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tpusim.errors import Error, format_bytes
from tpusim.host import require_memory
from tpusim.io.text_files import read_text

if TYPE_CHECKING:  # the graph imports Numba, and the command line starts without it
    from tpusim.ir.graph import Region
    from tpusim.ir.types import Shape
    from tpusim.trace.tracer import Array, ArrayLike

MAX_BYTES = 1 << 30
_BYTECODE = b"ML\xefR"
_PICKLES = b"PK\3\4", b"\x80\2\x8a"  # how torch.save's two formats start


@dataclass(frozen=True, eq=False)
class LoadedProgram:
    """A program from a file. It gives one array, or a tuple of any other number."""

    name: str
    input_types: tuple[Shape, ...]
    _trace: Callable[[Sequence[Array]], Sequence[Array]] = field(repr=False)
    for_xla: bool = field(default=False, repr=False)
    _is_per_device: bool = field(default=False, repr=False)  # inputs may be stacked by device

    def __call__(self, *inputs: ArrayLike) -> Any:
        from tpusim.ir.builder import is_tracing
        from tpusim.trace.promotion import as_array

        if not is_tracing():
            raise Error(f"{self.name} only runs on the simulated machine: pass it to tpusim.run")
        arrays = list(map(as_array, inputs))
        self.require_inputs([array.type for array in arrays])
        results = self._trace(arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def require_inputs(self, types: Sequence[Shape]) -> None:
        self.require_count(len(types))
        for number, (given, wanted) in enumerate(zip(types, self.input_types, strict=True), 1):
            is_stack = self._is_per_device and given.ndim and given.shape[1:] == wanted.shape
            if given.format is not wanted.format or not (is_stack or given.shape == wanted.shape):
                fix = (
                    "cast it"
                    if is_stack or given.shape == wanted.shape
                    else "pass one of that shape"
                )
                raise Error(f"input {number} of {self.name} is {wanted}, not {given}; {fix}")

    def require_count(self, count: int) -> None:
        if count != (wanted := len(self.input_types)):
            types = ", ".join([*map(str, self.input_types[:8]), *["..."] * (wanted > 8)])
            takes = f"{wanted} input{'s' * (wanted > 1)} ({types})" if wanted else "no inputs"
            raise Error(f"{self.name} takes {takes}, but got {count}")


def load(path: str | os.PathLike[str]) -> LoadedProgram:
    """The program in a StableHLO file (text, bytecode or `jax.export`'s) or in a `.graph` file.

    Pass it to `run`, `compile` or the like, with arrays or shapes that match its `input_types`.
    """
    from tpusim.trace.foreign_programs import TORCH_FIX, framework_of, owner_of, refuse_model_data

    refuse_model_data(path)
    if not isinstance(path, str | os.PathLike):
        framework = framework_of(owner_of(path))
        fix = f"; pass tpusim.{framework.importer}(model) to run" if framework else ""
        raise Error(f"load takes the path of a file, not {type(path).__name__}{fix}")
    path = Path(os.path.expanduser(os.fsdecode(path)))
    magic = _magic(path)
    if magic.startswith(_PICKLES) or path.suffix.lower() == ".safetensors":
        raise Error(f"{path} looks like a checkpoint, and not a program; {TORCH_FIX}")
    if path.suffix.lower() == ".graph":
        return _load_graph(path)
    return _load_stablehlo(path, magic)


def _load_graph(path: Path) -> LoadedProgram:
    from tpusim.ir.parser import parse_graph

    region = parse_graph(_text(path), str(path))
    types = tuple(parameter.type for parameter in region.parameters)
    return LoadedProgram(path.name, types, partial(_replayed, region))


def _replayed(region: Region, inputs: Sequence[Array]) -> list[Array]:
    from tpusim.ir.builder import inline
    from tpusim.trace.tracer import Array

    return list(map(Array, inline(region, [array.value for array in inputs])))


def _load_stablehlo(path: Path, magic: bytes) -> LoadedProgram:
    # These need jaxlib, which is optional.
    from tpusim.importers.stablehlo import entry_point, exported, module_reader, replicas
    from tpusim.importers.stablehlo.mlir_bindings import text_of_bytecode

    if magic == _BYTECODE:
        main = module_reader.read_main(text_of_bytecode(path.read_bytes(), path), path)
    elif magic.endswith(b"\0\0") and _BYTECODE in path.read_bytes():  # a FlatBuffer's root offset
        export = exported.read_exported(path)
        main = module_reader.read_main(text_of_bytecode(export.bytecode, path), path)
        main = exported.with_exported_signature(main, export, path)
    else:
        main = module_reader.read_main(_text(path), path)
    types = tuple(entry_point.input_types(main))
    trace = partial(entry_point.trace, main)
    return LoadedProgram(path.name, types, trace, True, replicas.is_per_device(main))


def _magic(path: Path) -> bytes:
    """The file's first bytes, after checking that it is a regular file of a readable size."""
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise Error(f"{path} is a folder, a pipe or a device; give a program's file")
        if size > MAX_BYTES:
            raise Error(
                f"{path} has {format_bytes(size)}, and the most is {format_bytes(MAX_BYTES)}; "
                "export it with its weights as inputs"
            )
        require_memory(8 * size, f"reading {path}")
        with path.open("rb") as stream:
            return stream.read(len(_BYTECODE))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Error(f"cannot read {path}: {reason}; check its path") from None


def _text(path: Path) -> str:
    text = read_text(path, MAX_BYTES)
    if not text or text.isspace():
        raise Error(f"{path} is empty; save or download it again")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
