"""Indexes a window with integers and slices, whose starts and sizes may be traced."""

from dataclasses import dataclass, replace
from numbers import Integral

from tpusim.errors import Error, prefixing_errors
from tpusim.ir import Shape, Value, Window, ops
from tpusim.ir.builder import constant, emit
from tpusim.ir.types import dimensions
from tpusim.lang import views
from tpusim.lang.bounds import Checks, in_bounds
from tpusim.trace.control_flow import as_index
from tpusim.trace.data_movement import expand_index, static_range
from tpusim.trace.tracer import Array, ArrayLike, IndexItem


@dataclass(frozen=True, eq=False)
class Slice:
    start: ArrayLike
    size: int | Value
    stride: int = 1


RefIndex = IndexItem | Slice | tuple[object, ...]  # the items are checked as they are used
Rest = tuple[slice | int | None, ...]  # an int is how often one element is repeated


def ds(start: ArrayLike, size: ArrayLike, stride: int = 1) -> Slice:
    """`size` elements from `start`, `stride` apart. The start may be traced, and so may the size
    of a part that is only copied. A load with a stride of 0 repeats one element."""
    repeats = isinstance(stride, Integral) and stride == 0
    step = 0 if repeats else dimensions(stride, "the stride of a slice")[0]
    if isinstance(size, Array):
        length = as_index(size, "the size of a slice")
        if not length.constant:
            return Slice(start, length, step)
        size = length.constant
    return Slice(start, dimensions(size, "the size of a slice")[0], step)


def narrowed(window: Window, index: RefIndex) -> tuple[Window, Checks, Rest]:
    """The part that an index covers, its checks, and what is left to apply to its value: new axes,
    repeats, and steps backwards or along the lanes."""
    starts, sizes, lengths = list(window.starts), list(window.sizes), dict(window.lengths)
    kept, steps, rest, checks = [], [], list[slice | int | None](), Checks()
    axes, name = iter(window.kept), window.buffer.name
    for item in expand_index(index, len(window.kept)):
        if item is None:
            rest.append(None)
            continue
        axis = next(axes)
        with prefixing_errors(name):
            start, sizes[axis], step = _span(item, sizes[axis])
        traced = {0: item.size} if isinstance(item, Slice) and isinstance(item.size, Value) else {}
        if traced:
            lengths[axis] = traced[0]
        elif not (isinstance(item, slice) and item == slice(None)):
            lengths.pop(axis, None)
        if window.sizes[axis] < window.seen.type.shape[axis]:  # an access checks only the whole
            part = replace(window.buffer, type=Shape(window.sizes[axis], window.type.format))
            within = Window(part, (start,), (sizes[axis],), (0,), lengths=tuple(traced.items()))
            checks += in_bounds(within, f"{name}.at[...]")
        starts[axis] = emit(ops.Add((starts[axis], start)))
        if isinstance(item, Slice) and isinstance(item.size, int) and step == 0:
            kept.append(axis)
            steps.append(1)
            rest.append(item.size)
        elif isinstance(item, slice | Slice):
            kept.append(axis)
            steps.append(1 if axis == len(sizes) - 1 else abs(step))
            rest.append(slice(None, None, None if step == steps[-1] else step // steps[-1]))
    box = tuple(starts), tuple(sizes), tuple(kept)
    found = Window(window.buffer, *box, window.view, tuple(sorted(lengths.items())))
    if max(steps, default=1) == 1:
        return found, checks, tuple(rest)
    return views.strided(found, steps), checks + in_bounds(found, name), tuple(rest)


def _span(item: IndexItem | Slice, size: int) -> tuple[Value, int, int]:
    """Where an index item starts, how far it can reach, and its step."""
    if not isinstance(item, Slice | Array):
        picked = static_range(item, size)
        reach, step = abs(picked[-1] - picked[0]) + 1, picked.step if len(picked) > 1 else 1
        return constant(min(picked[0], picked[-1])), reach, step
    item = item if isinstance(item, Slice) else Slice(item, 1)
    first = as_index(item.start, "an index")
    if isinstance(item.size, Value):
        if item.stride != 1:
            raise Error("a slice whose size is traced has no stride; take the stride first")
        return first, size, 1
    reach = (item.size - 1) * item.stride + 1
    if not 0 <= (first.constant or 0) <= size - reach:
        begins = "" if first.constant is None else f" from {first.constant}"
        raise Error(f"{reach} elements{begins} are out of bounds for a dimension of {size}")
    return first, reach, item.stride if item.size > 1 else 1
