"""What a program's code says of its sums: how deep they are, and in what format they gather."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from tpusim.ir import ops
from tpusim.ir.graph import Buffer, Kernel, Op, Region, Value
from tpusim.ir.traits import Trait
from tpusim.numerics.formats import F32
from tpusim.numerics.reduction import fold_width
from tpusim.validator.error_bounds import Array


def all_ops(region: Region) -> Iterator[Op]:
    """Those in its kernels too."""
    for op in region.walk():
        yield op
        if isinstance(op, ops.KernelCall):
            yield from op.kernel.body.walk()


def product_length(op: Op) -> int:
    """How many products are in each of its sums, if it uses the MXU."""
    return op.depth if isinstance(op, ops.Contraction) else 0


def fold_depth(op: Op, operands: Sequence[Array] = ()) -> int:
    """The most roundings between an element and the result, in a sum or a product of elements."""
    if isinstance(op, ops.Lookup):
        return int(np.diff(operands[2]).max(initial=0))
    if op.scalar_function not in ("add", "multiply"):
        return 0
    if isinstance(op, ops.Scatter):
        return int(np.unique(operands[2], return_counts=True)[1].max(initial=0))
    if isinstance(op, ops.ReduceWindow):
        return sum(2 * (taps - 1).bit_length() for taps in op.window)
    if not isinstance(op, ops.Reduce):
        return 0
    kind, axis = op.operands[0].type, op.axis
    width = fold_width(axis, kind.ndim)
    return math.ceil(int(kind.shape[axis]) / width) + width.bit_length()


def sum_depth(kernel: Kernel) -> float:
    """The most additions on the vector unit that any term can pass through. A loop may be long."""
    body = list(kernel.body.walk())
    if any(isinstance(op, ops.Loop) for op in body):
        return math.inf
    floats = [op for op in body if op.results and op.result.type.format.is_float]
    in_order = math.prod(
        n for n, free in zip(kernel.grid, kernel.parallel, strict=True) if not free
    )
    blocks = min(out.array.type.size // math.prod(out.block_sizes) for out in kernel.outputs)
    steps = in_order if kernel.scratch else math.ceil(math.prod(kernel.grid) / max(blocks, 1))
    within = sum(fold_depth(op) for op in floats if isinstance(op, ops.Reduce))
    return within + steps * sum(isinstance(op, ops.Add | ops.Subtract) for op in floats)


class _Total(NamedTuple):
    """A sum so far. Each set of origins, which are products, folds and buffers, is a bit mask."""

    terms: int  # the origins that it adds up
    is_narrow: bool = False  # it has been
    is_carried: bool = False  # from another grid step, or another turn of a loop
    additions: int = 0  # that were narrow


def has_narrow_sums(region: Region) -> bool:
    """Whether it gathers partial sums in a narrow float: over a loop or grid, or four in a row.

    A residual, whose new term is made from the total so far, is no such sum.
    """
    totals: dict[Value, _Total] = {}
    upstream: defaultdict[Value, int] = defaultdict(int)
    bits: defaultdict[object, int] = defaultdict(lambda: 1 << len(bits))

    def start(value: Value, origin: object, is_carried: bool) -> None:
        totals[value] = _Total(bits[origin], is_carried and _is_narrow(value), is_carried)
        upstream[value] |= bits[origin]

    for op in all_ops(region):
        for x in op.regions[0].parameters if isinstance(op, ops.Loop) else ():
            start(x, x, True)
        for x in op.results:
            upstream[x] = reduce(or_, (upstream[y] for y in op.operands), 0)
        if len(op.results) != 1 or not op.result.type.format.is_float:
            continue
        sums = [totals[x] for x in op.operands if x in totals]
        if isinstance(op, ops.Load) and op.windows[0].buffer.role != "input":
            start(op.result, op.windows[0].buffer, True)
        elif isinstance(op, ops.Contraction | ops.Reduce):
            start(op.result, op, False)
        elif sums and _carries_a_sum(op):
            is_narrow = _is_narrow(op.result) or any(x.is_narrow for x in sums)
            is_carried, additions = any(x.is_carried for x in sums), max(x.additions for x in sums)
            if isinstance(op, ops.Add) and is_narrow and (len(sums) == 2 or is_carried):
                pairs = zip(op.operands, reversed(op.operands), strict=True)
                is_new = not any(x in totals and totals[x].terms & upstream[y] for x, y in pairs)
                additions += is_new
                if is_new and (is_carried or additions >= 3):
                    return True
            if is_carried or not isinstance(op, ops.Multiply):
                terms = reduce(or_, (x.terms for x in sums))
                totals[op.result] = _Total(terms, is_narrow, is_carried, additions)
    return False


def rounds_products(region: Region, outside_kernels: bool) -> bool:
    """Whether a kernel that gives only f32 rounds a product, or a sum in memory, more coarsely."""
    kernels = (op.kernel for op in region.walk() if isinstance(op, ops.KernelCall))
    bodies = [x.body for x in kernels if not any(_is_narrow(out.array) for out in x.outputs)]
    for body in [*bodies, region] if outside_kernels else bodies:
        products = {x for op in body.walk() if isinstance(op, ops.Contraction) for x in op.results}
        carried = {
            x for op in body.walk() if isinstance(op, ops.Loop) for x in op.regions[0].parameters
        }
        for op in body.walk():
            is_carried = any(x in carried and x.type.format.is_float for x in op.operands)
            if isinstance(op, ops.Convert) and _is_narrow(op.result):
                if is_carried or op.operands[0] in products:
                    return True
            elif isinstance(op, ops.Load):
                carried.update(op.results if op.windows[0].buffer.role != "input" else ())
            elif is_carried and _carries_a_sum(op):
                carried.update(op.results)
    return False


def _carries_a_sum(op: Op) -> bool:
    return op.has(Trait.STRIDED) or isinstance(
        op, ops.Convert | ops.Select | ops.Add | ops.Multiply
    )


def _is_narrow(value: Value | Buffer) -> bool:
    return value.type.format.is_float and value.type.format is not F32
