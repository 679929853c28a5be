"""The kinds of measurement: the columns that mark each, and the program that replays it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import tpusim
from tpusim import Shape, kernels
from tpusim import lang as tl

Fields = Mapping[str, Any]

_BLOCKS = ("bq", "bk", "bk_inner")  # the tiles of attention


@dataclass(frozen=True)
class Replay:
    program: Callable[..., Any]
    inputs: tuple[Shape, ...]
    flops: int  # on the MXUs
    least_bytes: int  # each input read once, and the output written once
    tuned: bool = False  # the tiles are the tuner's, within the chip's usual VMEM limit
    copied_bytes: int = 0  # read and written by the copies that the timing is assumed to include


@dataclass(frozen=True)
class Kind:
    name: str
    columns: tuple[str, ...]
    replay: Callable[[Fields], Replay]
    target: float  # for the mean absolute error


def _bf16(*shape: int) -> Shape:
    return Shape(shape, "bf16")


def _matmul(row: Fields) -> Replay:
    m, k, n = row["m"], row["k"], row["n"]
    tiles = {name: row[name] for name in ("bm", "bk", "bn") if name in row}
    program = partial(kernels.matmul, out_dtype="bf16", **tiles)
    sizes = 2 * m * k * n, 2 * (m * k + k * n + m * n)
    return Replay(program, (_bf16(m, k), _bf16(k, n)), *sizes, tuned=not tiles)


def _scale(x: Any, *, bm: int, bn: int) -> Any:
    def body(x_ref: tl.Ref, out_ref: tl.Ref) -> None:
        out_ref[...] = x_ref[...] * 2

    spec = tl.BlockSpec((bm, bn), lambda i, j: (i, j))
    grid = tl.cdiv(x.shape[0], bm), tl.cdiv(x.shape[1], bn)
    semantics = ("parallel", "parallel")
    call = tl.kernel(
        body, x, grid=grid, in_specs=[spec], out_specs=spec, dimension_semantics=semantics
    )
    return call(x)


def _vector(row: Fields) -> Replay:
    m, n, op = row["m"], row["n"], row["op"].replace("_", "")
    programs = {
        "scale": (partial(_scale, bm=min(row["bm"], m), bn=min(row["bn"], n)), ()),
        "softmax": (partial(kernels.softmax, bm=row["bm"]), ()),
        "rmsnorm": (partial(kernels.rms_norm, bm=row["bm"]), (_bf16(n),)),
        "layernorm": (partial(kernels.layer_norm, bm=row["bm"]), (_bf16(n), _bf16(n))),
    }
    if op not in programs:
        raise tpusim.Error(f"the op {row['op']!r} is unknown; use {', '.join(programs)}")
    program, weights = programs[op]
    return Replay(program, (_bf16(m, n), *weights), 0, 4 * m * n)


def _copied(x: Any) -> Any:
    whole = tl.BlockSpec(memory_space=tl.HBM)
    return tl.kernel(lambda x, out: tl.sync_copy(x, out), x, in_specs=[whole], out_specs=whole)(x)


def _plain_bytes(count: int) -> Shape:
    return Shape((tl.cdiv(count, 512), 128), "int32")


def _copy(row: Fields) -> Replay:
    return Replay(_copied, (_plain_bytes(row["bytes"]),), 0, 2 * row["bytes"])


def _attention(row: Fields) -> Replay:
    """Models keep heads beside the head dimension, so the timings are assumed to take in four
    changes of layout: of q, k, v and the result. Each is replayed as one copy in HBM."""
    tiles = {name: row[name] for name in _BLOCKS}
    q = _bf16(row["batch"], row["heads"], row["seq"], row["dim"])

    def program(q: Any, *relaid: Any) -> Any:
        out = kernels.flash_attention(q, q, q, causal=bool(row["causal"]), **tiles)
        return out, *map(_copied, relaid)

    flops = 4 * q.size * row["seq"] // (2 if row["causal"] else 1)
    copies = [_plain_bytes(2 * q.size)] * row.get("copies", 4)
    return Replay(program, (q, *copies), flops, 8 * q.size, copied_bytes=4 * q.size * len(copies))


# A file is of the kind whose columns it has.
KINDS = (
    Kind("attention", ("batch", "heads", "seq", "dim", "causal", *_BLOCKS), _attention, 0.2),
    Kind("tiled matmul", ("m", "k", "n", "bm", "bk", "bn"), _matmul, 0.1),
    Kind("vector", ("op", "m", "n", "bm", "bn"), _vector, 0.05),
    Kind("compiled matmul", ("m", "k", "n"), _matmul, 0.15),
    Kind("copy", ("bytes",), _copy, 0.1),
)
