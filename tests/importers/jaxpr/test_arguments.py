"""An argument means to a JAX program what it means to JAX, bare or in a tree."""

import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import tpusim
from tests.graphs import assert_same_bits, normal
from tests.importers.jax_reference import run_by_jax
from tpusim import from_jax, pod
from tpusim.ir.evaluator import evaluate
from tpusim.runtime.options import check_options
from tpusim.trace.arguments import admit_arguments, flat_program
from tpusim.trace.graph_tracer import trace

jax = pytest.importorskip("jax")
jnp = jax.numpy

WORDS = np.array([0, 1, 2**31 - 1, 2**31, 2**31 + 5, 2**32 - 1, 7, 9], np.uint32)
HALF = normal(8, dtype=jnp.bfloat16)


@jax.tree_util.register_dataclass
@dataclass
class Box:
    words: object


def evaluated(function, *args):
    """Takes arguments and returns results as `run` does, but uses the graph evaluator."""
    program, leaves = flat_program(from_jax(function), args)
    admitted = admit_arguments(leaves)
    region, rebuild = trace(program, admitted, check_options().target)
    return rebuild(evaluate(region, admitted))


def halved(x):
    return x >> 1


CASES = {
    "uint32": (lambda x: [x >> 1, x // 3, x > 5, x.astype("f4")], WORDS),
    "uint32 of JAX": (halved, jnp.asarray(WORDS)),
    "uint32 scalar": (halved, WORDS[-1]),
    "big-endian uint32": (halved, WORDS.astype(">u4")),
    "uint64": (halved, WORDS.astype(np.uint64)),
    "key": (lambda key: jax.random.bits(key, (4,)), jax.random.key(3)),
    "raw key": (lambda key: jax.random.bits(key, (4,)), jax.random.PRNGKey(3)),
    "keys": (lambda a, b: (a == b, a != b), jax.random.key(3), jax.vmap(jax.random.key)(WORDS % 4)),
    "weak float": (jnp.multiply, HALF, 2.0),
    "weak int": (jnp.add, np.int8([100, -3]), 100),
    "weak int and uint32": (jnp.floor_divide, WORDS, 3),
    "weak array": (jnp.multiply, HALF, jnp.full(8, 2.0)),
    "weak tuple": (lambda x, pair: (x * pair[0], pair[1] // 2), HALF, (2.0, 2**24 + 3)),
    "strong float": (jnp.multiply, HALF, np.float32(2)),
    "bool": (jnp.add, np.int8([100, -3]), True),
    "float64 without x64": (jnp.multiply, HALF, np.full(8, 2.0)),
    "uint8 that is cast": (lambda x: x.astype("f4") + jnp.iinfo(x.dtype).max, np.uint8([0, 255])),
    "uint8 that is moved": (lambda x: x.T.reshape(-1)[1:] * 2.0, np.uint8([[0, 255], [7, 200]])),
    "a tree of one leaf": (lambda box: box.words >> 1, Box(WORDS)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CASES)
def test_an_argument_has_the_type_that_jax_gives_it(name):
    function, *args = CASES[name]
    expected = run_by_jax(function, *([WORDS] if "endian" in name else args))
    assert_same_bits(evaluated(function, *args), expected)
    assert_same_bits(evaluated(lambda tree: function(*tree["all"]), {"all": args}), expected)


@pytest.mark.parametrize("numbers", [[1, 2.5, True], (1, 2.5, True)])
def test_numbers_may_stand_for_one_array(numbers):
    assert evaluated(jnp.sum, numbers) == 4.5


def windows(x):
    return [
        jax.lax.reduce_window(x, np.uint32(initial), reducer, (3,), (2,), "SAME")
        for reducer, initial in ((jax.lax.max, 0), (jax.lax.min, 2**32 - 1))
    ]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [jax.lax.cummax(x), jax.lax.cummin(x[::-1]), jnp.sign(x)],
        lambda x: [*jax.lax.top_k(x, 6), *jax.lax.sort((x, x.view("i4")))],
        lambda x: [jnp.searchsorted(jnp.sort(x), x, side) for side in ("left", "right")],
        lambda x: [x.at[x % 3].max(x[::-1]), x.at[x % 5].min(x), x.at[x[:0]].max(x[:0])],
        lambda x: [x @ x, x * x, jax.lax.conv(x[None, None], x[None, None, 2:5], (1,), "SAME")],
        lambda x: [jnp.dot(x[3:4], x[6:7], preferred_element_type="f4"), jnp.float32(0.5) ** x],
        windows,
    ],
)
def test_a_uint32_has_no_sign_in_any_primitive(function):
    assert_same_bits(evaluated(function, WORDS), run_by_jax(function, WORDS))


def test_every_way_of_running_sees_a_bare_uint32():
    program, expected = from_jax(halved), WORDS >> 1
    assert_same_bits(tpusim.run(program, WORDS).output, expected)
    assert_same_bits(pod.run(program, WORDS, mesh={"a": 2}, specs=[("a",)]).output, expected)
    assert pod.validate(program, WORDS, mesh={"a": 2}, specs=[("a",)]).ok
    assert tpusim.validate(program, WORDS).ok
    assert tpusim.validate(from_jax(jnp.invert), WORDS, reference=np.invert).ok
    described = jax.ShapeDtypeStruct(WORDS.shape, WORDS.dtype)
    graphs = [tpusim.compile(program, x).graph for x in (WORDS, described, WORDS.view(np.int32))]
    assert graphs[0] == graphs[1] != graphs[2]


@pytest.mark.slow
def test_a_bare_key_can_be_debugged_and_tuned():
    def draw(key, size=4):
        return jax.random.bits(key, (size,))

    key = jax.random.key(1)
    debugger = tpusim.debug(from_jax(draw), key).run_until(lambda machine: machine.done)
    assert_same_bits(debugger.result.output, np.asarray(draw(key)))
    (trial,) = tpusim.tune(from_jax(draw), key, space={"size": [8]}, progress=False).trials
    assert trial.cycles == tpusim.run(partial(from_jax(draw), size=8), key).cycles
    assert tpusim.validate(from_jax(draw), key).ok


@pytest.mark.slow
def test_the_philox_kernel_has_jaxs_values():
    from jax.experimental.pallas.ops.tpu.random import philox

    shape, key = (8, 128), np.uint32([0x12345678, 0xDEADBEEF])
    kernel = partial(philox.philox_4x32_kernel, shape=shape, unpadded_shape=shape, block_size=shape)
    counts = jnp.arange(1024, dtype=jnp.uint32).reshape(shape)
    first, second, *_ = philox.philox_4x32(
        0 * counts, counts, 0 * counts, 0 * counts, *jnp.array(key)
    )
    assert_same_bits(tpusim.run(from_jax(kernel), key).output, np.asarray(first ^ second))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("dtype", "number", "doubled"),
    [("uint8", 200, 144), ("int16", 20000, -25536), ("float16", 60000, np.inf)],
)
def test_arithmetic_is_in_the_arguments_own_dtype(dtype, number, doubled):
    x = np.array([number], dtype)
    assert_same_bits(evaluated(lambda x: x + x, x), np.array([doubled], dtype))
    assert evaluated(lambda x: jax.jit(lambda y: y)(x).astype("f4") * 2, x) == 2 * number


@pytest.mark.parametrize(
    ("function", "array", "dtype"),
    [
        (lambda x: x.astype(jnp.int64) * x, np.int32([3]), "int64"),
        (lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y * y, x), np.int64([3]), "int64"),
        (lambda x: x * x, np.uint64([3]), "uint64"),
        (lambda x: x + 1e-10, np.float64([1]), "float64"),
        (lambda x: x > 1, np.float64([1 + 1e-10]), "float64"),
        (lambda x: x.astype(jnp.int32), np.float64([2**24 + 1]), "float64"),
        (lambda x: x.astype(jnp.int64) > 1, WORDS, "int64"),
        (lambda x: (x.astype(jnp.float64) / 3).astype("f4"), np.float32([1]), "float64"),
    ],
)
def test_64_bit_arithmetic_warns_with_its_line(function, array, dtype):
    line = f"test_arguments.py:{function.__code__.co_firstlineno}"
    with jax.enable_x64(), pytest.warns(UserWarning, match=f"{line}: .* {dtype}.*jax_enable_x64"):
        evaluated(function, array)


def test_x64_is_silent_where_nothing_is_lost():
    def function(x, scale):
        drawn = jax.random.uniform(jax.random.key(-5), dtype="f4")
        return jnp.where(x > 0, x * scale, 0.0), x.argmax(), drawn

    with jax.enable_x64(), warnings.catch_warnings(action="error"):
        ours, theirs = evaluated(function, HALF, 2.0), run_by_jax(function, HALF, 2.0)
    assert list(ours[1:]) == theirs[1:]
    assert ours[0].dtype == HALF.dtype


@pytest.mark.parametrize(
    "fn", [jax.jit(jnp.tanh), jnp.tanh, jax.nn.relu, jax.grad(jnp.sum), jnp.asarray]
)
def test_a_jax_function_that_is_run_bare_points_to_from_jax(fn):
    with pytest.raises(tpusim.Error, match=r"test_arguments\.py:\d+: .* tpusim\.from_jax"):
        tpusim.run(fn, np.ones((8, 128), np.float32))


@pytest.mark.parametrize("count", [(), (3,)])
def test_a_key_is_an_operand_of_a_pallas_kernel(count):
    from jax.experimental import pallas as pl

    def kernel(x_ref, key_ref, out_ref):
        out_ref[...] = x_ref[...] + jax.random.uniform(key_ref[(2,) if count else ...], (8, 128))

    x, key = np.zeros((8, 128), np.float32), jax.random.split(jax.random.key(1), count)
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))
    expected = run_by_jax(lambda key: jax.random.uniform(key[2] if count else key, x.shape), key)
    assert_same_bits(tpusim.run(from_jax(call), x, key).output, expected)
