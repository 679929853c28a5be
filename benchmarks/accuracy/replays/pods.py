"""Work on many chips. It has no roofline."""

from functools import partial
from typing import Any

from benchmarks.accuracy.replays.replay import Fields, PodReplay, bf16, named
from tpusim import Chip, Shape, nn, pod


def collective(row: Fields) -> PodReplay:
    """Collectives that run at once on the same links are replayed as one."""
    sizes = zip("xyz", row["group"], strict=False)
    axes = [f"{axis}:{size}" for axis, size in sizes if size > 1]
    time = partial(pod.collective, row["op"], row["concurrent"] * row["bytes"], axes=axes)
    return lambda chip: time(chip, row["topology"]).seconds


def sharded_matmul(row: Fields) -> PodReplay:
    """The partial products are summed in f32, and only then rounded."""
    results = {"all_reduce": ("data", None), "reduce_scatter": ("data", "tensor")}
    summed, specs = named(results, row["op"], "op"), [("data", "tensor"), ("tensor", None)]

    def product(a: Any, b: Any) -> Any:
        return pod.constrain(a @ b, summed).astype(a.dtype)

    inputs = bf16(row["m"], row["k"]), bf16(row["k"], row["n"])
    return partial(_seconds, row, product, *inputs, specs=specs, overlap=False)


def _seconds(row: Fields, *call: Any, **options: Any) -> float:
    *program, chip = call
    mesh = {axis: row[axis] for axis in ("data", "tensor")}
    return pod.run(*program, mesh=mesh, chip=chip, topology=row["topology"], **options).seconds


def _decode_layer(x: Any, keys: Any, values: Any, *weights: Any) -> Any:
    q, k, v, out, gate, up, down = (w.astype(x.dtype) for w in weights)
    batch, groups, _, dim = keys.shape
    normed = nn.rms_norm(x)
    queries = (normed @ q).astype(x.dtype).reshape(batch, groups, -1, dim)
    scores = nn.softmax(queries @ keys.astype(x.dtype).swapaxes(-1, -2) * dim**-0.5)
    attended = (scores.astype(x.dtype) @ values.astype(x.dtype)).astype(x.dtype)
    x = x + (attended.reshape(batch, -1) @ out).astype(x.dtype)
    hidden = nn.silu(nn.rms_norm(x) @ gate) * (nn.rms_norm(x) @ up)
    return x + (hidden.astype(x.dtype) @ down).astype(x.dtype), normed @ k, normed @ v


def decode_step(row: Fields) -> PodReplay:
    """The cache is taken to be full and in int8. Each chip has at least one head of it."""
    width, hidden, dim = row["width"], row["hidden"], row["width"] // row["heads"]
    groups, int8 = max(row["kv_heads"], row["tensor"]), partial(Shape, dtype="int8")
    x, cache = bf16(row["batch"], width), int8((row["batch"], groups, row["context"], dim))
    rows, columns, heads = ("tensor", None), (None, "tensor"), ("data", "tensor", None, None)
    weights = [((width, n), columns) for n in (width, groups * dim, groups * dim)]
    weights += [((width, width), rows), *[((width, hidden), columns)] * 2, ((hidden, width), rows)]
    arrays = [x, cache, cache, *(int8(shape) for shape, _ in weights)]
    specs = [("data", None), heads, heads, *(spec for _, spec in weights)]

    def seconds(chip: Chip) -> float:
        layer = _seconds(row, _decode_layer, *arrays, chip, specs=specs)
        head = lambda x, w: x @ w.astype(x.dtype), x, int8((width, row["vocab"]))
        return row["layers"] * layer + _seconds(row, *head, chip, specs=[specs[0], columns])

    return seconds
