"""Records ops into regions, folding and sharing scalar arithmetic as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error
from tpusim.ir.graph import Op, Region, Source, Value
from tpusim.ir.ops import ELEMENTWISE, OPS
from tpusim.ir.source_locations import user_source
from tpusim.ir.types import Shape
from tpusim.numerics.formats import BOOL, FORMATS, INT32, NAN_WORD, Format

if TYPE_CHECKING:
    from tpusim.trace.storage import Storage

_VIEW_MOVES = frozenset({"reshape", "transpose", "slice", "dynamic_slice", "broadcast", "bitcast"})
_IDENTITIES = {"add": 0, "multiply": 1, "bitwise_or": 0, "bitwise_xor": 0}
_SCALARS = {fmt: Shape((), fmt) for fmt in FORMATS}

_active: ContextVar[Builder] = ContextVar("builder")


class Builder:
    """The region being traced, within those that enclose it."""

    def __init__(self, region: Region, enclosing: Builder | None, in_kernel: bool) -> None:
        self.region, self.in_kernel = region, in_kernel
        self.known: dict[Any, tuple[Value, ...]] = enclosing.known if enclosing else {}
        self.moves: dict[Value, Op] = enclosing.moves if enclosing else {}  # by their results
        self.changed: dict[Storage, Value] = {}  # arrays from outside, with what they held before
        # Set while compiling: ops then keep this line, and do not look for the caller's.
        self.pinned: list[Source | None] = list(enclosing.pinned) if enclosing else []

    def add(self, op: Op) -> tuple[Value, ...]:
        """Append `op`, unless its results are at hand already, and give them."""
        rule = OPS[op.name]
        types = rule.result_types(op)
        if (op.name == "convert" or op.name in ELEMENTWISE) and (folded := _fold(op, types[0])):
            return (folded,)
        key = None
        if not (rule.has_effect or rule.reads_memory) or _loads_a_fixed_scalar(op):
            key = (op.name, op.operands, op.windows, *op.attributes.items())
            if (known := self.known.get(key)) is not None:
                return known
        op.results = tuple(map(Value, types))
        op.source = self.pinned[-1] if self.pinned else user_source()
        self.region.ops.append(op)
        if op.name in _VIEW_MOVES:
            self.moves[op.results[0]] = op
        if key:
            self.known[key] = op.results
        return op.results

    def constant(self, fmt: Format, word: int) -> Value:
        """Constants are so common that they skip the work of `add`."""
        if (known := self.known.get((fmt, word))) is None:
            value = Value(_SCALARS[fmt], word)
            known = self.known[fmt, word] = (value,)
            source = self.pinned[-1] if self.pinned else user_source()
            attributes = {"type": value.type, "word": word}
            self.region.ops.append(Op("constant", (), known, attributes, source=source))
        return known[0]


def active_or_none() -> Builder | None:
    return _active.get(None)


def is_tracing() -> bool:
    return _active.get(None) is not None


def active() -> Builder:
    builder = _active.get(None)
    if builder is None:
        raise Error("a kernel only runs on the simulated machine: call tpusim.run(kernel, ...)")
    return builder


@contextmanager
def recording(
    parameter_types: Sequence[Shape] = (), *, nested: bool = False, in_kernel: bool = True
) -> Iterator[Region]:
    """Trace into a new region. A `nested` one may use the values of the region around it."""
    region = Region(tuple(Value(kind) for kind in parameter_types))
    in_kernel = active().in_kernel if nested else in_kernel
    builder = Builder(region, active() if nested else None, in_kernel)
    token, known_outside = _active.set(builder), len(builder.known)
    try:
        yield region
    finally:
        _active.reset(token)
        for _ in range(len(builder.known) - known_outside if nested else 0):
            builder.known.popitem()


@contextmanager
def sourced_from(source: Source | None) -> Iterator[None]:
    pinned = active().pinned
    pinned.append(source)
    try:
        yield
    finally:
        pinned.pop()


def emit(name: str, *operands: Value, **attributes: Any) -> Value:
    """Add an op with one result."""
    return active().add(Op(name, operands, attributes=attributes))[0]


def constant(number: Any, fmt: Format = INT32) -> Value:
    """A scalar of format f32, int32 or bool."""
    if not fmt.is_float:
        word = int(number)
    else:
        with np.errstate(over="ignore"):
            word = int(np.float32(number).view(np.int32)) if number == number else NAN_WORD
    return active().constant(fmt, word)


def literal(array: NDArray[Any]) -> Value:
    """An array in HBM that is part of the program."""
    return emit("literal", type=Shape(array.shape, array.dtype), array=array)


def _loads_a_fixed_scalar(op: Op) -> bool:
    return op.name == "load" and op.windows[0].buffer.role == "input" and not op.windows[0].kept


def _fold(op: Op, result: Shape) -> Value | None:
    """The result of integer scalar arithmetic, where it needs no instruction."""
    first, last = op.operands[0], op.operands[-1]
    if result.shape or first.type.format not in (INT32, BOOL):
        return None
    words = [operand.constant for operand in op.operands]
    if op.name == "convert":
        if first.constant is None or result.format not in (INT32, BOOL):
            return None
        return constant(result.dtype.type(first.constant), result.format)
    if None not in words:
        with np.errstate(all="ignore"):
            return constant(getattr(np, op.name)(*np.array(words, np.int32)), result.format)
    if op.name == "not_equal" and first is last:
        return constant(False, BOOL)
    for known, other in ((first, last), (last, first)):
        if known.constant is not None:
            if known.constant == _IDENTITIES.get(op.name):
                return other
            if op.name == "bitwise_and" and result.format is BOOL:
                return other if known.constant else known
    return None


Rewrite = Callable[[Op], Sequence[Value] | None]


def inline(
    region: Region,
    arguments: Sequence[Value],
    rewrite: Rewrite = lambda op: None,
    values: dict[Value, Value] | None = None,
) -> tuple[Value, ...]:
    """Trace `region` again, here, on `arguments`.

    `rewrite` sees each new op but a constant before it is added, with its old results. It may edit
    the op, or trace others in its place and return their results. It does not see inside a fusion.
    """
    values = {} if values is None else values
    values.update(zip(region.parameters, arguments, strict=True))

    def retraced(inner: Region) -> Region:
        with recording([value.type for value in inner.parameters], nested=True) as copy:
            copy.results = inline(inner, copy.parameters, rewrite, values)
        return copy

    def closed(inner: Region) -> Region:
        with recording([value.type for value in inner.parameters], in_kernel=False) as copy:
            copy.results = inline(inner, copy.parameters)
        return copy

    builder = active()
    with sourced_from(None):
        for op in region.ops:
            builder.pinned[-1] = op.source
            if op.name == "constant":
                (old,) = op.results
                values[old] = builder.constant(old.type.format, op.attributes["word"])
                continue
            regions = op.regions
            if regions:
                regions = tuple(map(closed if op.name == "fusion" else retraced, regions))
            operands = tuple([values.get(value, value) for value in op.operands])
            copy = Op(op.name, (), op.results, dict(op.attributes), op.windows, regions)
            if op.windows:
                copy.rename(values)
            copy.operands = operands
            results = rewrite(copy)
            results = builder.add(copy) if results is None else results
            values.update(zip(op.results, results, strict=True))
    return tuple(values.get(result, result) for result in region.results)
