"""What XLA's operations mean at their edges, from a jaxpr and from StableHLO alike."""

import itertools
from functools import partial

import numpy as np
import pytest

import tpusim
from tests.graphs import assert_same_bits, evaluated, graph_of, listed, normal
from tests.importers.jax_reference import run_by_jax, stablehlo_for_tpu
from tpusim import from_jax

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402

X = normal(16, 128)
LEFT, RIGHT = np.float32(list(itertools.product([0.0, -0.0, 1, -1, np.inf, -np.inf], repeat=2))).T
LARGE = np.int32([[100_001, 200_003], [-70_001, 3]])


@pytest.fixture(params=["jaxpr", "stablehlo"])
def imported(request, tmp_path):
    def program(function, *arrays):
        if request.param == "jaxpr":
            return from_jax(function)
        (tmp_path / "f.mlir").write_text(stablehlo_for_tpu(function, *arrays))
        return tpusim.load(tmp_path / "f.mlir")

    return program


def kernel(function, *arrays):
    def body(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return from_jax(pl.pallas_call(body, jax.eval_shape(function, *arrays)))


def extremes(x, y):
    both, ids = jnp.stack([x, y]), jnp.arange(len(x))
    return [
        *(f(x, y) for f in (jnp.maximum, jnp.minimum)),
        *(f(*pair) for f in (lax.max, lax.min) for z in (x * 0, 0.0, -0.0) for pair in sides(x, z)),
        jax.nn.relu(x),
        lax.clamp(x, y, jnp.ones_like(x)),
        both.max(0),
        both.T.min(1),
        lax.cummax(both),
        lax.reduce_window(both, np.array(np.inf, x.dtype), lax.min, (2, 1), (1, 1), "SAME"),
        x.at[ids].max(y),
        x.at[ids].min(y),
        1 / jnp.maximum(y, x) > 0,
        lax.fori_loop(0, 2, lambda _, c: (c[1], jnp.minimum(c[1], y)), (y, x))[0],
        lax.cond(x[2] == 0, jnp.maximum, jnp.add, x, y),
        jnp.sort(both, 0),
    ]


def sides(x, other):
    other = jnp.nan_to_num(other) if np.ndim(other) else jnp.full_like(x, other)
    return (x, other), (other, x)


@pytest.mark.parametrize(
    ("run", "dtype"),
    [
        (evaluated, np.float32),
        *(
            pytest.param(lambda *args: tpusim.run(*args).output, dtype, marks=pytest.mark.slow)
            for dtype in (np.float32, jnp.bfloat16)
        ),
    ],
)
def test_negative_zero_is_less_than_zero(imported, run, dtype):
    x, y = LEFT.astype(dtype), RIGHT.astype(dtype)
    expected = run_by_jax(extremes, x, y)
    assert_same_bits(listed(run(imported(extremes, x, y), x, y)), expected)


def test_zeros_keep_their_order_through_a_kernels_scratch():
    def body(x_ref, out_ref, kept_ref):
        kept_ref[...] = x_ref[...].max(1, keepdims=True)
        out_ref[...] = jnp.minimum(-kept_ref[...], x_ref[:, :1])

    x = np.float32([[0, -0.0], [-0.0, 0], [-0.0, -0.0]])
    out = jax.ShapeDtypeStruct((3, 1), "f4")
    call = pl.pallas_call(body, out, scratch_shapes=[pltpu.VMEM((3, 1), jnp.float32)])
    assert np.signbit(tpusim.run(from_jax(call), x).output).all()


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.relu,
        jax.nn.softmax,
        partial(jax.nn.logsumexp, axis=1),
        lambda x: jnp.clip(x, 0, 6),
        lambda x: abs(x).max(),
    ],
)
def test_ordinary_maxima_cost_nothing_more(imported, function):
    assert "bitcast" not in {op.opcode for op in graph_of(imported(function, X), X).walk()}


def test_an_integer_dot_that_gives_floats_does_not_wrap(imported):
    def dots(a):
        image = a[None, :, :, None]
        layouts = ("NHWC", "HWIO", "NHWC")
        convolve = partial(lax.conv_general_dilated, dimension_numbers=layouts)
        return (
            lax.dot(a, a.T, preferred_element_type=jnp.float32),
            convolve(
                image, a[..., None, None], (1, 1), "VALID", preferred_element_type=jnp.float32
            ),
        )

    wide = LARGE.astype(np.float64)
    dot, convolution = tpusim.run(imported(dots, LARGE), LARGE).output
    np.testing.assert_allclose(dot, wide @ wide.T, rtol=1e-6)
    np.testing.assert_allclose(convolution, (wide**2).sum(), rtol=1e-6)


def test_an_integer_dot_in_a_kernel_does_not_wrap():
    program = kernel(lambda a: lax.dot(a, a, preferred_element_type=jnp.float32), LARGE)
    np.testing.assert_allclose(tpusim.run(program, LARGE).output, LARGE @ (1.0 * LARGE), rtol=1e-6)


def test_a_long_int8_dot_does_not_wrap(imported):
    x = np.full(2**17, -128, np.int8)
    program = imported(lambda x: lax.dot(x, x, preferred_element_type=jnp.float32), x)
    assert evaluated(program, x) == 2.0**31


def squared(precision=None):
    return lambda x: jnp.dot(x, x.T, precision=precision)


@pytest.mark.parametrize(
    ("asked", "like", "run_at"),
    [
        ("bfloat16", "default", "highest"),
        ("BF16_BF16_F32_X3", "high", "highest"),
        (lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32), "default", "high"),
        pytest.param("highest", "highest", "default", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("wrap", [lambda function, _: from_jax(function), kernel])
def test_a_dots_own_precision_wins_over_the_runs(wrap, asked, like, run_at):
    ours = tpusim.run(wrap(squared(asked), X), X, precision=run_at)
    twin = tpusim.run(wrap(squared(), X), X, precision=like)
    assert_same_bits(ours.output, twin.output)
    assert ours.flops == twin.flops


def test_a_convolutions_precision_and_default_matmul_precision_win_over_the_runs():
    def convolved(x, precision=None):
        return lax.conv(x[None], x[:12].reshape(4, 16, 3), (1,), "VALID", precision)

    def in_a_block(x):
        with jax.default_matmul_precision("bfloat16"):
            return convolved(x)

    x = X[:, :16]
    twin = tpusim.run(from_jax(convolved), x).output
    for function in (partial(convolved, precision="default"), in_a_block):
        assert_same_bits(tpusim.run(from_jax(function), x, precision="highest").output, twin)


def test_an_algorithm_that_the_mxu_lacks_is_refused(imported):
    with pytest.raises(tpusim.Error, match=r"(?i)algorithm tf32"):
        graph_of(imported(squared("TF32_TF32_F32"), X), X)


def test_a_graph_with_a_multi_pass_dot_survives_printing_and_parsing(tmp_path):
    compiled = tpusim.compile(from_jax(lambda x: squared("high")(x).max(0)), X)
    (tmp_path / "f.graph").write_text(compiled.graph)
    assert tpusim.compile(tpusim.load(tmp_path / "f.graph"), X).graph == compiled.graph


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_a_uint32_index_past_2_to_the_31_is_past_the_end(mode):
    def function(x, signed):
        ids = signed.view(jnp.uint32)
        rows = lax.GatherDimensionNumbers((), (0,), (0,))
        places = lax.ScatterDimensionNumbers((), (0,), (0,))
        return (
            lax.gather(x, ids[:, None], rows, (1,), mode=mode, fill_value=-1),
            lax.scatter_max(x, ids[:, None], x[:3] + 50, places, mode=mode),
            lax.dynamic_slice(x, ids[:1], (2,)),
            lax.dynamic_update_slice(x, x[:2], ids[2:]),
        )

    x, ids = np.float32([10, 11, 12, 13]), np.uint32([2**31, 1, 2**32 - 1]).view(np.int32)
    gathered, scattered, sliced, updated = (
        y.tolist() for y in evaluated(from_jax(function), x, ids)
    )
    assert gathered == ([13, 11, 13] if mode == "clip" else [-1, 11, -1])
    assert scattered == [10, 61, 12, 62 if mode == "clip" else 13]
    assert (sliced, updated) == ([12, 13], [10, 11, 10, 11])
