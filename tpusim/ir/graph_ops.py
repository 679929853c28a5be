"""The types that a graph's own ops give. These work on whole arrays, outside any kernel."""

from collections.abc import Sequence

from tpusim.errors import Error
from tpusim.ir.graph import Op, Source, Value
from tpusim.ir.types import Shape
from tpusim.numerics.formats import BF16, BOOL, F32, INT8, INT32, Format

FOLDS = ("add", "multiply", "maximum", "minimum")
LOW_PASS = "low pass"  # the scope of a dot of f32 operands' low terms, which is no useful work


def is_low_pass(source: Source | None) -> bool:
    return source is not None and source.scope.endswith(LOW_PASS)


def accumulator_format(a: Format, b: Format) -> Format:
    """What a dot of these operands gives."""
    for fmt in (a, b):
        if fmt in (INT32, BOOL):
            raise Error(f"the MXU takes no {fmt} operands; cast them to int8, bf16 or f32")
    return INT32 if a is b is INT8 else F32


def free_axes(op: Op, side: int) -> list[int]:
    """The axes of a `dot_general`'s operand that are neither batched nor contracted."""
    taken = op.attributes["batch"][side] + op.attributes["contracting"][side]
    return [axis for axis in range(op.operands[side].type.ndim) if axis not in taken]


def dot_general(op: Op) -> list[Shape]:
    """The result has the batch axes, then the first operand's others, then the second's."""
    a, b = types = [operand.type for operand in op.operands]
    batch, contracting = op.attributes["batch"], op.attributes["contracting"]
    paired = []
    for side, kind in enumerate(types):
        axes = batch[side] + contracting[side]
        if len(set(axes) & set(range(kind.ndim))) < len(axes):
            raise Error(f"a dot cannot pair the axes {axes} of {kind}")
        paired.append([[kind.shape[axis] for axis in part[side]] for part in (batch, contracting)])
    if paired[0] != paired[1]:
        raise Error(
            f"cannot multiply {a} by {b}: axes {batch[0] + contracting[0]} of the first must be "
            f"as long as axes {batch[1] + contracting[1]} of the second"
        )
    free = [kind.shape[axis] for side, kind in enumerate(types) for axis in free_axes(op, side)]
    return [Shape(paired[0][0] + free, accumulator_format(a.format, b.format))]


def convolution(op: Op) -> list[Shape]:
    """Of images [batch, *space, in] with filters [*space, in / groups, out]."""
    (x, w), groups = (operand.type for operand in op.operands), op.attributes["groups"]
    suits = x.ndim == w.ndim >= 3 and groups >= 1
    if not suits or x.shape[-1] != w.shape[-2] * groups or w.shape[-1] % groups:
        raise Error(
            "a convolution takes shapes (batch, *space, in) and (*space, in / groups, out), not "
            f"{x.shape} and {w.shape} with groups={groups}"
        )
    space = _slid(op, x.shape[1:-1], w.shape[:-2])
    return [Shape((x.shape[0], *space, w.shape[-1]), accumulator_format(x.format, w.format))]


def reduce_window(op: Op) -> list[Shape]:
    (x,) = (operand.type for operand in op.operands)
    _require_function(op, FOLDS)
    if x.format is not x.format.wide:
        raise Error(f"reduce_window takes f32 or int32, not {x}")
    return [Shape(_slid(op, x.shape, op.attributes["window"]), x.format)]


def _slid(op: Op, sizes: Sequence[int], window: Sequence[int]) -> list[int]:
    """How many places a window has along each axis."""
    strides, padding, dilations = (op.attributes[n] for n in ("strides", "padding", "dilations"))
    if any(len(part) != len(sizes) for part in (window, strides, padding, dilations)):
        raise Error(f"{op.name} needs a window, stride, padding and dilation for {len(sizes)} axes")
    if min(*window, *strides, *dilations) < 1 or min(map(min, padding)) < 0:
        raise Error(f"{op.name} needs windows, strides and dilations from 1, and padding from 0")
    spare = [
        size + sum(zeros) - (taps - 1) * gap - 1
        for size, zeros, taps, gap in zip(sizes, padding, window, dilations, strict=True)
    ]
    if min(spare) < 0:
        raise Error(f"a window of {tuple(window)} does not fit in {tuple(sizes)}; pad it")
    return [room // stride + 1 for room, stride in zip(spare, strides, strict=True)]


def pad(op: Op) -> list[Shape]:
    (x, fill), widths = (operand.type for operand in op.operands), op.attributes["widths"]
    if fill != Shape((), x.format) or len(widths) != x.ndim or min(map(min, widths)) < 0:
        raise Error(f"cannot pad {x} by {widths} with {fill}")
    return [Shape([n + lo + hi for n, (lo, hi) in zip(x.shape, widths, strict=True)], x.format)]


def dynamic_slice(op: Op) -> list[Shape]:
    x, *starts = op.operands
    part = Shape(op.attributes["shape"], x.type.format)
    _require_part(x.type, part, starts)
    return [part]


def dynamic_update_slice(op: Op) -> list[Shape]:
    x, update, *starts = op.operands
    _require_part(x.type, update.type, starts)
    return [x.type]


def _require_part(whole: Shape, part: Shape, starts: Sequence[Value]) -> None:
    fits = all(size <= most for size, most in zip(part.shape, whole.shape, strict=False))
    if not fits or part.ndim != whole.ndim or part.format is not whole.format:
        raise Error(f"{part} cannot be a slice of {whole}")
    if [start.type for start in starts] != [Shape((), INT32)] * whole.ndim:
        raise Error(f"a slice of {whole} needs {whole.ndim} starts, each one int32")


def gather(op: Op) -> list[Shape]:
    x, *indices = op.operands
    return [_picked(x.type, indices)]


def scatter(op: Op) -> list[Shape]:
    x, updates, *indices = op.operands
    _require_function(op, (*FOLDS, "copy"))
    if updates.type != (needed := _picked(x.type, indices)):
        raise Error(f"a scatter to {x.type} needs updates of {needed}, not {updates.type}")
    return [x.type]


def lookup(op: Op) -> list[Shape]:
    """Of a table, ids, offsets and perhaps weights: a row for each bag."""
    table, ids, offsets, *weights = (operand.type for operand in op.operands)
    if op.attributes["combiner"] not in ("sum", "mean", "sqrtn"):
        raise Error(f"a lookup takes sum, mean or sqrtn, not {op.attributes['combiner']!r:.40}")
    if table.ndim != 2 or table.format not in (F32, BF16):
        raise Error(f"a lookup's table is a matrix of f32 or bf16, not {table}")
    if any(x.ndim != 1 or x.format is not INT32 for x in (ids, offsets)) or offsets.size < 2:
        raise Error(
            f"a lookup has ids of {ids} and offsets of {offsets}; pass flat arrays of integers, "
            "with one offset more than there are bags"
        )
    if weights not in ([], [Shape(ids.shape, F32)]):
        raise Error(f"a lookup of {ids} ids takes one f32 weight for each, not {weights}")
    return [Shape((offsets.size - 1, table.shape[1]), F32)]


def _picked(x: Shape, indices: Sequence[Value]) -> Shape:
    """What vectors of indices pick along the leading axes. Single elements make a column."""
    kind, *others = {index.type for index in indices}
    if others or kind.ndim != 1 or kind.format is not INT32 or len(indices) > x.ndim:
        raise Error(f"{x} takes up to {x.ndim} indices, each an int32 vector of the same length")
    return Shape((kind.size, *(x.shape[len(indices) :] or (1,))), x.format)


def _require_function(op: Op, known: Sequence[str]) -> None:
    if op.attributes["function"] not in known:
        raise Error(f"{op.name} takes {', '.join(known)}, not {op.attributes['function']!r}")


def call(op: Op) -> list[Shape]:
    (body,) = op.regions
    if [value.type for value in op.operands] != [value.type for value in body.parameters]:
        raise Error(f"{op.attributes['name']} is called with other types than it takes")
    return [value.type for value in body.results]


def expect(op: Op) -> list[Shape]:
    actual, expected = (operand.type for operand in op.operands)
    if actual != expected:
        raise Error(f"cannot compare {actual} with {expected}")
    return []
