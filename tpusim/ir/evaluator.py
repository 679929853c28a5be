"""Runs a graph in NumPy, with no machine: the reference for passes, importers and the compiler.

Every result is rounded to its format as the machine rounds it. Transcendentals are NumPy's, sums
are in NumPy's order, and a dot takes f32 operands whole, so those may differ in their last bits.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from tpusim.errors import CheckFailed, Error
from tpusim.ir import ops
from tpusim.ir.graph import Op, Region, Value, last_reads
from tpusim.ir.source_locations import located
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape
from tpusim.numerics import alu, alu_arrays
from tpusim.numerics.casts import admit, cast, flushed
from tpusim.numerics.formats import BF16, F32, Format, HostArray, format_of, keeps_words

_KEEP_BITS = (ops.Preloaded, ops.Bitcast, ops.BitcastRows)


def evaluate(region: Region, inputs: Sequence[ArrayLike]) -> list[HostArray]:
    """The results of `region`, given an array for each parameter."""
    arrays = list(map(admit, inputs))
    wanted = [value.type for value in region.parameters]
    if wanted != (given := [Shape(array.shape, array.dtype) for array in arrays]):
        raise Error(f"the graph takes {wanted}, and is given {given}")
    return [np.array(x, order="C") for x in _run(region, arrays, {})]


def evaluate_op(op: Op, operands: Sequence[HostArray]) -> HostArray:
    """The op's reference semantics, rounded to the format of its result."""
    with np.errstate(all="ignore"):
        is_copy = op.has(Trait.DATA_MOVEMENT) or op.scalar_function == "copy"
        if is_copy or isinstance(op, _KEEP_BITS):
            return np.asarray(op.evaluate(*operands))
        if isinstance(op, ops.Convert) and keeps_words(op.operands[0].type.format, op.format):
            return cast(operands[0], op.format)
        if isinstance(op, ops.Ufunc) and op.has(Trait.KEEPS_SUBNORMALS):
            wide = op.evaluate(*map(_words, operands))
            return _one_nan(np.asarray(wide).astype(op.result.type.dtype))
        words = list(map(_words, operands))
        if isinstance(op, ops.Scatter) and op.result.type.format.is_float:  # each update rounds
            words = [flushed(y).astype(x.dtype) for y, x in zip(words, operands, strict=True)]
        result = _rounded(_with_subnormals_flushed(op, words), op.result.type.format)
        return _where_updated(op, result, *operands) if isinstance(op, ops.Scatter) else result


def _with_subnormals_flushed(op: Op, words: Sequence[HostArray]) -> HostArray:
    """Arithmetic reads a subnormal as zero, and gives zero for one. A copy keeps it."""
    if isinstance(op, ops.Convert) and op.format.is_float:
        return op.evaluate(*words)
    return flushed(np.asarray(op.evaluate(*map(flushed, words))))


def _where_updated(op: ops.Scatter, result: HostArray, *operands: HostArray) -> HostArray:
    """The other elements keep their bits."""
    table, updates, *indices = operands
    marks = np.zeros(table.shape, bool), np.ones(updates.shape, bool)
    marking = replace(op, function="copy", orders_zeros=None)
    return np.where(marking.evaluate(*marks, *indices), result, table)


def evaluate_in_float64(op: Op, operands: Sequence[HostArray]) -> HostArray:
    """The result of an op before any rounding. Integers wrap."""
    with np.errstate(all="ignore"):
        if isinstance(op, _KEEP_BITS):
            result = np.asarray(op.evaluate(*operands))
            return result.astype(np.float64) if op.result.type.format.is_float else result
        words = (x if x.dtype == np.float64 else _words(x) for x in operands)
        wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in words]
        result, fmt = op.evaluate(*wide), op.result.type.format
        return np.asarray(result, np.float64) if fmt.is_float else _rounded(result, fmt)


def evaluate_in_float32(op: Op, operands: Sequence[HostArray]) -> HostArray:
    """Quick, for whole models: it keeps subnormals, and holds floats of 16 bits in 32."""
    fmt = op.result.type.format
    if isinstance(op, ops.Convert) and fmt.bits <= 8:
        return cast(operands[0], fmt)
    if not fmt.is_float or fmt.bits <= 8 or isinstance(op, ops.Bitcast | ops.BitcastRows | ops.Alu):
        return evaluate_op(op, operands)
    words = [
        x if x.dtype.isbuiltin == 1 and x.itemsize >= 4 else cast(x, format_of(x.dtype).wide)
        for x in operands
    ]
    if isinstance(op, ops.Erf):  # which NumPy lacks
        return alu_arrays.apply(alu.function_on(op.opcode, F32), words[0]).view(np.float32)
    with np.errstate(all="ignore"):
        result = np.asarray(op.evaluate(*words))
    return result if result.dtype == np.float32 else cast(result, F32)


def check_expectation(op: ops.Expect, actual: HostArray, expected: HostArray) -> None:
    """What an `expect` op does. A NaN meets only a NaN, and an infinity only itself."""
    ulps, tolerance = op.ulps, op.tolerance
    with np.errstate(all="ignore"):
        ours, theirs = (_words(x).astype(np.float64) for x in (actual, expected))
        near = (abs(ours - theirs) <= tolerance) | (abs(_rank(actual) - _rank(expected)) <= ulps)
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    wrong = ~(same | (near & np.isfinite(ours) & np.isfinite(theirs)))
    if wrong.any():
        first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        problem = (
            f"a check failed in {wrong.sum()} of {wrong.size} elements: at {list(first)} the value "
            f"is {actual[first]}, and {expected[first]} was expected"
        )
        problem += f", to within {ulps} ULP" if ulps else ""
        problem += f", give or take {tolerance}" if tolerance else ""
        raise located(CheckFailed(problem), op.source)


def _run(
    region: Region, arguments: Sequence[HostArray], known: dict[Value, HostArray]
) -> list[HostArray]:
    known.update(zip(region.parameters, arguments, strict=True))
    dying = last_reads(region)
    for op in region.ops:
        known.update(zip(op.results, _results(op, known), strict=True))
        for value in dying[op]:
            del known[value]
    return [known[value] for value in region.results]


def _results(op: Op, known: dict[Value, HostArray]) -> list[HostArray]:
    operands = [known[value] for value in op.operands]
    match op:
        case ops.Outlined():
            return _run(op.body, operands, known)
        case ops.Cond():
            return _run(op.regions[0 if operands[0] else 1], [], known)
        case ops.Loop():
            while operands[0]:
                operands = _run(op.body, operands[1:], known)
            return operands[1:]
        case ops.Expect():
            check_expectation(op, *operands)
            return []
        case ops.TableUpdate():
            return [evaluate_op(part, operands) for part in op.by_result()]
    return [evaluate_op(op, operands)]


def _words(x: HostArray) -> HostArray:
    """As the units see it: f32, int32 or uint32."""
    fmt = format_of(x.dtype)
    wide = x.astype(fmt.wide.dtype, copy=False)
    return _one_nan(wide) if fmt.is_float else wide


def _rounded(x: HostArray, fmt: Format) -> HostArray:
    if not fmt.is_float:
        return np.asarray(x).astype(fmt.dtype, copy=False)
    wide = np.asarray(x).astype(np.float32, copy=False)
    return _one_nan((flushed(wide) if fmt is BF16 else wide).astype(fmt.dtype, copy=False))


def _one_nan(x: HostArray) -> HostArray:
    nans = x != x
    return np.where(nans, np.array(np.nan, x.dtype), x) if nans.any() else x


def _rank(x: HostArray) -> HostArray:
    """Whole numbers that count the values of a format, in order."""
    if not (fmt := format_of(x.dtype)).is_float:
        return x.astype(np.int64)
    bits, sign = x.view(f"u{x.itemsize}").astype(np.int64), 1 << fmt.bits - 1
    return np.where(bits >= sign, sign - bits, bits)
