"""What `jax.export`'s `serialize()` writes: a FlatBuffer around a module's bytecode.

Its few fields are read here, because JAX's own reader needs another package, and refuses a file
whose pytrees are of classes that this process has not registered.
"""

import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error
from tpusim.importers.stablehlo.module import Block, Operation, Tensor, Variable
from tpusim.ir import Source
from tpusim.numerics.formats import format_of

# The numbers of the fields of the tables `Exported` and `AbstractValue` in JAX's schema.
_IN_AVALS, _PLATFORMS, _MODULE, _KEPT, _UNIQUE_AVALS, _IN_AVAL_INDICES = 3, 9, 13, 15, 19, 22
_SHAPE, _DTYPE = 1, 2
_FIRST_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_DTYPES = dict(enumerate(_FIRST_DTYPES.split()))  # by its `DType`
_DTYPES |= {14: "bf16", 15: "int4", 16: "uint4", 17: "e4m3b11", 18: "e4m3", 20: "e5m2", 26: "e2m1"}


class Exported(NamedTuple):
    bytecode: bytes
    platforms: list[str]
    arguments: list[Tensor]  # of the function
    kept: list[int]  # the indices of the arguments that it uses; the module takes only those


def read_exported(path: Path) -> Exported:
    data = path.read_bytes()
    try:
        root = _Table(data, _target(data, 0))
        avals = root.tables(_IN_AVALS)
        if unique := root.tables(_UNIQUE_AVALS):
            avals = [unique[index] for index in root.numbers(_IN_AVAL_INDICES, "<u4").tolist()]
        return Exported(
            root.numbers(_MODULE, "u1").tobytes(),
            root.strings(_PLATFORMS),
            [_tensor(aval, path) for aval in avals],
            root.numbers(_KEPT, "<u2").tolist(),
        )
    except (struct.error, ValueError, IndexError):
        raise _damaged(path) from None


def with_exported_signature(main: Block, exported: Exported, path: Path) -> Block:
    """The module's main function, with the parameters of the function that was exported."""
    own, first = [x for x in main.parameters if x.type is not None], list[Operation]()
    tokens = [x for x in main.parameters if x.type is None]
    if len(exported.platforms) > 1 and own:  # the first parameter is the platform's index
        number = exported.platforms.index("tpu") if "tpu" in exported.platforms else 0
        value = {"value": np.array(number, np.int32)}
        first.append(Operation("constant", (), (own.pop(0),), value, (), Source(str(path), 1)))
    used = dict(zip(exported.kept, own, strict=False))
    if len(used) != len(own) or not used.keys() <= set(range(len(exported.arguments))):
        raise _damaged(path)
    parameters = [used.get(at) or Variable(kind) for at, kind in enumerate(exported.arguments)]
    return replace(main, parameters=(*tokens, *parameters), operations=(*first, *main.operations))


def _tensor(aval: "_Table", path: Path) -> Tensor:
    sizes, at = aval.strings(_SHAPE), aval.position(_DTYPE)
    dtype = _DTYPES.get(aval.data[at] if at else 0)
    if not all(size.isdecimal() for size in sizes):
        raise Error(f"{path} takes the shape ({', '.join(sizes):.80}); export it with fixed shapes")
    if dtype is None:
        raise Error(f"{path} takes a dtype that the machine lacks; export it with f32 or the like")
    return Tensor(tuple(map(int, sizes)), format_of(dtype))


def _damaged(path: Path) -> Error:
    return Error(f"{path}: cannot read it as a file of jax.export; serialize it again")


@dataclass(frozen=True)
class _Table:
    data: bytes
    start: int

    def position(self, field: int) -> int | None:
        """Where a field is, unless it is left out."""
        vtable = self.start - _read("<i", self.data, self.start)
        if (slot := 4 + 2 * field) >= _read("<H", self.data, vtable):
            return None
        offset = _read("<H", self.data, vtable + slot)
        return self.start + offset if offset else None

    def numbers(self, field: int, dtype: str) -> NDArray[np.unsignedinteger]:
        at = self.position(field)
        return _vector(self.data, _target(self.data, at), dtype) if at else np.empty(0, dtype)

    def tables(self, field: int) -> list["_Table"]:
        return [_Table(self.data, start) for start in self._targets(field)]

    def strings(self, field: int) -> list[str]:
        return [_vector(self.data, at, "u1").tobytes().decode() for at in self._targets(field)]

    def _targets(self, field: int) -> list[int]:
        first = _target(self.data, at) + 4 if (at := self.position(field)) else 0
        offsets = self.numbers(field, "<u4").tolist()
        return [first + 4 * number + offset for number, offset in enumerate(offsets)]


def _read(form: str, data: bytes, at: int) -> int:
    return int(struct.unpack_from(form, data, at)[0])


def _target(data: bytes, at: int) -> int:
    return at + _read("<I", data, at)


def _vector(data: bytes, at: int, dtype: str) -> NDArray[np.unsignedinteger]:
    return np.frombuffer(data, dtype, _read("<I", data, at), at + 4)
