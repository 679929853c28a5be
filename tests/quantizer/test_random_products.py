"""Any contraction, of operands that are seen through any views."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.quantizer.test_values import error, narrowed, normal, output
from tpusim import nn, quantize

VIEWS = {  # how to store an operand, and how the program gets it back
    "plain": (lambda w: w, lambda x, shape, at: x),
    "transposed": (lambda w: w.T.copy(), lambda x, shape, at: x.T),
    "flat": (np.ravel, lambda x, shape, at: x.reshape(shape)),
    "reversed": (lambda w: w[::-1].copy(), lambda x, shape, at: x[::-1]),
    "halves": (lambda w: w, lambda x, shape, at: np.concatenate([x[..., :1], x[..., 1:]], -1)),
    "stacked": (lambda w: np.stack([9 * w, w]), lambda x, shape, at: x[at]),
    "stacked twice": (
        lambda w: np.stack([np.stack([w + 1, w + 2]), np.stack([w + 3, w])]),
        lambda x, shape, at: x[at][at],
    ),
    "stacked last": (
        lambda w: np.stack([-w, w], -1),
        lambda x, shape, at: nn.dynamic_slice(x, (*[0] * len(shape), at), (*shape, 1))[..., 0],
    ),
}


@st.composite
def contractions(draw):
    """The letters of an activation, a weight and their product, and each letter's size."""
    batch, rows, columns = (x[: draw(st.integers(0, len(x)))] for x in ("b", "st", "mn"))
    inner = "kl"[: draw(st.integers(1, 2))]
    sizes = {x: draw(st.sampled_from([1, 2, 5])) for x in "bstmn"} | {"k": 40, "l": 3}
    parts = batch + rows + inner, batch + columns + inner, batch + rows + columns
    return *("".join(draw(st.permutations(x))) for x in parts), sizes


def along_sums(x, letters, dtype, order):
    """`narrowed`, with the summed axes merged in that `order`."""
    axes = [letters.index(letter) for letter in order]
    last = np.moveaxis(x, axes, range(-len(axes), 0))
    rough = narrowed(last.reshape(*last.shape[: -len(axes)], -1), dtype, -1)
    return np.moveaxis(rough.reshape(last.shape), range(-len(axes), 0), axes)


@settings(max_examples=12)
@given(contractions(), st.sampled_from([*VIEWS]), st.booleans(), st.sampled_from([None, "int8"]))
def test_a_contraction_is_that_of_its_narrowed_operands(letters, view, is_left, activations):
    (of_x, of_w, result, sizes), (stored, seen) = letters, VIEWS[view]
    x, w = (normal(*map(sizes.get, each)) for each in (of_x, of_w))
    inner = [letter for letter in of_x if letter in "kl"]

    def product(x, w):
        if is_left:
            return np.einsum(f"{of_w},{of_x}->{result}", w, x)
        return np.einsum(f"{of_x},{of_w}->{result}", x, w)

    program = quantize(lambda x, v, at: product(-x, seen(v, w.shape, at)), "int4", activations)
    found = output(program, x, stored(w), np.int32(1))
    rough = along_sums(x, of_x, activations, inner), along_sums(w, of_w, "int4", inner)
    assert error(found, -product(*rough)) < 1e-4
