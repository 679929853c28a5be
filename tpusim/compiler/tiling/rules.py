"""The table of ops that can be fused: for each, the step that makes a tile of its result."""

from collections.abc import Callable
from functools import partial

from tpusim.chips import Chip
from tpusim.compiler.tiling import folds, moves, products, reshapes
from tpusim.compiler.tiling.blocks import combined, positions
from tpusim.compiler.tiling.tiles import Step, Tile
from tpusim.ir import ops
from tpusim.ir.graph import Op
from tpusim.numerics import alu

ELEMENTWISE = ops.ELEMENTWISE | {"select", "convert", "bitcast"}


def _elementwise(op: Op, tile: Tile, chip: Chip) -> Step:
    passes = chip.vector_slots * chip.eup_cycles if op.name in alu.TRANSCENDENTAL else 1
    finish = partial(combined, op.name, **op.attributes)
    return Step([(x, tile) for x in op.operands], finish, passes=passes)


def _iota(op: Op, tile: Tile, _: Chip) -> Step:
    return Step([], partial(positions, op.attributes["axis"], tile), passes=0)


RULES: dict[str, Callable[[Op, Tile, Chip], Step]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "iota": _iota,
    "broadcast": moves.broadcast,
    "transpose": moves.transpose,
    "slice": moves.strided,
    "dynamic_slice": moves.dynamic_slice,
    "dynamic_update_slice": moves.dynamic_update_slice,
    "pad": moves.pad,
    "concatenate": moves.concatenate,
    "reshape": reshapes.reshape,
    "reduce": folds.reduce,
    "reduce_window": folds.reduce_window,
    "dot_general": products.dot,
    "convolution": products.convolution,
}
