"""What a program's code says of its sums: how deep they are, and in what format they gather."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tpusim.analysis.bounds import Array
from tpusim.ir.graph import Kernel, Op, Region, Value
from tpusim.numerics.formats import F32
from tpusim.numerics.reduction import fold_width

PRODUCTS = ("dot", "dot_general", "convolution")

_PASSING = ("convert", "reshape", "broadcast", "select", "transpose", "slice")


def all_ops(region: Region) -> Iterator[Op]:
    """Those in its kernels too."""
    for op in region.walk():
        yield op
        if op.name == "kernel":
            yield from op.attributes["kernel"].body.walk()


def product_length(op: Op) -> int:
    """How many products are in each of its sums, if it uses the MXU."""
    if op.name not in PRODUCTS:
        return 0
    weights = op.operands[1].type.shape
    axes = op.attributes["contracting"][1] if op.name == "dot_general" else range(len(weights) - 1)
    return math.prod(weights[axis] for axis in axes)


def fold_depth(op: Op, operands: Sequence[Array] = ()) -> int:
    """The most roundings between an element and the result, in a sum or a product of elements."""
    function = op.attributes.get("function")
    if op.name == "lookup":
        return int(np.diff(operands[2]).max(initial=0))
    if getattr(function, "name", function) not in ("add", "multiply"):
        return 0
    if op.name == "scatter":
        return int(np.unique(operands[2], return_counts=True)[1].max(initial=0))
    if op.name == "reduce_window":
        return sum(2 * (taps - 1).bit_length() for taps in op.attributes["window"])
    kind, axis = op.operands[0].type, op.attributes["axis"]
    width = fold_width(axis, kind.ndim)
    return math.ceil(int(kind.shape[axis]) / width) + width.bit_length()


def sum_depth(kernel: Kernel) -> float:
    """The most additions on the vector unit that any term can pass through. A loop may be long."""
    ops = list(kernel.body.walk())
    if any(op.name == "loop" for op in ops):
        return math.inf
    floats = [op for op in ops if op.results and op.result.type.format.is_float]
    in_order = math.prod(
        n for n, free in zip(kernel.grid, kernel.parallel, strict=True) if not free
    )
    blocks = min(out.array.type.size // math.prod(out.block_sizes) for out in kernel.outputs)
    steps = in_order if kernel.scratch else math.ceil(math.prod(kernel.grid) / max(blocks, 1))
    within = sum(fold_depth(op) for op in floats if op.name == "reduce")
    return within + steps * sum(op.name in ("add", "subtract") for op in floats)


def has_narrow_sums(region: Region, even_once: bool = False) -> bool:
    """Whether it adds to a total in a narrow float; or, `even_once`, rounds a product to one."""
    totals: dict[Value, bool] = {}  # whether each has been narrow
    products: set[Value] = set()
    carried: set[Value] = set()  # from another grid step, or another turn of a loop
    for op in all_ops(region):
        if op.name == "loop":
            carried.update(op.regions[0].parameters)
            totals.update({x: _is_narrow(x) for x in op.regions[0].parameters})
        if len(op.results) != 1 or not op.result.type.format.is_float:
            continue
        sums = [x for x in op.operands if x in totals]
        is_narrow = _is_narrow(op.result) or any(totals[x] for x in sums)
        if op.name == "load" and op.windows[0].buffer.role != "input":
            carried.add(op.result)
            totals[op.result] = is_narrow
        elif op.name in (*PRODUCTS, "reduce"):
            totals[op.result] = False
            products.update(op.results if op.name in PRODUCTS else ())
        elif sums and op.name in (*_PASSING, "add", "multiply"):
            is_carried = not carried.isdisjoint(sums)
            if op.name == "add" and is_narrow and (len(sums) == 2 or is_carried):
                return True
            if (
                even_once
                and op.name == "convert"
                and is_narrow
                and (is_carried or sums[0] in products)
            ):
                return True
            if is_carried:
                carried.add(op.result)
            if is_carried or op.name != "multiply":
                totals[op.result] = is_narrow
    return False


def _is_narrow(value: Value) -> bool:
    return value.type.format.is_float and value.type.format is not F32
