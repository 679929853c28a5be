"""Pallas' primitives on values, in kernels, on both engines."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import tpusim
from tests.graphs import assert_same_bits, normal
from tests.importers.jax_reference import run_by_jax
from tpusim import from_jax

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::tpusim.PortabilityWarning")

X = normal(16, 256)
WORDS = np.random.default_rng(0).integers(0, 2**32, (8, 128), np.uint32)


def in_a_kernel(function, *arrays):
    def program(*arrays):
        def body(*refs):
            results = jax.tree.leaves(function(*(ref[...] for ref in refs[: len(arrays)])))
            for ref, result in zip(refs[len(arrays) :], results, strict=True):
                ref[...] = result

        return pl.pallas_call(body, jax.tree.leaves(jax.eval_shape(function, *arrays)))(*arrays)

    fast, stepped = (tpusim.run(from_jax(program), *arrays, engine=e) for e in ("fast", "stepped"))
    assert_same_bits(fast.output, stepped.output)
    assert fast.cycles == stepped.cycles
    return fast


def matches_jax(function, *arrays):
    assert_same_bits(in_a_kernel(function, *arrays).output, run_by_jax(function, *arrays))


def test_a_bitcast_packs_rows_and_is_nearly_free():
    def function(x):
        return [pltpu.bitcast(pltpu.bitcast(x, t), x.dtype) for t in (jnp.bfloat16, jnp.int4)]

    result = in_a_kernel(function, WORDS)
    assert_same_bits(result.output, [WORDS, WORDS])
    assert result.cycles <= in_a_kernel(lambda x: [x, x], WORDS).cycles + 2
    halves = in_a_kernel(lambda x: pltpu.bitcast(x, jnp.uint16), WORDS).output[0]
    assert (halves[::2] == WORDS & 0xFFFF).all()
    assert (halves[1::2] == WORDS >> 16).all()


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [("int32", "int8"), ("float32", "bfloat16"), ("int8", "int4")],
)
def test_packing_and_unpacking(wide, narrow):
    wide, narrow = jnp.dtype(wide), jnp.dtype(narrow)
    width, bits = map(jax.dtypes.itemsize_bits, (wide, narrow))
    xs = (
        (normal(width // bits, 8, 128) * 300)
        .astype("f4" if wide.kind == "f" else "i4")
        .astype(wide)
    )

    def function(xs):
        packed = pltpu.pack_elementwise(list(xs), packed_dtype=narrow)
        unpack = partial(pltpu.unpack_elementwise, packed_dtype=narrow, unpacked_dtype=wide)
        return packed, jnp.stack([unpack(packed, index=i) for i in range(len(xs))])

    packed, unpacked = in_a_kernel(function, xs).output
    narrowed = (xs if wide.kind == "f" else xs.astype("i4")).astype(narrow)
    fields = narrowed.view(f"u{narrow.itemsize}").astype("i8") & 2**bits - 1
    assert (packed.astype("i8") == sum(x << i * bits for i, x in enumerate(fields))).all()
    assert (unpacked.astype("f8") == narrowed.astype("f8")).all()


def test_gathers():
    def function(x, lanes, rows):
        return [
            jnp.take_along_axis(x, lanes, 1),
            jnp.take_along_axis(x, rows, 0, mode="clip"),
            jnp.take_along_axis(x, lanes[:1], 1, fill_value=7),
            x[rows[0, :8]],
        ]

    generator = np.random.default_rng(0)
    lanes, rows = generator.integers(-300, 300, (16, 128)), generator.integers(-20, 20, (8, 256))
    matches_jax(function, X, lanes.astype("i4"), rows.astype("i4"))


def test_a_lane_gather_costs_little_more_than_an_add():
    def cycles(function):
        def body(x_ref, lanes_ref, out_ref):
            out_ref[...] = function(x_ref[...], lanes_ref[...])

        shapes = tpusim.Shape((8, 128), "f32"), tpusim.Shape((8, 128), "int32")
        call = pl.pallas_call(body, jax.ShapeDtypeStruct((8, 128), "f4"))
        return tpusim.run(tpusim.from_jax(call), *shapes).cycles

    assert cycles(lambda x, lanes: jnp.take_along_axis(x, lanes, 1)) < cycles(jnp.add) + 200


@pytest.mark.parametrize(("axis", "width"), [(0, 136), (1, 136), (1, 384)])
def test_rolls_by_traced_shifts_and_with_strides(axis, width):
    x = normal(12, width)

    def function(x, shift):
        strided = partial(pltpu.roll, stride=3, stride_axis=1 - axis)
        return pltpu.roll(x, shift[0, 0], axis), strided(x, 2, axis), strided(x, shift[0, 0], axis)

    def rolled(shift, stride):
        lines = enumerate(np.moveaxis(x, axis, 1))
        return np.stack([np.roll(line, shift + i * stride) for i, line in lines], 1 - axis)

    found = in_a_kernel(function, x, np.full((1, 1), 269, np.int32)).output
    assert_same_bits(found, [rolled(269, 0), rolled(2, 3), rolled(269, 3)])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e4m3b11fnuz])
def test_stochastic_rounding_picks_a_neighbour_without_bias(dtype):
    info = ml_dtypes.finfo(dtype)
    unit = float(info.eps if dtype == jnp.bfloat16 else info.smallest_subnormal)
    below = np.float32([1, -1, 1, 1] if dtype == jnp.bfloat16 else [0, -unit, 2 * unit, 0])
    shares = np.float32([0.25, 0.5, 0.875, 0])
    step = np.copysign(np.float32(unit), below)
    x = np.repeat(below + shares * step, 8 * 128).reshape(32, 128)
    function = partial(pltpu.stochastic_round, target_dtype=dtype)
    (rounded,) = in_a_kernel(function, x, np.tile(WORDS, (4, 1))).output
    steps = (rounded.astype("f4").reshape(4, -1) - below[:, None]) / step[:, None]
    assert set(steps.flat) == {0, 1}
    np.testing.assert_allclose(steps.mean(1), shares, atol=0.05)


def test_einshape_moves_whole_tiles_for_nothing():
    result = in_a_kernel(lambda x: pltpu.einshape("a(bc)->bac", x, b=2), X)
    assert_same_bits(result.output, X.reshape(16, 2, 128).swapaxes(0, 1))
    assert result.cycles == in_a_kernel(lambda x: jnp.stack([x[:, :128], x[:, 128:]]), X).cycles


def test_scans_and_hints():
    def function(x):
        pltpu.trace_value("first", x[0, 0])
        return lax.cumsum(x, 1), lax.cummax(x, 0, reverse=True)

    x = (X * 100).astype(np.int32)
    expected = [x.cumsum(1, np.int32), np.maximum.accumulate(x[::-1])[::-1]]
    assert_same_bits(in_a_kernel(function, x).output, expected)


def test_pallas_keys_seed_the_generator():
    def body(key_ref, out_ref):
        key = key_ref[...]
        out_ref[0] = jax.random.bits(key, WORDS.shape)
        out_ref[1] = pltpu.stateful_bits(WORDS.shape)
        out_ref[2] = jax.random.bits(jax.random.fold_in(key, 1), WORDS.shape)
        pltpu.prng_seed(key)
        out_ref[3] = pltpu.prng_random_bits(WORDS.shape).astype(jnp.uint32)

    def program(key):
        spec, out = pl.BlockSpec(memory_space=pltpu.SMEM), np.stack([WORDS] * 4)
        return pl.pallas_call(body, out, in_specs=[spec])(pltpu.to_pallas_key(key))

    (first, following, folded, again), (other, *_) = (
        tpusim.run(from_jax(program), jax.random.key(seed)).output for seed in (0, 1)
    )
    assert (first == again).all()
    assert len(np.unique([first, following, folded, other])) > 4 * first.size - 3


def test_a_pallas_key_is_an_argument_and_a_result():
    key = jax.random.key(5, impl="pallas_tpu")
    found = tpusim.run(from_jax(lambda key: jnp.stack([key, key])), key).output
    assert found.dtype == key.dtype
    assert jax.random.key_data(found).tolist() == [[[5, 5]]] * 2


@pytest.mark.slow
def test_keys_that_draw_with_a_kernel_give_threefrys_bits():
    from jax.experimental.pallas.ops.tpu.random import threefry  # noqa: F401

    def draw(seed, impl):
        key = jax.random.fold_in(jax.random.split(jax.random.key(seed, impl=impl))[1], 4)
        return jax.random.bits(key, (8, 100))

    ours = tpusim.run(from_jax(partial(draw, impl="pallas_threefry2x32")), np.int32(3)).output
    assert_same_bits(ours, run_by_jax(partial(draw, impl="threefry2x32"), np.int32(3)))


def test_a_shift_by_zero_costs_nothing():
    words = np.tile(WORDS, (8, 1))
    shifted, copied = (in_a_kernel(f, words) for f in (lambda x: x >> 0 << 0, lambda x: x))
    assert_same_bits(shifted.output, words)
    assert shifted.cycles == copied.cycles


def test_keys_are_copied_and_stored():
    def body(keys_ref, out_ref, scratch_ref):
        pltpu.sync_copy(keys_ref, scratch_ref)
        out_ref[0], out_ref[1] = jax.random.fold_in(scratch_ref[1], 7), scratch_ref[0]

    def program(keys):
        hbm, smem = (pl.BlockSpec(memory_space=space) for space in (pl.ANY, pltpu.SMEM))
        scratch = [pltpu.SMEM(keys.shape, keys.dtype)]
        return pl.pallas_call(body, keys, in_specs=[hbm], out_specs=smem, scratch_shapes=scratch)(
            keys
        )

    keys = jax.random.split(jax.random.key(2))
    first, second = tpusim.run(from_jax(program), keys).output
    assert (first, second) == (jax.random.fold_in(keys[1], 7), keys[0])


def test_a_uint32_constant_may_have_its_top_bit_set():
    matches_jax(lambda x: x * np.uint32(0xCD9E8D57) // np.uint32(2**31), WORDS)
