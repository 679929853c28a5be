"""Static analysis of a program's sums: how deep they are, and in what format they accumulate."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from tpusim.ir import Buffer, Kernel, Op, Region, Trait, Value, ops
from tpusim.ir.memory_effects import written_buffers
from tpusim.memory.layout import SUBLANES
from tpusim.numerics.formats import F32, HostArray
from tpusim.numerics.reduction import accumulator_count


def all_ops(region: Region) -> Iterator[Op]:
    """The region's ops, with those inside its kernels."""
    for op in region.walk():
        yield op
        if isinstance(op, ops.KernelCall):
            yield from op.kernel.body.walk()


def dot_inputs_of(region: Region) -> tuple[set[int], int]:
    """The arguments that are loaded straight into a dot, and the longest that a dot can be."""
    inputs, length = set(), 0
    for call in (op for op in region.ops if isinstance(op, ops.KernelCall)):
        body = list(call.kernel.body.walk())
        loaded: dict[Value, Buffer | None]
        loaded = {x.result: x.windows[0].buffer for x in body if isinstance(x, ops.Load)}
        loaded |= {x.result: loaded.get(x.operands[1]) for x in body if isinstance(x, ops.Select)}
        multiplied = {loaded.get(x) for op in body if isinstance(op, ops.Dot) for x in op.operands}
        for value, operand in zip(call.operands, call.kernel.inputs, strict=True):
            if operand.block in multiplied and value in region.parameters:
                inputs.add(region.parameters.index(value))
                length = max(length, value.type.shape[-1])
    return inputs, length


def reduction_depth(op: Op, operands: Sequence[HostArray] = ()) -> int:
    """The most roundings between an element and the result, if the op is a sum or a product."""
    if isinstance(op, ops.Lookup):
        return int(np.diff(operands[2]).max(initial=0))
    if isinstance(op, ops.TableUpdate):
        return int(np.unique(operands[1], return_counts=True)[1].max(initial=0))
    if op.scalar_function not in ("add", "multiply"):
        return 0
    if isinstance(op, ops.Scatter):
        return int(np.unique(operands[2], return_counts=True)[1].max(initial=0))
    if isinstance(op, ops.ReduceWindow):
        return sum(2 * (taps - 1).bit_length() for taps in op.window)
    if isinstance(op, ops.FoldedReduce):
        return math.ceil(op.rows / SUBLANES) + SUBLANES.bit_length()
    if not isinstance(op, ops.Reduce):
        return 0
    kind, axis = op.operands[0].type, op.axis
    width = accumulator_count(axis, kind.ndim)
    return math.ceil(int(kind.shape[axis]) / width) + width.bit_length()


def sum_depth(kernel: Kernel) -> float:
    """The most additions on the vector unit that any term passes through. A loop has no limit."""
    body = list(kernel.body.walk())
    revisits = any(not x.is_tiled and x.depth for x in kernel.outputs) or not kernel.outputs
    if kernel.grid_inputs or revisits or any(isinstance(op, ops.Loop) for op in body):
        return math.inf
    floats = [op for op in body if op.results and op.result.type.format.is_float]
    in_order = math.prod(
        n for n, free in zip(kernel.grid, kernel.parallel, strict=True) if not free
    )
    blocks = min(out.array.type.size // math.prod(out.block_sizes) for out in kernel.outputs)
    steps = in_order if kernel.scratch else math.ceil(math.prod(kernel.grid) / max(blocks, 1))
    within = sum(reduction_depth(op) for op in floats if isinstance(op, ops.Reduce))
    return within + steps * sum(isinstance(op, ops.Add | ops.Subtract) for op in floats)


class _PartialSum(NamedTuple):
    """A partial sum. Its terms come from dots, reductions and buffers, which have a bit each."""

    terms: int  # a bit mask
    is_narrow: bool = False  # it has been in a narrow float
    is_carried: bool = False  # from another grid step or loop iteration
    additions: int = 0  # in a narrow float


def has_narrow_sums(region: Region) -> bool:
    """Whether it accumulates in a narrow float: over a loop or grid, or four terms in a row.

    A residual connection, whose new term is computed from the total so far, does not count.
    """
    totals: dict[Value, _PartialSum] = {}
    upstream: defaultdict[Value, int] = defaultdict(int)
    bits: defaultdict[object, int] = defaultdict(lambda: 1 << len(bits))

    def start(value: Value, origin: object, is_carried: bool) -> None:
        totals[value] = _PartialSum(bits[origin], is_carried and _is_narrow(value), is_carried)
        upstream[value] |= bits[origin]

    written = _written(region)
    for op in all_ops(region):
        for x in op.body.parameters if isinstance(op, ops.Loop) else ():
            start(x, x, True)
        for x in op.results:
            upstream[x] = reduce(or_, (upstream[y] for y in op.operands), 0)
        if len(op.results) != 1 or not op.result.type.format.is_float:
            continue
        sums = [totals[x] for x in op.operands if x in totals]
        if isinstance(op, ops.Load) and op.windows[0].buffer in written:
            start(op.result, op.windows[0].buffer, True)
        elif isinstance(op, ops.Contraction | ops.Reduce):
            start(op.result, op, False)
        elif sums and _propagates_sum(op):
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
                totals[op.result] = _PartialSum(terms, is_narrow, is_carried, additions)
    return False


def narrows_dot_results(region: Region, outside_kernels: bool) -> bool:
    """Whether a kernel with only f32 outputs casts a dot or an accumulator to a narrow float."""
    kernels = (op.kernel for op in region.walk() if isinstance(op, ops.KernelCall))
    bodies = [x.body for x in kernels if not any(_is_narrow(out.array) for out in x.outputs)]
    written = _written(region)
    for body in [*bodies, region] if outside_kernels else bodies:
        dots = {x for op in body.walk() if isinstance(op, ops.Contraction) for x in op.results}
        carried = {x for op in body.walk() if isinstance(op, ops.Loop) for x in op.body.parameters}
        for op in body.walk():
            is_carried = any(x in carried and x.type.format.is_float for x in op.operands)
            if isinstance(op, ops.Convert) and _is_narrow(op.result):
                if is_carried or op.operands[0] in dots:
                    return True
            elif isinstance(op, ops.Load):
                carried.update(op.results if op.windows[0].buffer in written else ())
            elif is_carried and _propagates_sum(op):
                carried.update(op.results)
    return False


def _written(region: Region) -> set[Buffer]:
    """The buffers that may carry a sum from one grid step to the next."""
    kernels = [op.kernel for op in region.walk() if isinstance(op, ops.KernelCall)]
    buffers = {x.buffer for kernel in kernels for op in kernel.body.walk() for x in op.windows}
    inputs = {x for kernel in kernels for x in written_buffers(kernel.body)}
    return {x for x in buffers if x.role != "input" or x in inputs}


def _propagates_sum(op: Op) -> bool:
    kinds = ops.Convert | ops.Select | ops.Add | ops.Multiply
    return op.has(Trait.STRIDED) or isinstance(op, kinds)


def _is_narrow(value: Value | Buffer) -> bool:
    return value.type.format.is_float and value.type.format is not F32
