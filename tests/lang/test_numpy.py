"""A body computes as NumPy does, in both engines."""

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree, random_array
from tpusim import lang as tl


def apply(function, *arrays, **options):
    """`function` of whole arrays, as a kernel."""
    expected = np.asarray(function(*arrays))
    out = tpusim.Shape(expected.shape or 1, expected.dtype)

    def body(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1])).astype(out.dtype)

    result = assert_engines_agree(tl.kernel(body, out), *arrays, **options)
    return result.output.reshape(expected.shape), expected


MOVEMENTS = {
    "rows": lambda x: x[:, 3:17],
    "lanes": lambda x: x[..., 5:140],
    "strided": lambda x: x[::2, ::-3, 1::7],
    "one row": lambda x: x[1, 19],
    "one column": lambda x: x[0, :, 133],
    "one element": lambda x: x[2, 9, 140],
    "new axes": lambda x: x[0, 0, :, None] + x[1, 1, None, :7],
    "transpose": lambda x: x[0].T,
    "all axes": lambda x: x.T,
    "leading axes": lambda x: np.swapaxes(x, 0, 1),
    "merge rows": lambda x: x.reshape(-1, 150),
    "reshape lanes": lambda x: x.reshape(9, 4, 250),
    "flatten": lambda x: x[0].ravel(),
    "concatenate rows": lambda x: np.concatenate([x, x[:, :5]], axis=1),
    "concatenate lanes": lambda x: np.concatenate([x, x[..., :5], x], axis=-1),
    "stack": lambda x: np.stack([x[0], x[2]], axis=1),
    "broadcast": lambda x: np.broadcast_to(x[:, :1, :1], (2, 3, 11, 300)),
    "roll": lambda x: np.roll(np.roll(x, 3, axis=1), -7, axis=2),
    "flip": lambda x: np.flip(x),
    "repeat": lambda x: np.repeat(x, 3, axis=1),
    "tile": lambda x: np.tile(x[0], (2, 2)),
    "pad": lambda x: np.pad(x, ((0, 1), (2, 0), (1, 3))),
    "pad with a pair": lambda x: np.pad(x, 2, constant_values=(1, 2)),
    "pad with pairs": lambda x: np.pad(x, 1, constant_values=((1, 2), (3, 4), (5, 6))),
    "split": lambda x: np.split(x, 2, axis=2)[1],
    "triangle": lambda x: np.tril(x, 2),
    "captured": lambda x: np.where(np.arange(150) % 3 == 0, x, x[0]),
}


@pytest.mark.parametrize("dtype", ["f32", "bf16", "int8"])
@pytest.mark.parametrize("name", MOVEMENTS)
def test_data_movement(name, dtype):
    ours, expected = apply(MOVEMENTS[name], random_array((3, 20, 150), dtype))
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("name", ["sum", "max", "min", "mean", "var", "argmax", "any", "all"])
@pytest.mark.parametrize("axis", [0, 1, -1, None])
def test_reductions(name, axis):
    x = random_array((3, 20, 300), "f32")
    x = x > -30 if name in ("any", "all") else x
    ours, expected = apply(lambda x: getattr(x, name)(axis), x)
    np.testing.assert_allclose(ours, expected, rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize(("axis", "width"), [(-1, 128), (-2, 8)])
def test_the_order_of_a_sum(axis, width):
    x = random_array((301, 301), "f32")
    rows = np.moveaxis(np.pad(x, (0, -301 % width))[: 301 if axis == -1 else None], axis, 0)
    partials = sum(rows.reshape(-1, width, rows.shape[1]))
    while len(partials) > 1:
        partials = partials[: len(partials) // 2] + partials[len(partials) // 2 :]
    np.testing.assert_array_equal(apply(lambda x: x.sum(axis), x)[0], partials[0, :301])


def test_a_narrow_sum_is_made_in_f32():
    assert apply(lambda x: x.sum(), np.ones(1000, tpusim.Shape(1, "bf16").dtype))[0] == 1000


def test_each_bf16_op_rounds():
    x, y = (random_array((16, 128), "bf16", seed) for seed in (0, 1))
    ours, expected = apply(lambda x, y: (x * y + x) * y - x, x, y)
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.exp(x - x.max(-1, keepdims=True)) / np.sqrt(x * x + 1),
        lambda x: np.tanh(x) ** 3 + np.log(abs(x) + 1) + np.sign(x) * np.floor(x),
        lambda x: x / x.sum() + x.max(axis=1)[:, None] + x.min(axis=0),
        lambda x: np.clip(x, -1, 2).astype(np.int32) * 7 // 2 % 5 << 2,
        lambda x: ((x > 0) & ~(x >= 1)) | np.isnan(x),
        lambda x: (x.view(np.int32) & 0x7FFFFFFF).view(np.float32),
    ],
)
def test_arithmetic(function):
    ours, expected = apply(function, random_array((20, 150), "f32"))
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "shapes",
    [((9,), (9, 5)), ((5, 9), (9,)), ((2, 5, 9), (9, 4)), ((2, 1, 5, 9), (3, 9, 4)), ((9,), (9,))],
)
def test_matmul_of_any_rank(shapes):
    a, b = (random_array(shape, "int8").astype(np.float32) for shape in shapes)
    np.testing.assert_array_equal(*apply(lambda a, b: a @ b, a, b))


def masked_update(x):
    x = x.copy()
    x[x > 0] += 1
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.roll(x, 7) + np.roll(x, (1, 2), 0),
        lambda x: np.roll(x, x[0, 0].astype(np.int32), 1) + np.roll(x, -x.argmax(), 0),
        lambda x: np.pad(x, (2, 6), "reflect") + np.pad(x, (6, 2), "edge"),
        lambda x: np.concatenate([np.repeat(x, [1, 0, 2, 3], 0), x.repeat(2)], None),
        lambda x: np.moveaxis(x[None], (0, 1), (2, 0)),
        lambda x: np.hstack([x[0, 0], *np.split(x[1], [0, 2])]),
        lambda x: np.einsum("ij,kj", x, x) + np.einsum("ii", x[:, :4]),
        lambda x: np.einsum("...j,j,kj->k...", x, np.sign(x[0]), np.sign(x)),
        lambda x: np.dot(x, np.stack([x.T, -x.T])) + np.dot(x[0, 0], 2),
        lambda x: (x.astype(np.int32) * 1001) @ x.T.astype(np.int32),
        lambda x: x @ (x.T > 0),
        lambda x: masked_update(x) + x[x < 0].sum(),
    ],
)
def test_a_function_takes_the_same_arguments_as_in_a_graph(function):
    x = random_array((4, 5), "int8").astype(np.float32)
    np.testing.assert_array_equal(*apply(function, x))
