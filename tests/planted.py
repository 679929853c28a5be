"""Programs of realistic sizes with bugs to switch on, each beside a reference with its own code."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import tpusim
from tpusim import Shape, nn
from tpusim import lang as tl

f32 = np.float32

# These spoil any program's result.
SPOILERS = {
    "zeroed": lambda y: y * 0,
    "negated": lambda y: -y,
    "1% high": lambda y: y * 1.01,
    "1% low": lambda y: y * 0.99,
}


def finish(y, bug, dtype):
    return SPOILERS.get(bug, lambda y: y)(y.astype(f32)).astype(dtype)


def without(x, axis, index):
    return np.where(tl.iota(x.shape, axis) == index, 0, x)


def by_rows(formula, x, *whole, width=None):
    """`formula` on each block of 64 rows of `x`."""

    def body(*refs):
        refs[-1][...] = formula(*(ref[...] for ref in refs[:-1]))

    def rows(n):
        return tl.BlockSpec((64, n), lambda i: (i, 0))

    out = Shape((len(x), width or x.shape[1]), x.dtype)
    specs = [rows(x.shape[1]), *[tl.BlockSpec()] * len(whole)]
    return tl.kernel(body, out, grid=len(x) // 64, in_specs=specs, out_specs=rows(out.shape[1]))(
        x, *whole
    )


def total(x, bug):
    def body(x_ref, out_ref):
        step, block = tl.program_id(0), x_ref[...].astype(f32)

        @tl.when(step == (1 if bug == "late reset" else 0))
        def _():
            out_ref[...] = 0

        if bug == "late reset":
            tl.when(step == 0)(lambda: out_ref.__setitem__(..., 0))
        if bug == "dropped term":
            first = (step == 2) & (tl.iota(block.shape, 0) == 5)
            block = np.where(first, without(block, 1, 77), block)
        block = without(block, 0, 31) if bug == "dropped rows" else block
        grown = out_ref[...] + finish(block.sum(keepdims=True), bug, f32)
        out_ref[...] = grown.astype(bfloat16).astype(f32) if bug == "bf16 total" else grown

    spec = tl.BlockSpec((32, x.shape[1]), lambda i: (i // 2 * 2 if bug == "wrong block" else i, 0))
    return tl.kernel(body, Shape((1, 1), f32), grid=len(x) // 32, in_specs=[spec])(x)


def matmul(a, b, bug):
    steps = a.shape[1] // 512

    def body(a_ref, b_ref, out_ref, acc_ref):
        step, left = tl.program_id(0), a_ref[...]
        tl.when(step == 0)(lambda: acc_ref.__setitem__(..., 0))
        if bug == "dropped term":
            left = np.where(step == 3, without(left, 1, 9), left)
        left = left.astype(float8_e4m3fn) if bug == "fp8 operand" else left
        acc_ref[...] = (acc_ref[...] + left @ b_ref[...]).astype(acc_ref.dtype)
        last = steps - 2 if bug == "early store" else steps - 1
        tl.when(step == last)(lambda: out_ref.__setitem__(..., finish(acc_ref[...], bug, f32)))

    shape = len(a), b.shape[1]
    return tl.kernel(
        body,
        Shape(shape, f32),
        grid=steps,
        in_specs=[
            tl.BlockSpec((len(a), 512), lambda k: (0, k)),
            tl.BlockSpec((512, shape[1]), lambda k: (k // 2 * 2 if bug == "wrong block" else k, 0)),
        ],
        scratch_shapes=[tl.VMEM(shape, bfloat16 if bug == "bf16 total" else f32)],
    )(a, b)


def mlp(x, *weights, bug):
    def formula(h, *weights):
        for layer, w in enumerate(weights):
            h = without(h, 1, 100) if (bug, layer) == ("dropped term", 1) else h
            h = h.astype(float8_e4m3fn) if (bug, layer) == ("fp8 operand", 2) else h
            h = h @ (w.T if (bug, layer) == ("transposed", 2) else w)
            if layer < 3:
                h = np.maximum(h, 0.01 * h if (bug, layer) == ("leaky", 0) else 0).astype(x.dtype)
        return finish(h, bug, x.dtype)

    return by_rows(formula, x, *weights)


def mlp_reference(h, *weights):
    for w in weights[:-1]:
        h = np.maximum(h @ w, 0)
    return h @ weights[-1]


def softmax(x, bug):
    def formula(block):
        wide = block.astype(f32)
        shifted = wide - wide.max(1, keepdims=True)
        powers = np.exp2(shifted * (1.44 if bug == "rough constant" else np.log2(np.e)))
        counted = without(powers, 1, 1023) if bug == "dropped term" else powers
        sums = counted.sum(1, keepdims=True) + (0.01 if bug == "epsilon" else 0)
        return finish(powers * (1 / sums), bug, x.dtype)

    return by_rows(formula, x)


def softmax_reference(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def layer_norm(x, gain, bug):
    """All of it is in the format of `x`."""

    def formula(block, gain):
        centred = block if bug == "no mean" else block - block.mean(1, keepdims=True)
        variance = np.var(block, 1, ddof=bug == "ddof", keepdims=True)
        scale = tl.rsqrt(variance + (1e-3 if bug == "epsilon" else 1e-5))
        return finish(centred * scale * (1 + gain), bug, x.dtype)

    return by_rows(formula, x, gain)


def layer_norm_reference(x, gain):
    x, gain = x.astype(np.float64), gain.astype(np.float64)
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * (1 + gain)


def attention(q, k, v, bug):
    """Online, and with the queries scaled where the reference scales the scores."""

    def formula(block, k, v):
        block = block * (127 if bug == "rough constant" else 128) ** -0.5
        top, weight, out = -1e30, 0, 0
        for start in range(0, len(k), 128):
            scores = block @ k[start : start + 128].T
            ahead = tl.iota(scores.shape, 1) + start - tl.iota(scores.shape, 0)
            seen = ahead <= tl.program_id(0) * 64 + (bug == "mask off by one")
            scores = np.where(seen, scores, -1e30)
            new_top = np.maximum(top, scores.max(1, keepdims=True))
            powers, fade = np.exp(scores - new_top), np.exp(top - new_top)
            top, weight = new_top, weight * fade + powers.sum(1, keepdims=True)
            out = out * (1 if bug == "no rescale" else fade)
            out = out + powers.astype(q.dtype) @ v[start : start + 128]
        return finish(out / weight, bug, q.dtype)

    return by_rows(formula, q, k, v)


def attention_reference(q, k, v):
    return softmax_reference(np.where(np.tri(len(q), dtype=bool), q @ k.T / 128**0.5, -np.inf)) @ v


def conv(x, w, bug):
    """A graph, with no kernel of its own."""
    padding = [(0, 2), (1, 1)] if bug == "padding" else "same"
    w = w[::-1] if bug == "flipped" else w
    w = w * (np.arange(32) != 7)[:, None].astype(w.dtype) if bug == "dropped term" else w
    y = nn.conv(x, w, padding=padding)
    return finish(y * nn.sigmoid(y * (1.02 if bug == "rough constant" else 1)), bug, x.dtype)


def conv_reference(x, w):
    x = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    y = sum(x[:, i : i + 28, j : j + 28] @ w[i, j] for i, j in np.ndindex(3, 3))
    return y / (1 + np.exp(-y))


class Family(NamedTuple):
    program: Callable
    reference: Callable
    shapes: list  # each with its scale, if that is not 1
    bugs: list


def whole_sum(x):
    return x.sum(keepdims=True)


FAMILIES = {
    "sum of 512x512": Family(
        total, whole_sum, [(512, 512)], ["late reset", "dropped rows", "bf16 total", "wrong block"]
    ),
    "sum of 32,768": Family(total, whole_sum, [(128, 256)], ["dropped term"]),
    "matmul": Family(
        matmul,
        np.matmul,
        [(64, 4096), (4096, 128)],
        ["dropped term", "fp8 operand", "early store", "wrong block", "bf16 total"],
    ),
    "dot of 32,768": Family(matmul, np.matmul, [(8, 32768), (32768, 8)], ["dropped term"]),
    "mlp": Family(
        mlp,
        mlp_reference,
        [(64, 256), *[((256, 256), 1 / 16)] * 4],
        ["dropped term", "fp8 operand", "transposed", "leaky"],
    ),
    "softmax": Family(
        softmax, softmax_reference, [(64, 1024)], ["rough constant", "dropped term", "epsilon"]
    ),
    "layer norm": Family(
        layer_norm, layer_norm_reference, [(64, 768), (1, 768)], ["no mean", "ddof", "epsilon"]
    ),
    "attention": Family(
        attention,
        attention_reference,
        [(256, 128)] * 3,
        ["rough constant", "mask off by one", "no rescale"],
    ),
    "conv": Family(
        conv,
        conv_reference,
        [(2, 28, 28, 32), ((3, 3, 32, 32), 1 / 16)],
        ["padding", "flipped", "dropped term", "rough constant"],
    ),
}

INPUTS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.random(shape),
    "constant": lambda rng, shape: np.full(shape, rng.uniform(0.1, 1)),
}
SETTINGS = list(product(FAMILIES, ("f32", "bf16"), INPUTS))


def checker(name, dtype, inputs, *, is_tracked, seed=0, **options):
    """A function from a bug, or `None`, to the verdict."""
    family, rng = FAMILIES[name], np.random.default_rng(seed)
    scaled = (x if isinstance(x[0], tuple) else (x, 1) for x in family.shapes)
    args = [tpusim.cast(INPUTS[inputs](rng, shape) * scale, dtype) for shape, scale in scaled]

    def untracked(*arrays):
        return family.reference(*(np.asarray(x, np.float64) for x in arrays))

    reference = family.reference if is_tracked else untracked
    return lambda bug: tpusim.validate(
        partial(family.program, bug=bug), *args, reference=reference, **options
    )
