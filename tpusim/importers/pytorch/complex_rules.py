"""Complex tensors, as far as rotary embeddings use them. The machine holds each as two arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import fx

from tpusim.importers.pytorch.rules import Rule, rules
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array

# These only move elements, and so do to each part what they do to a real tensor.
MOVING = {
    *("alias", "clone", "_to_copy", "expand", "view", "unsqueeze", "squeeze", "permute"),
    *("slice", "select", "index", "index_select", "embedding", "cat", "repeat"),
}


@dataclass(frozen=True)
class Complex:
    real: Array
    imag: Array

    @classmethod
    def of(cls, x: "Complex | Array | complex") -> "Complex":
        if isinstance(x, Array):
            return cls(x, as_array(0.0))
        return cls(as_array(x.real), as_array(x.imag))


def on_each_part(
    rule: Rule, node: fx.Node, args: Sequence[object], keywords: Mapping[str, object]
) -> Complex:
    def part(name: str, x: object) -> object:
        return getattr(Complex.of(x), name) if isinstance(x, Complex) else x

    if not isinstance(args[0], Complex | list):  # a cast
        return Complex.of(as_array(rule.apply(node, args, keywords)))
    parts = (fx.node.map_aggregate(args, partial(part, name)) for name in ("real", "imag"))
    return Complex(*(rule.apply(node, each, keywords) for each in parts))


def view_as_complex(x: Array) -> Complex:
    return Complex(x[..., 0], x[..., 1])


def mul(left: Complex | Array, right: Complex | Array | complex) -> Complex:
    x, y = Complex.of(left), Complex.of(right)
    return Complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


RULES = rules(
    view_as_complex,
    mul,
    view_as_real=lambda x: np.stack([x.real, x.imag], axis=-1),
    polar=lambda size, angle: Complex(size * np.cos(angle), size * np.sin(angle)),
    complex=lambda real, imag: Complex(real, imag),
)
