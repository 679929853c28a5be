"""The table of ops that can be fused: for each, the step that makes a tile of its result."""

from collections.abc import Callable
from functools import partial

from tpusim.chips import Chip
from tpusim.compiler.graph.tiling import dot_tiles, movement_tiles, reduction_tiles, reshape_tiles
from tpusim.compiler.graph.tiling.oriented_blocks import combined, positions
from tpusim.compiler.graph.tiling.tiles import Step, Tile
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
    "broadcast": movement_tiles.broadcast,
    "transpose": movement_tiles.transpose,
    "slice": movement_tiles.strided,
    "dynamic_slice": movement_tiles.dynamic_slice,
    "dynamic_update_slice": movement_tiles.dynamic_update_slice,
    "pad": movement_tiles.pad,
    "concatenate": movement_tiles.concatenate,
    "reshape": reshape_tiles.reshape,
    "reduce": reduction_tiles.reduce,
    "reduce_window": reduction_tiles.reduce_window,
    "dot_general": dot_tiles.dot,
    "convolution": dot_tiles.convolution,
}
