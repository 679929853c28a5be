"""Checks each kernel's arguments, and estimates its VMEM so that `choose` can pick its tiles."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tpusim import Error, Shape
from tpusim import lang as tl

from . import _tiles
from ._blocks import Array
from ._tiles import LANES, SUBLANES, Axis, Sizes, Window, block_bytes, choose

# Plain NumPy, so the kernel and its reference share them. gelu is the tanh form, JAX's default.
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


def matmul(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Sizes:
    """(*batch, m, k, n), once the matrices are known to match and their batches to broadcast."""
    _require_flags(transpose_a=transpose_a, transpose_b=transpose_b)
    if min(a.ndim, b.ndim) >= 2:
        m, k = a.shape[-2:][:: -1 if transpose_a else 1]
        rows, n = b.shape[-2:][:: -1 if transpose_b else 1]
        pairs = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
        if k == rows and all(x == y or 1 in (x, y) for x, y in pairs):
            return *np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, k, n
    lhs, rhs = "k, m" if transpose_a else "m, k", "n, k" if transpose_b else "k, n"
    raise Error(f"matmul takes shapes (..., {lhs}) and (..., {rhs}), not {a.shape} and {b.shape}")


def require_machine_dtype(dtype: DTypeLike | None, scalar: Array) -> None:
    """`Shape` would widen a dtype that the machine lacks. A cast in a kernel refuses it."""
    if dtype is not None:
        scalar.astype(dtype)


def scaled_matmul(a: Array, b: Array, a_scale: ArrayLike, b_scale: ArrayLike) -> list[Array]:
    """The two scales, each as a matrix: one element, one row or one column."""
    _require_shapes("scaled_matmul takes shapes (m, k) and (k, n)", "mk kn", a, b)
    return [_scale("a_scale", a_scale, (len(a), 1)), _scale("b_scale", b_scale, (1, b.shape[1]))]


def grouped_matmul(x: Array, w: Array, group_sizes: Array) -> None:
    expected = "grouped_matmul takes shapes (m, k), (groups, k, n) and (groups,)"
    _require_shapes(expected, "mk gkn g", x, w, group_sizes)
    _require_indices(group_sizes=group_sizes)


def conv2d_windows(x: Array, w: Array, stride: int, padding: str | int) -> list[Window]:
    expected = "conv2d takes shapes (batch, height, width, in) and (height, width, in, out)"
    _require_shapes(expected, "bhwi yxio", x, w)
    stride, windows = _tiles.whole_number("stride", stride), []
    image, kernel = x.shape[1:3], w.shape[:2]
    if isinstance(padding, str) and padding.lower() not in ("same", "valid"):
        raise Error(f'padding must be "same", "valid" or a whole number, not {padding!r}')
    for size, taps in zip(image, kernel, strict=True):
        if isinstance(padding, str):
            same = max((size - 1) // stride * stride + taps - size, 0)
            zeros = same if padding.lower() == "same" else 0
        else:
            zeros = 2 * _tiles.whole_number("padding", padding, least=0)
        if size + zeros < taps:
            raise Error(f"a filter of {kernel} does not fit an image of {image}; pad it")
        windows.append(Window(size, taps, stride, zeros // 2, (size + zeros - taps) // stride + 1))
    return windows


def map_rows(
    name: str, x: Array, weights: dict[str, Array | None], reductions: int, bm: int | None
) -> tuple[Array, dict[str, Array], Sizes]:
    """`x` as matrices, the weights that were given as rows, and the tiles (bm, bn)."""
    if not x.ndim:
        raise Error(f"{name} works along the last axis, and a scalar has none")
    _require_floats(x=x)
    vectors = {key: as_row(key, w, x.shape[-1]) for key, w in weights.items() if w is not None}
    if x.ndim == 1 or x.shape[-2] % SUBLANES == 0:  # then merging the batch moves no data
        x = x.reshape(-1, x.shape[-1])
    *batch, m, n = x.shape

    def vmem_bytes(bm: int, bn: int) -> int:
        blocks = 4 * block_bytes(bm, bn, x.dtype.itemsize) + 2 * block_bytes(bm, bn, 4)
        columns = 2 * (1 + reductions) * block_bytes(bm, 1, 4)
        return blocks + columns + 3 * len(vectors) * block_bytes(1, bn, 4)

    most = max(2**17 // max(n, LANES), 16)  # enough elements to hide a DMA's latency
    rows = Axis(bm, m, SUBLANES, most, parallel=True)
    (bm,) = choose(partial(vmem_bytes, bn=n), math.prod(batch), bm=rows)
    return x, vectors, (bm, *choose(partial(vmem_bytes, bm), bn=Axis(None, n, LANES, n)))


def flash_attention(q: Array, k: Array, v: Array, causal: bool, *asked: int | None) -> Sizes:
    expected = "q as (batch, heads, seq, dim), and k and v as (batch, kv_heads, kv_seq, dim)"
    _require_shapes(f"flash_attention takes {expected}", "bhqd bgkd bgkd", q, k, v)
    _require_floats(q=q, k=k, v=v)
    _require_flags(causal=causal)
    (batch, heads, queries, dim), (_, kv_heads, keys, _) = q.shape, k.shape
    _group_size(heads, kv_heads)

    def vmem_bytes(bq: int, bk: int, bk_inner: int) -> int:
        blocks = 4 * block_bytes(bq, dim, q.dtype.itemsize)
        blocks += 2 * sum(block_bytes(bk, dim, x.dtype.itemsize) for x in (k, v))
        totals = block_bytes(bq, dim, 4) + 2 * block_bytes(bq, 1, 4)
        spills = 3 * block_bytes(bq, min(bk, bk_inner), 4) + 3 * block_bytes(bk, dim, 4)
        return blocks + 4 * totals + spills

    bq = Axis(asked[0], queries, SUBLANES, 512, parallel=True)
    bk, bk_inner = (Axis(n, keys, LANES if n is None else SUBLANES, 1024) for n in asked[1:])
    return choose(vmem_bytes, batch * heads, bq=bq, bk=bk, bk_inner=bk_inner)


def paged_attention(
    q: Array, k: Array, v: Array, lengths: Array, indices: Array, asked: int | None
) -> Sizes:
    expected = "q as (batch, heads, dim), and k and v as (kv_heads, pages, page_size, dim)"
    _require_shapes(f"paged_attention takes {expected}", "bhd gpsd gpsd", q, k, v)
    (batch, heads, dim), (kv_heads, _, page_size, _) = q.shape, k.shape
    if lengths.shape != (batch,) or indices.shape[:-1] != (batch,):
        expected = f"lengths and page_indices must have shapes ({batch},) and ({batch}, pages)"
        raise Error(f"{expected}, not {lengths.shape} and {indices.shape}")
    _require_floats(q=q, k_pages=k, v_pages=v)
    _require_indices(lengths=lengths, page_indices=indices)
    group, itemsize = _group_size(heads, kv_heads), max(k.dtype.itemsize, v.dtype.itemsize)

    def vmem_bytes(pages_per_block: int) -> int:
        tokens: int = pages_per_block * page_size
        head = 4 * block_bytes(tokens, dim, itemsize) + 2 * block_bytes(tokens, dim, 4)
        return len(k) * (head + 2 * block_bytes(group, tokens, 4) + 8 * block_bytes(group, dim, 4))

    most = min(tl.cdiv(256, page_size), 32)
    return choose(vmem_bytes, pages_per_block=Axis(asked, indices.shape[1], 1, most))


def cmem_pipeline(x: Array, w1: Array, w2: Array, slots: int, *asked: int | None) -> Sizes:
    chip, cores = tl.target()
    if not chip.cmem_bytes:
        raise Error(f"cmem_pipeline needs CMEM, and {chip.name} has none; run it on v4")
    if cores < 2:
        raise Error("cmem_pipeline needs two cores, and this run has one; run it on both of v4's")
    expected = "cmem_pipeline takes shapes (m, k), (k, hidden) and (hidden, n)"
    _require_shapes(expected, "mk kh hn", x, w1, w2)
    _require_floats(x=x, w1=w1, w2=w2)
    _tiles.whole_number("slots", slots)
    (m, k), (hidden, n), (bm, bh) = x.shape, w2.shape, asked

    def vmem_bytes(bm: int, bh: int) -> int:
        blocks = [(bm, k, x.dtype.itemsize), (k, bh, w1.dtype.itemsize), (bh, n, w2.dtype.itemsize)]
        wide = any(map(_tiles.is_split, (x, w1, w2)))  # then it spills its sums too
        inputs = sum(block_bytes(*block) for block in blocks)
        return (4 if wide else 3) * inputs + (1 + 2 * wide) * block_bytes(bm, n + 2 * bh, 4)

    return choose(vmem_bytes, bm=Axis(bm, m, SUBLANES, 512), bh=Axis(bh, hidden, LANES, 512))


def all_gather(x: Array) -> None:
    if x.ndim < 2:
        raise Error(f"all_gather takes an array of rows, not {x.shape}; reshape it to (rows, n)")
    _require_shared_out("rows of x", len(x))


def collective_matmul(x: Array, w: Array, slots: int, overlap: bool, *asked: int | None) -> Sizes:
    """The directions that it uses, and the tiles (bm, bn). Tiles of rows divide a chip's shard."""
    _require_shapes("collective_matmul takes shapes (m, k) and (k, n)", "mk kn", x, w)
    _require_flags(overlap=overlap)
    m, n = _require_shared_out("rows of x", len(x)), _require_shared_out("columns of w", w.shape[1])
    (bm, bn), k, chip = asked, len(w), tl.target().chip
    sizes = [size for size in range(SUBLANES, m, SUBLANES) if m % size == 0]
    if bm is not None and min(_tiles.whole_number("bm", bm), m) not in (*sizes, m):
        raise Error(f"bm={bm} must be a multiple of {SUBLANES} that divides a chip's {m} rows")

    def vmem_bytes(bm: int, bn: int) -> int:
        tiles = (2 * slots + 1 + _tiles.is_split(x)) * block_bytes(bm, k, x.dtype.itemsize)
        weights = (2 + 2 * _tiles.is_split(w)) * block_bytes(k, bn, w.dtype.itemsize)
        return tiles + weights + 4 * block_bytes(bm, bn, 4)

    # An even number of tiles uses both directions, and tall ones fetch `w` less often.
    fitting = [size for size in (*sizes, m) if vmem_bytes(size, LANES) <= chip.vmem_bytes]
    best = max(
        fitting, key=lambda size: (size <= 512, m // size % 2 == 0, -abs(size - 512)), default=m
    )
    bm = best if bm is None else min(bm, m)
    widths = _tiles.candidates("bn", Axis(bn, n, LANES, max(2**30 // (bm * k), chip.mxu_size)))
    bn = max((x for x in widths if vmem_bytes(bm, x) <= chip.vmem_bytes), default=widths[0])
    return 2 - m // bm % 2, bm, bn


def _require_shared_out(what: str, count: int) -> int:
    """Gives each chip's share."""
    if count % (chips := tl.axis_size()):
        raise Error(f"{chips} chips cannot share the {count} {what} evenly; pad them")
    return count // chips


def as_activation(name: str | None) -> Callable[[Array], Array]:
    if name is None:
        return lambda x: x
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise Error(f"unknown activation {name!r}; choose from {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def as_epsilon(eps: object) -> float:
    if isinstance(eps, bool) or not isinstance(eps, Real) or not 0 <= float(eps) < np.inf:
        raise Error(f"eps must be a finite number, 0 or more, not {eps!r}")
    return float(eps)


def as_row(name: str, vector: ArrayLike, size: int) -> Array:
    if np.shape(vector) not in ((size,), (1, size)):
        raise Error(f"{name} must have shape ({size},) or (1, {size}), not {np.shape(vector)}")
    return np.reshape(vector, (1, size))


def _scale(name: str, scale: ArrayLike, channels: tuple[int, int]) -> Array:
    shape, vector = np.shape(scale), (max(channels),)
    if shape not in ((), (1,), (1, 1), vector, channels):
        raise Error(f"{name} must be one number, or have shape {vector} or {channels}, not {shape}")
    return np.reshape(scale, (1, 1, *shape)[-2:])


def is_float(array: Array | Shape) -> bool:
    return "float" in array.dtype.name  # NumPy has no kind for bf16, FP8 or int4


def keeps_integers(bias: Array | None, activation: str | None) -> bool:
    """Whether an integer matmul is still an integer after this bias and activation."""
    return activation in (None, "relu") and (bias is None or not is_float(bias))


def _group_size(heads: int, kv_heads: int) -> int:
    if heads % kv_heads:
        raise Error(f"q has {heads} heads, which is not a multiple of the {kv_heads} of k and v")
    return heads // kv_heads


def _require_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, int | np.bool_) or value not in (False, True):
            raise Error(f"{name} must be true or false, not {value!r}")


def _require_shapes(expected: str, subscripts: str, *arrays: Array) -> None:
    """As in einsum, each array has a letter for each axis, and a letter has one size."""
    sizes: dict[str, int] = {}
    for letters, x in zip(subscripts.split(), arrays, strict=True):
        if len(letters) != x.ndim or tuple(map(sizes.setdefault, letters, x.shape)) != x.shape:
            *others, last = (str(array.shape) for array in arrays)
            raise Error(f"{expected}, not {', '.join(others)} and {last}")


def _require_floats(**arrays: Array) -> None:
    for name, array in arrays.items():
        if not is_float(array):
            raise Error(f"{name} is {array.dtype}; cast it to f32, bf16, f16 or FP8")


def _require_indices(**arrays: Array) -> None:
    for name, array in arrays.items():
        if array.dtype.kind not in "iu":
            raise Error(f"{name} is {array.dtype}; make it int32")
