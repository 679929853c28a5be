"""Mosaic's rules on where a load, a store or a DMA may cut a buffer's tiles."""

from collections.abc import Iterator

from tpusim.ir import Op, Shape, Space, Value, Window, ops
from tpusim.ir.divisibility import Divisibility
from tpusim.memory.layout import LANES, SUBLANES
from tpusim.numerics.formats import BOOL

_AXES = {-1: "column", -2: "row"}


def alignment_problems(op: Op, known: Divisibility) -> Iterator[str]:
    if isinstance(op, ops.Access) and op.windows[0].buffer.space is Space.VMEM:
        yield from _access_problems(op.windows[0], known)
    elif isinstance(op, ops.DmaStart) and Space.SMEM not in [x.buffer.space for x in op.windows]:
        for end in op.windows[:2]:
            yield from _copy_problems(end, known)


def _access_problems(window: Window, known: Divisibility) -> Iterator[str]:
    """XLA's error E2003; infer_vector_layout.cc. A fixed index may be anywhere."""
    for axis, tile in _tiles_cut(window):
        start = window.starts[axis]
        if start.constant is None and known.factor(start) < tile:
            yield (
                f"a TPU cannot prove that this {_AXES[axis]} index of {_described(window)} is a "
                f"multiple of {tile} (Mosaic's error E2003); {_fix(window, axis, tile)}"
            )


def _copy_problems(window: Window, known: Divisibility) -> Iterator[str]:
    """Mosaic's checks of `tpu.memref_slice`: vllm-project/tpu-inference#3038."""
    for axis, tile in _tiles_cut(window):
        start, size = window.starts[axis], window.sizes[axis]
        if axis == -2:  # a short copy has short tiles: JAX's test_emit_pipeline_small_window
            tile = min(tile, _tile_rows(window.buffer.type, size))
        reaches_the_edge = start.constant == window.buffer.type.shape[axis] - size
        whole_tiles = f"a TPU copies whole tiles of {tile} {_AXES[axis]}s of {_described(window)}"
        if length := _length(window, axis):
            if known.factor(length) < tile:
                yield (
                    f"{whole_tiles}, and cannot prove that this copy's size is whole tiles; round "
                    f"it up and say so with multiple_of(size, {tile}), or slice a leading axis"
                )
        elif size % tile and not reaches_the_edge:
            yield f"{whole_tiles}, not {size}; copy a multiple of {tile}, or slice a leading axis"
            continue
        if start.constant is not None and start.constant % tile:
            yield f"{whole_tiles}, and this copy starts at {start.constant}; align it"
        elif known.factor(start) < tile:
            fix = _fix(window, axis, tile)
            yield f"{whole_tiles}, and cannot prove that this copy is aligned; {fix}"


def _tiles_cut(window: Window) -> Iterator[tuple[int, int]]:
    """Each tiled axis of which the window takes only a part, with the tile's size along it."""
    kind = window.buffer.type
    if window.view:  # no source says how Mosaic tiles those
        return
    if window.sizes[-1] < kind.shape[-1] or _length(window, -1):
        yield -1, LANES
    if kind.ndim > 1 and (window.sizes[-2] < kind.shape[-2] or _length(window, -2)):
        # A row of 32-bit values is a sublane of its own, and those of one column of tiles adjoin.
        is_free = _packing(kind) == 1 and (kind.shape[-1] <= LANES or window.sizes[-2] == 1)
        if not is_free:
            yield -2, _tile_rows(kind, kind.shape[-2])


def _length(window: Window, axis: int) -> Value | None:
    """Its size along an axis, if that is known only at run time."""
    return dict(window.lengths).get(axis % len(window.sizes))


def _tile_rows(kind: Shape, rows: int) -> int:
    """The least that any generation gives so many rows (`infer_tiling`, in Pallas' tpu_info.py)."""
    return min(max(1 << (rows - 1).bit_length(), _packing(kind)), SUBLANES)


def _packing(kind: Shape) -> int:
    return 1 if kind.format is BOOL else kind.format.packing  # Pallas stores a bool as an int32


def _described(window: Window) -> str:
    return f"{window.buffer.name} ({window.buffer.type})"


def _fix(window: Window, axis: int, tile: int) -> str:
    otherwise = "index a leading axis"
    if axis == -2 and _packing(window.buffer.type) > 1:
        otherwise += ", or hold the data in 32 bits"
    return f"if it is, say so with multiple_of(index, {tile}); if not, {otherwise}"
