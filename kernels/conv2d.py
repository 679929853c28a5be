"""A convolution as a matmul, whose patches are gathered in vregs and never stored in HBM.

The inputs of neighbouring output blocks overlap, which one block spec cannot say. So the image is
passed many times: once for each row that a step reads, and for each piece of that row.
"""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tpusim import Error, Shape
from tpusim import lang as tl

from ._checks import whole_number
from ._masks import keep_first, positions
from ._refs import with_refs
from ._tiles import LANES, SUBLANES, Axis, block_bytes, choose, round_up
from .matmul import accumulator_dtype


class _Slide(NamedTuple):
    """How the filter moves along one axis of the image."""

    size: int
    taps: int
    stride: int
    before: int  # zeros
    outputs: int

    def span(self, outputs: int) -> int:
        """How many inputs lie under a run of outputs."""
        return (outputs - 1) * self.stride + self.taps

    def under(self, tap: int, outputs: int) -> slice:
        return slice(tap, tap + (outputs - 1) * self.stride + 1, self.stride)


def reference(x: Any, w: Any, *, stride: int = 1, padding: str | int = "same") -> Any:
    down, across = slides = _slides(x, w, stride, padding)
    x = np.pad(x, [(0, 0), *((s.before, s.span(s.outputs)) for s in slides), (0, 0)])
    patches = [
        x[:, down.under(dy, down.outputs), across.under(dx, across.outputs)]
        for dy, dx in np.ndindex(w.shape[:2])
    ]
    return np.concatenate(patches, axis=-1) @ w.reshape(-1, w.shape[3])


@tl.with_reference(reference)
def conv2d(
    x: Any,
    w: Any,
    *,
    stride: int = 1,
    padding: str | int = "same",
    bb: int | None = None,
    bh: int | None = None,
    bw: int | None = None,
    bk: int | None = None,
    bn: int | None = None,
    out_dtype: Any = None,
) -> Any:
    """Images `x` [batch, height, width, in] correlated with filters `w` [height, width, in, out].

    `padding` is "same", "valid", or the zeros on each side. A step adds `bk` input channels to an
    output block of [bb, bh, bw, bn].
    """
    down, across = _slides(x, w, stride, padding)
    batch, (*_, k, n), acc_dtype = x.shape[0], w.shape, accumulator_dtype(x, w)
    shape = (batch, down.outputs, across.outputs, n)
    out = Shape(shape, acc_dtype if out_dtype is None else out_dtype)
    bb, bh, bw, bk, bn = _tiles(x, w, out, down, across, bb, bh, bw, bk, bn)
    wide = round_up(bw, SUBLANES)  # so that each row of patches starts a vreg
    rows = sorted({y * stride + dy for y in range(bh) for dy in range(down.taps)})
    pieces = _pieces(across, bw)

    def body(x_refs: list[tl.Ref], w_ref: tl.Ref, out_ref: tl.Ref, acc_ref: tl.Ref) -> None:
        i, j, step = (tl.program_id(axis) for axis in (2, 3, 4))

        def windows(row: int, refs: list[tl.Ref]) -> Any:
            """What each column of the filter sees of a row of the images, as [bb, wide, bk]."""
            line = np.concatenate([ref[...] for ref in refs], axis=1)
            y = i * bh * stride + row - down.before
            inside = (y >= 0) & (y < down.size)
            if bw < across.outputs:
                at = positions(line, 1) + (j * bw * stride + pieces[0].start)
                inside = inside & ((at >= 0) & (at < across.size))
            if k % bk:
                inside = inside & (positions(line, 2) < k - step * bk)
            skip = -across.before - pieces[0].start
            zeros = (max(-skip, 0), max(skip + across.span(wide) - line.shape[1], 0))
            line = np.pad(np.where(inside, line, 0), ((0, 0), zeros, (0, 0)))[:, max(skip, 0) :]
            return [line[:, across.under(dx, wide)] for dx in range(across.taps)]

        seen = {row: windows(row, x_refs[at :: len(rows)]) for at, row in enumerate(rows)}
        patches = [
            np.stack([seen[y * stride + dy][dx] for y in range(bh)], axis=1)
            for dy, dx in np.ndindex(w.shape[:2])
        ]
        filters = w_ref[...].reshape(-1, bk, bn)
        if k % bk:
            filters = keep_first(k - step * bk, filters, 1)
        if bk % LANES:  # joining the patches would move every lane
            total = reduce(np.add, map(np.matmul, patches, filters))[:, :, :bw]
        else:
            total = (np.concatenate(patches, axis=3) @ filters.reshape(-1, bn))[:, :, :bw]
        if bk < k:
            total = acc_ref[...] = total + np.where(step == 0, 0, acc_ref[...])
        out_ref[...] = total.astype(out.dtype)

    def x_spec(row: int, piece: range) -> tl.BlockSpec:
        def index_map(f: Any, b: Any, i: Any, j: Any, step: Any) -> Any:
            y, column = i * bh * stride + row - down.before, j * bw * stride + piece.start
            # Outside the image any block will do: it is masked.
            y, column = np.clip(y, 0, down.size - 1), np.clip(column, 0, across.size - 1)
            return b, y, column // len(piece), step

        return tl.BlockSpec((bb, None, len(piece), bk), index_map)

    x_specs = [x_spec(row, piece) for piece in pieces for row in rows]
    return tl.kernel(
        with_refs(body, x_refs=x_specs, acc_ref=bk < k),
        out,
        grid=list(map(tl.cdiv, (n, *shape[:3], k), (bn, bb, bh, bw, bk))),
        in_specs=[
            *x_specs,
            tl.BlockSpec((*w.shape[:2], bk, bn), lambda f, b, i, j, step: (0, 0, step, f)),
        ],
        out_specs=tl.BlockSpec((bb, bh, bw, bn), lambda f, b, i, j, step: (b, i, j, f)),
        scratch_shapes=[tl.VMEM((bb, bh, bw, bn), acc_dtype)] * (bk < k),
        dimension_semantics=["parallel"] * 4 + ["arbitrary"],
        cost_estimate=tl.CostEstimate(flops=2 * out.size * w.size // n),
        name="conv2d",
    )(*[x] * len(x_specs), w)


def _slides(x: Any, w: Any, stride: Any, padding: Any) -> list[_Slide]:
    if x.ndim != 4 or w.ndim != 4 or x.shape[3] != w.shape[2]:
        raise Error(
            "conv2d takes shapes (batch, height, width, in) and (height, width, in, out), not "
            f"{x.shape} and {w.shape}"
        )
    stride, slides = whole_number("stride", stride), []
    if isinstance(padding, str) and padding.lower() not in ("same", "valid"):
        raise Error(f'padding must be "same", "valid" or a whole number, not {padding!r}')
    for size, taps in zip(x.shape[1:3], w.shape[:2], strict=True):
        if not isinstance(padding, str):
            zeros = 2 * whole_number("padding", padding, least=0)
        else:
            same = max((size - 1) // stride * stride + taps - size, 0)
            zeros = same if padding.lower() == "same" else 0
        if size + zeros < taps:
            raise Error(
                f"a filter of {w.shape[:2]} does not fit an image of {x.shape[1:3]}; pad it"
            )
        slides.append(_Slide(size, taps, stride, zeros // 2, (size + zeros - taps) // stride + 1))
    return slides


def _pieces(across: _Slide, bw: int) -> list[range]:
    """The blocks of columns that a step reads, counted from its own: one, and halos beside it."""
    if bw == across.outputs:
        return [range(across.size)]
    own = bw * across.stride
    left = range(-round_up(across.before, SUBLANES), 0, SUBLANES)
    right = range(own, across.span(bw) - across.before, SUBLANES)
    return [range(at, at + (SUBLANES if at else own)) for at in (*left, 0, *right)]


def _tiles(
    x: Any, w: Any, out: Shape, down: _Slide, across: _Slide, *asked: Any
) -> tuple[int, ...]:
    (batch, height, width, n), k, taps = out.shape, w.shape[2], down.taps * across.taps
    terms = 3 if 4 in (x.dtype.itemsize, w.dtype.itemsize) else 1  # of spills, at most

    def vmem_bytes(bb: int, bh: int, bw: int, bk: int, bn: int) -> int:
        lines, pixels = bb * down.span(bh), bb * bh * round_up(bw, SUBLANES)
        columns = sum(round_up(len(piece), 32) for piece in _pieces(across, bw))
        images = block_bytes(lines * columns, bk, x.dtype.itemsize)
        filters = taps * block_bytes(bk, bn, w.dtype.itemsize)
        results = 2 * bb * bh * block_bytes(bw, bn, out.dtype.itemsize) + block_bytes(pixels, bn, 8)
        windows = block_bytes(lines * round_up(bw, SUBLANES), across.taps * bk, 4)
        spills = windows + terms * block_bytes(pixels, taps * bk, 2)
        spills += (terms > 1 or k % bk > 0) * terms * block_bytes(taps * bk, bn, 2)
        return int(2 * (images + filters) + results + spills)

    bb, bh, bw, bk, bn = asked
    pixels, row = 1024, round_up(min(width, 256), SUBLANES)  # in a block, and in each of its rows
    return choose(
        vmem_bytes,
        1,
        bb=Axis(bb, batch, 1, max(pixels // (row * height), 1), parallel=True),
        bh=Axis(bh, height, 1, min(pixels // row, 16), parallel=True),
        bw=Axis(bw, width, SUBLANES, 256, parallel=True),
        bk=Axis(bk, k, LANES, 1024),
        bn=Axis(bn, n, LANES, 512, parallel=True),
    )
