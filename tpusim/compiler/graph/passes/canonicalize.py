"""Leaves each op in the one form that has a rule for its tiles."""

import math
from dataclasses import replace

from tpusim.chips import Chip
from tpusim.compiler.graph.passes import movement_simplifier
from tpusim.compiler.graph.passes.dce import eliminate_dead_code
from tpusim.compiler.graph.passes.rewriter import Rewriter
from tpusim.compiler.graph.tiling import convolution_tiles, reshape_tiles
from tpusim.compiler.graph.tiling.cost_estimate import estimate
from tpusim.compiler.graph.tiling.emitter import Tiling
from tpusim.compiler.graph.tiling.planar_tiles import MAX_PLANES
from tpusim.compiler.graph.tiling.step_plan import least_plans
from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.builder import emit
from tpusim.ir.verifier import verified
from tpusim.trace import data_movement, hlo
from tpusim.trace.numpy import manipulation
from tpusim.trace.tracer import Array

_MAX_PARTS = 16  # of a concatenate
_MIN_FRAME = 16  # elements; fewer would leave too many lanes idle


def canonicalize(region: Region, chip: Chip) -> Region:
    region = verified(eliminate_dead_code(_Canonical().run(region)))
    if all(_has_tiles(op, chip) for op in region.walk() if isinstance(op, ops.Reshape)):
        return region
    return verified(_Reshapes(chip).run(region))


class _Canonical(Rewriter):
    def replace(self, op: Op) -> Value | None:
        if isinstance(op, ops.DotGeneral):
            return _dot(op)
        if isinstance(op, ops.Convolution) and op.groups > 1:
            return _grouped(op)
        if type(op) is ops.Convolution and _has_few_channels(op):
            return _in_frames(op) or ops.PlanarConvolution.instead_of(op, self.emit)
        if isinstance(op, ops.Transpose | ops.Reshape):
            return movement_simplifier.RULES[type(op)](self, op)
        if isinstance(op, ops.Concatenate) and len(op.operands) > _MAX_PARTS:
            parts = (
                self.emit(op.on(*op.operands[first : first + _MAX_PARTS]))
                for first in range(0, len(op.operands), _MAX_PARTS)
            )
            return self.emit(op.on(*parts))
        return None


class _Reshapes(Rewriter):
    """A reshape that no tile suits becomes a chain of simpler ones, which can each be a kernel."""

    def __init__(self, chip: Chip) -> None:
        super().__init__()
        self.chip = chip

    def replace(self, op: Op) -> Value | None:
        if not isinstance(op, ops.Reshape) or _has_tiles(op, self.chip):
            return None
        halfway = self.emit(ops.Reshape(op.operands, shape=reshape_tiles.halfway(op)))
        return self.emit(op.on(halfway))


def _has_tiles(op: Op, chip: Chip) -> bool:
    return reshape_tiles.is_one_link(op) or fits_alone(op, chip)


def fits_alone(op: Op, chip: Chip) -> bool:
    """Whether a kernel of this one op is likely to fit in VMEM."""
    return any(
        estimate(plan, Tiling(plan.sizes, False, 2), 1)[1] <= chip.vmem_limit_bytes
        for plan in least_plans(op, chip)
    )


def _dot(op: ops.DotGeneral) -> Value:
    """As [*batch, *rows, k] times [*batch, k, n]."""
    a, b = map(Array, op.operands)
    (a_batch, b_batch), (a_inner, b_inner) = op.batch, op.contracting
    batch, k = [a.shape[axis] for axis in a_batch], math.prod(a.shape[axis] for axis in a_inner)
    rows = [a.shape[axis] for axis in op.free_axes(0)] or [1]
    if rows[-1] == 1 < math.prod(rows):  # as in decode, where a vreg would hold only one sequence
        rows = [size for size in rows if size > 1]
    a = data_movement.transpose(a, [*a_batch, *op.free_axes(0), *a_inner]).reshape(*batch, *rows, k)
    b = data_movement.transpose(b, [*b_batch, *b_inner, *op.free_axes(1)]).reshape(*batch, k, -1)
    product = hlo.dot_general(a, b, ([a.ndim - 1], [len(batch)]), [range(len(batch))] * 2)
    return data_movement.reshape(product, op.result.type.shape).value


def _has_few_channels(op: ops.Convolution) -> bool:
    """A window over most of a row, as in a filter's gradient, has too few places to fill lanes."""
    (*_, width, channels), taps = op.operands[0].type.shape, op.operands[1].type.shape[-3]
    return channels <= MAX_PLANES and 2 * ((taps - 1) * op.dilations[-1] + 1) <= width


def _in_frames(op: ops.Convolution) -> Value | None:
    """A signal at a long stride: the samples that always share a window become channels."""
    (x, w), stride = map(Array, op.operands), op.strides[-1]
    (batch, length, *_), (taps, *_, channels, filters) = x.shape, w.shape
    frame = math.gcd(taps, stride)
    if op.dilations != (1,) or frame * channels < _MIN_FRAME or op.useful_taps:
        return None
    ((before, _),), span = op.padding, (op.result.type.shape[1] - 1) * stride + taps
    x = hlo.pad(x, 0, [(0, 0), (before, span - before - length), (0, 0)])
    frames, weights = x.reshape(batch, span // frame, -1), w.reshape(taps // frame, -1, filters)
    return hlo.convolution(frames, weights, [stride // frame], [(0, 0)], [1]).value


def _grouped(op: ops.Convolution) -> Value:
    """One convolution for each group, unless a single kernel can take them all."""
    (x, w), groups = map(Array, op.operands), op.groups

    def convolve(x: Array, w: Array, groups: int = 1) -> Array:
        return Array(emit(replace(op, operands=(x.value, w.value), groups=groups)))

    if w.shape[-2] == 1:
        if w.shape[-1] > groups:
            x = manipulation.repeat(x, w.shape[-1] // groups, -1)
        return convolve(x, w, w.shape[-1]).value
    if convolution_tiles.keeps_groups(op):
        return convolve(x, w, groups).value
    pairs = zip(manipulation.split(x, groups, -1), manipulation.split(w, groups, -1), strict=True)
    parts = [convolve(*pair) for pair in pairs]
    while len(parts) > 1:
        cuts = range(0, len(parts), _MAX_PARTS)
        parts = [data_movement.concatenate(parts[at : at + _MAX_PARTS], -1) for at in cuts]
    return parts[0].value
