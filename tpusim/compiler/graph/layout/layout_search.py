"""Chooses layouts. Each wasteful array tries a few, and keeps the one that saves the most.

Costs are rough, in operations on one vreg. An array is converted wherever its reader wants another
layout than it was made in. The host converts an argument or a result for nothing, but only to a
layout with less padding, so a transpose that saves no room still runs on the chip.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from tpusim.compiler.graph.layout.dataflow import Carry, Dataflow, Reductions
from tpusim.compiler.graph.layout.layouts import (
    Layout,
    candidates,
    in_order,
    is_wasteful,
    long_axes,
    vregs,
)
from tpusim.compiler.graph.layout.propagation import Placement, is_relabelling, propagate
from tpusim.compiler.graph.tiling.tile_rules import TILE_RULES
from tpusim.ir import Op, Region, Value, ops
from tpusim.memory.layout import LANES, SUBLANES, as_matrices, hbm_bytes

_TRANSFER = 20  # a vreg's worth of elements, to or from HBM
_SHUFFLE = 8  # gathering a vreg from several others
_LAUNCH = 4000  # a kernel's latency, where a conversion splits a fusion
_MARGIN = 1  # for each vreg of elements, by which a layout must beat a simpler one

Wanted = Layout | None  # None is as written


@dataclass
class Assignment:
    flow: Dataflow
    placed: dict[Op, Placement] = field(default_factory=dict)
    hosted: dict[Value, Layout] = field(default_factory=dict)  # arguments, literals and results

    def __bool__(self) -> bool:
        return bool(self.placed or self.hosted)

    def layout(self, value: Value, op: Op | None) -> Wanted:
        """In which `op` makes or reads the array."""
        return self.placed[op].layouts.get(value) if op in self.placed else None

    def is_given(self, value: Value) -> bool:
        """Whether the host puts the array in HBM."""
        producer = self.flow.producers.get(value)
        return producer is None or isinstance(producer, ops.Preloaded)


def choose_layouts(region: Region) -> Assignment:
    chosen = Assignment(flow := Dataflow(region))
    arrays = [x for x in (*region.parameters, *flow.producers) if is_wasteful(x.type.shape)]
    tried: set[Value] = set()
    winners: dict[Hashable, list[Layout]] = {}  # a model's layers are searched only once
    for seed in sorted(arrays, key=lambda x: -vregs(x.type.shape)):
        if seed in tried:
            continue
        key = _surroundings(flow, seed)
        layouts, winners[key] = winners[key] if key in winners else _candidates(flow, seed), []
        best, most, reached = Assignment(flow), 0.0, set[Value]()
        for layout in layouts:
            trial, saving = _trial(chosen, seed, layout)
            reached.update(x for x in _reached(trial, {}) if x.type.size == seed.type.size)
            if saving > most + _MARGIN * seed.type.size / (SUBLANES * LANES):
                best, most, winners[key] = trial, saving, [layout]
        chosen.placed |= best.placed
        chosen.hosted |= best.hosted
        # An argument that only the losers reached may gain as the seed did, as a second cache does.
        tried.update(_reached(best, {}), reached.difference(region.parameters if best else ()))
    return chosen


def _surroundings(flow: Dataflow, seed: Value) -> Hashable:
    near = [
        (type(op), op.source and op.source[:2], *op.operand_types) for op in flow.neighbours(seed)
    ]
    is_known = all(op.source for op in flow.neighbours(seed))
    return (seed.type, seed in flow.region.results, *near) if is_known else seed


def _trial(chosen: Assignment, seed: Value, layout: Layout) -> tuple[Assignment, float]:
    """What would be added to `chosen` if `seed` took this layout, and what that would save."""
    trial = Assignment(chosen.flow, propagate(chosen.flow, seed, layout, chosen.placed))
    saving = sum(_op_saving(op, placement) for op, placement in trial.placed.items())
    for value, own in _reached(trial, {seed: layout}).items():
        saving += _array_saving(trial, value, None if value in chosen.hosted else own)
    return trial, saving


def _candidates(flow: Dataflow, seed: Value) -> list[Layout]:
    """Those that save a tenth of its room. The orders that its readers ask for are first."""
    shape, fmt = seed.type.shape, seed.type.format
    asked = [in_order(shape, x.axes) for x in flow.readers[seed] if isinstance(x, ops.Transpose)]
    return [
        layout
        for layout in dict.fromkeys([*asked, *candidates(shape)])
        if vregs(layout.stored(shape)) < 0.9 * vregs(shape)
        or hbm_bytes(layout.stored(shape), fmt) < 0.9 * hbm_bytes(shape, fmt)
    ]


def _reached(trial: Assignment, found: dict[Value, Layout]) -> dict[Value, Layout]:
    for placement in trial.placed.values():
        for value, layout in placement.layouts.items():
            found.setdefault(value, layout)
    return found


def _op_saving(op: Op, placement: Placement) -> float:
    def vregs_saved(value: Value) -> int:
        return vregs(value.type.shape) - vregs(placement.frame.stored(value.type.shape))

    if is_relabelling(op):
        old, new = op.operands[0].type.shape, op.result.type.shape
        return _SHUFFLE * max(vregs(old), vregs(new)) * (old[-1:] != new[-1:])
    if isinstance(op, Carry | ops.Empty):
        return 2 * _room_saving(op.result, placement.layouts[op.result])
    if isinstance(op, Reductions):
        return vregs_saved(op.operands[0]) + vregs_saved(op.result)
    return vregs_saved(op.result)


def _room_saving(value: Value, layout: Layout) -> float:
    shape, fmt = value.type.shape, value.type.format
    saved_bytes = hbm_bytes(shape, fmt) - hbm_bytes(layout.stored(shape), fmt)
    return _TRANSFER * saved_bytes / fmt.nbytes(SUBLANES * LANES)


def _array_saving(trial: Assignment, value: Value, layout: Wanted) -> float:
    """Has the host keep the array in `layout`, if it is the host's and that is better."""
    flow, is_given = trial.flow, trial.is_given(value)
    producer, readers = flow.producers.get(value), flow.readers[value]
    is_result = value in flow.region.results

    def cost(hosted: Wanted) -> float:
        made = hosted if is_given else trial.layout(value, producer)
        wanted = {trial.layout(value, op) for op in readers} | ({hosted} if is_result else set())
        if not (wanted := wanted - {made}):
            return 0
        outside = [op for op in flow.neighbours(value) if op not in trial.placed]
        total = _conversion(value, made, outside, back=True)
        return total + sum(_conversion(value, x, outside, back=False) for x in wanted)

    if layout and (is_given or is_result):
        saving = _room_saving(value, layout)
        if is_given and is_result:  # it may be copied
            saving += vregs(value.type.shape) - vregs(layout.stored(value.type.shape))
        # Kernels, gathers and updates in place find their arrays as they are written.
        is_pinned = any(
            op not in trial.placed and not _converts(op) for op in flow.neighbours(value)
        )
        is_vector = value.type.ndim == 1  # whose bytes are the same either way
        if (is_vector or (saving > 0 and not is_pinned)) and cost(layout) - saving < cost(None):
            trial.hosted[value] = layout
            return saving - cost(layout)
    return -cost(None)


def _converts(op: Op) -> bool:
    """Whether a conversion can be fused with it, or needs no kernel."""
    kind = ops.Reduce if isinstance(op, Reductions) else type(op)
    is_tiled = kind in TILE_RULES and kind is not ops.DynamicUpdateSlice
    return is_tiled or isinstance(op, ops.Preloaded)


def _conversion(value: Value, layout: Wanted, outside: list[Op], back: bool) -> float:
    """The cost of going to a layout from the written one, or back."""
    if layout is None:
        return 0
    shape = value.type.shape
    sizes, stored = layout.sizes(shape), layout.stored(shape)
    source, target = (vregs(x) for x in ((sizes, shape) if back else (shape, sizes)))
    cost = 0.0
    if len(lanes := (layout.dims or [()])[-1]) > 1:
        is_aligned = shape[lanes[-1]] % LANES == 0
        cost = _SHUFFLE * (vregs(stored) if is_aligned else SUBLANES * max(source, target))
    elif layout.folded and len(sizes) == 1:
        cost = _LAUNCH * any(_converts(op) and op.operands for op in outside)
    elif layout.folded:  # beside another reshape, its tiles would start anywhere in a row
        is_scattered = any(isinstance(op, ops.Reshape) for op in outside)
        cost = 2 * _SHUFFLE * vregs(stored) * (SUBLANES if is_scattered else 1)
    is_sorted = list(layout.axes) == sorted(layout.axes)
    if not is_sorted or (len(lanes) < 2 and as_matrices(sizes) != as_matrices(shape)):
        cost += source + _SHUFFLE * target
    products = [op for op in outside if isinstance(op, ops.Contraction)]
    return _beside_products(value, layout, products, cost) if products else cost


def _beside_products(value: Value, layout: Layout, products: Sequence[Op], cost: float) -> float:
    """What a conversion that would `cost` so much elsewhere costs at the edge of an MXU."""
    minor = long_axes(value.type.shape)[-2:]
    is_swapped = not layout.folded and layout.dims[-2:] == tuple((axis,) for axis in minor[::-1])
    maker = next((op for op in products if op.result is value), None)
    if is_swapped and isinstance(maker, ops.PlanarConvolution):
        return 0  # it computes its result that way round
    if is_swapped and all(isinstance(op, ops.DotGeneral) for op in products):
        return cost / 2  # weights can be pushed transposed, and the XLUs work beside the MXUs
    if maker and set(layout.axes[-2:]) != set(minor):
        # A product's tiles span its last two axes, so its result would go through memory first.
        cost += 2 * _TRANSFER * vregs(value.type.shape)
    return 2 * cost  # it visits its operands several times, and has little time to spare
