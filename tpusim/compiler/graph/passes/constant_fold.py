"""Computes, while compiling, what depends on constants and literals alone.

It uses the machine's own ALU functions and casts. Dots and sums of floats are left to run, since
their bits depend on the chip and on the tiles.
"""

from collections import Counter

import numpy as np

from tpusim.compiler.graph.passes.rewriter import Rewriter
from tpusim.ir import Op, Region, Trait, Value, ops
from tpusim.ir.builder import literal
from tpusim.ir.evaluator import evaluate_op
from tpusim.jit import jit
from tpusim.numerics import alu
from tpusim.numerics.casts import SMALLEST_NORMAL, cast
from tpusim.numerics.formats import BOOL, F32, INT32, Format, HostArray
from tpusim.numerics.words import Words
from tpusim.trace.promotion import as_value

SMALL_BYTES = 16 << 10  # a literal may always grow to this

_CHUNK_WORDS = 1 << 20


def fold_constants(region: Region) -> Region:
    """A graph with no parameters is left alone, since folding would leave nothing to simulate."""
    return _Folder(region).run(region) if region.parameters else region


class _Folder(Rewriter):
    def __init__(self, region: Region) -> None:
        super().__init__()
        self.readers = Counter([*region.results, *(x for op in region.ops for x in op.reads)])
        self.arrays: dict[Value, HostArray] = {}  # of literals, and of their broadcasts
        self.spare_bytes: dict[Value, int] = {}  # each reader's share of a literal

    def replace(self, op: Op) -> Value | None:
        if isinstance(op, ops.Literal):
            return self.stored(op, op.array)
        if not _is_exact(op) or not all(map(self.is_known, op.operands)):
            return None
        if op.has(Trait.ELEMENTWISE) and not any(x in self.arrays for x in op.operands):
            scalar = _computed(op, [np.asarray(self.uniform(x)) for x in op.operands])
            return self.filled(op, scalar)
        if isinstance(op, ops.Broadcast) or all(x not in self.arrays for x in op.operands):
            return self.viewed(op)
        kind, spare = op.result.type, sum(self.spare_bytes.get(x, 0) for x in op.operands)
        if kind.size * kind.format.itemsize > max(SMALL_BYTES, spare):
            return None
        array = _computed(op, list(map(self.array, op.operands)))
        return self.stored(op, array) if array.size > 1 else self.filled(op, array.reshape(()))

    def is_known(self, value: Value) -> bool:
        return value in self.arrays or self.uniform(value) is not None

    def array(self, value: Value) -> HostArray:
        known = np.asarray(self.arrays.get(value, self.uniform(value)))
        return np.broadcast_to(known, value.type.shape)

    def stored(self, op: Op, array: HostArray) -> Value:
        value = literal(np.asarray(array, order="C"))
        self.arrays[value] = array
        self.spare_bytes[value] = array.nbytes // max(self.readers[op.result], 1)
        return value

    def viewed(self, op: Op) -> Value:
        """A broadcast costs less than the literal that it would give, so it stays."""
        (value,) = self.keep(op)
        if op.operands[0] in self.arrays:
            self.arrays[value] = np.broadcast_to(self.arrays[op.operands[0]], value.type.shape)
        return value

    def filled(self, op: Op, scalar: HostArray) -> Value | None:
        kind = op.result.type
        if isinstance(op, ops.Bitcast) and not _is_ordinary(scalar):
            return None
        value = as_value(scalar.astype(_constant_format(kind.format).dtype))
        if value.type.format is not kind.format:
            (value,) = self.keep(ops.Convert((value,), format=kind.format))
        if kind.shape:
            (value,) = self.keep(ops.Broadcast((value,), shape=kind.shape))
        return value


def _constant_format(fmt: Format) -> Format:
    return F32 if fmt.is_float else BOOL if fmt is BOOL else INT32


def _is_ordinary(scalar: HostArray) -> bool:
    """Whether a constant keeps its bits, as it may not those of a NaN or a subnormal."""
    return float(scalar) == 0 or abs(float(scalar)) >= SMALLEST_NORMAL


def _is_exact(op: Op) -> bool:
    if op.has(Trait.REDUCTION) or isinstance(op, ops.Scatter):
        return not op.result.type.format.is_float
    return op.has(Trait.DATA_MOVEMENT) or op.has(Trait.ELEMENTWISE)


def _computed(op: Op, operands: list[HostArray]) -> HostArray:
    if isinstance(op, ops.Convert):
        return cast(operands[0], op.result.type.format)
    if not isinstance(op, ops.Ufunc):
        return evaluate_op(op, operands)
    fmt = op.operands[0].type.format
    words = [cast(x, fmt.wide).reshape(-1).view(np.int32) for x in operands]
    for start in range(0, words[0].size, _CHUNK_WORDS):
        first, last = (x[start : start + _CHUNK_WORDS] for x in (words[0], words[-1]))
        _in_place(alu.function_on(op.opcode, fmt).code, first, last)
    wide = words[0] if op.has(Trait.COMPARISON) else words[0].view(fmt.wide.dtype)
    return cast(wide.reshape(operands[0].shape), op.result.type.format)


@jit
def _in_place(code: int, first: Words, last: Words) -> None:
    ours, theirs = np.int64(first.ctypes.data), np.int64(last.ctypes.data)
    alu.evaluate_run(code, ours, ours, theirs, theirs, len(first))  # type: ignore[arg-type]
