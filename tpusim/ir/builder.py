"""Records ops into regions, folding and sharing scalar arithmetic as it goes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Protocol

import numpy as np

from tpusim.errors import Error
from tpusim.ir import ops
from tpusim.ir.graph import Op, Region, Source, Value
from tpusim.ir.source_locations import user_source
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape
from tpusim.numerics.formats import BOOL, FORMATS, INT32, NAN_WORD, Format, HostArray

_IMPURE = frozenset({Trait.SIDE_EFFECT, Trait.READS_MEMORY})
_SCALARS = {fmt: Shape((), fmt) for fmt in FORMATS}

_active: ContextVar[Builder] = ContextVar("builder")


class Variable(Protocol):
    """A traced array that a branch or a loop may change in place."""

    value: Value

    def rebind(self, value: Value) -> None: ...


class Builder:
    """The region being traced, within those that enclose it."""

    def __init__(self, region: Region, enclosing: Builder | None, in_kernel: bool) -> None:
        self.region, self.in_kernel = region, in_kernel
        self.known: dict[Hashable, tuple[Value, ...]] = enclosing.known if enclosing else {}
        self.views: dict[Value, Op] = enclosing.views if enclosing else {}  # by their results
        self.changed: dict[Variable, Value] = {}  # arrays from outside, with what they held before
        # Set while compiling: ops then keep this line, and do not look for the caller's.
        self.pinned: list[Source | None] = list(enclosing.pinned) if enclosing else []

    def add(self, op: Op) -> tuple[Value, ...]:
        """Append `op`, unless its results are at hand already, and give them."""
        types, traits = op.result_types(), op.traits
        if Trait.ELEMENTWISE in traits and (folded := _fold(op, types[0])):
            return (folded,)
        key = None
        if traits.isdisjoint(_IMPURE):
            key = (type(op), op.operands, op.windows, *[getattr(op, x) for x in op.attribute_names])
            if (known := self.known.get(key)) is not None:
                return known
        op.results = tuple(map(Value, types))
        op.source = self.pinned[-1] if self.pinned else user_source()
        self.region.ops.append(op)
        if Trait.NUMPY_VIEW in traits:
            self.views[op.results[0]] = op
        if key:
            self.known[key] = op.results
        return op.results

    def constant(self, fmt: Format, word: int) -> Value:
        """Constants are so common that they skip the work of `add`."""
        if (known := self.known.get((fmt, word))) is None:
            value = Value(_SCALARS[fmt], word)
            known = self.known[fmt, word] = (value,)
            source = self.pinned[-1] if self.pinned else user_source()
            self.region.ops.append(ops.constant_op(value, source))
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


def emit(op: Op) -> Value:
    """Add an op with one result."""
    return active().add(op)[0]


def constant(number: float | np.integer | np.floating | np.bool_, fmt: Format = INT32) -> Value:
    """A scalar of format f32, int32 or bool."""
    if not fmt.is_float:
        word = int(number)
    else:
        with np.errstate(over="ignore"):
            word = int(np.float32(number).view(np.int32)) if number == number else NAN_WORD
    return active().constant(fmt, word)


def literal(array: HostArray) -> Value:
    """An array in HBM that is part of the program."""
    return emit(ops.Literal(type=Shape(array.shape, array.dtype), array=array))


def weight(name: str, values: HostArray | Shape) -> Value:
    """A model's parameter. A `Shape` stands for one whose values are not at hand."""
    array = None if isinstance(values, Shape) else values
    return emit(ops.Weight(type=Shape(values.shape, values.dtype), name=name, array=array))


def _fold(op: Op, result: Shape) -> Value | None:
    """The result of integer scalar arithmetic, where it needs no instruction."""
    first, last = op.operands[0], op.operands[-1]
    if result.shape or first.type.format not in (INT32, BOOL):
        return None
    if isinstance(op, ops.Convert):
        if first.constant is None or result.format not in (INT32, BOOL):
            return None
        return constant(result.dtype.type(first.constant), result.format)
    if not isinstance(op, ops.Ufunc):
        return None
    if None not in (words := [operand.constant for operand in op.operands]):
        return constant(_on_integers(op.opcode, *words), result.format)
    if isinstance(op, ops.NotEqual) and first is last:
        return constant(False, BOOL)
    known, other = (last, first) if first.constant is None else (first, last)
    if known.constant is None or not op.has(Trait.COMMUTATIVE):
        return None
    if isinstance(op, ops.BitwiseAnd):
        return None if result.format is not BOOL else other if known.constant else known
    return other if known.constant == op.right_identity[1] else None


@lru_cache(maxsize=4096)
def _on_integers(ufunc: str, *words: int) -> float:
    with np.errstate(all="ignore"):
        result: float = getattr(np, ufunc)(*np.array(words, np.int32))
    return result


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
            if isinstance(op, ops.Constant):
                values[op.result] = builder.constant(op.type.format, op.word)
                continue
            copy = op.on()
            if op.regions:
                copy.regions = tuple(map(retraced if op.open_regions else closed, op.regions))
            if op.windows:
                copy.rename(values)
            copy.operands = tuple([values.get(value, value) for value in op.operands])
            results = rewrite(copy)
            results = builder.add(copy) if results is None else results
            values.update(zip(op.results, results, strict=True))
    return tuple(values.get(result, result) for result in region.results)
