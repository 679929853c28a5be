"""Random NumPy programs of one matrix, as lines of source, so that a failure reads as a program."""

import numpy as np
from hypothesis import strategies as st

from tpusim import nn

STEPS = (
    "np.tanh({a})",
    "{a} * 0.5 + 1",
    "{a} - fit({b}, {a})",
    "np.where({a} > 0, {a}, fit({b}, {a}))",
    "{a}.astype('bfloat16').astype(np.float32)",
    "{a} - {a}.max(axis=1, keepdims=True)",
    "{a} + {a}.sum(axis=0)",
    "nn.softmax({a})",
    "nn.layer_norm({a})",
    "{a}.T",
    "{a}[::-1]",
    "{a}[:, ::2]",
    "{a}.reshape({a}.shape[::-1])",
    "np.pad({a}, ((1, 2), (0, 3)))",
    "np.concatenate([{a}, fit({b}, {a})], axis=1)",
    "{a} @ fit({b}, {a}).T",
    "{a}.T @ {a}",
    "{a}[np.arange(len({a}) + 2) * 3 % len({a})]",
    "nn.max_pool({a}[None], 1, stride=2)[0]",
    "nn.conv({a}[None], np.stack([{a}.T @ {a}] * 3))[0]",
    "nn.fori_loop(0, 2, lambda i, c: c * 0.5 + fit({b}, c), {a})",
    "nn.cond({a}[0, 0] > 0, np.sin, np.cos, {a})",
)


@st.composite
def programs(draw, max_steps=6):
    lines = []
    for number in range(draw(st.integers(1, max_steps))):
        a, b = max(number - draw(st.integers(0, 1)), 0), draw(st.integers(0, number))
        lines.append(f"x{number + 1} = {draw(st.sampled_from(STEPS)).format(a=f'x{a}', b=f'x{b}')}")
    return [*lines, f"return x{len(lines)}, x{draw(st.integers(1, len(lines)))}"]


shapes = st.tuples(st.sampled_from([1, 5, 16, 70]), st.sampled_from([1, 9, 128, 150]))


def fit(x, like):
    """`x`, cut or padded to the shape of `like`."""
    x = x[: like.shape[0], : like.shape[1]]
    return np.pad(x, [(0, want - have) for have, want in zip(x.shape, like.shape, strict=True)])


def function_of(lines):
    names = {"np": np, "nn": nn, "fit": fit}
    exec("\n    ".join(["def program(x0):", *lines]), names)
    return names["program"]
