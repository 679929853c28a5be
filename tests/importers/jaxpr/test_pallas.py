"""Pallas' features one by one, against NumPy, on both engines."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tests.graphs import assert_same_bits, normal
from tests.importers.jax_reference import core_mesh
from tests.strategies import assert_engines_agree
from tpusim import lang as tl
from tpusim.importers.jaxpr import from_jax

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402

X = normal(32, 128)
IN_HBM, IN_SMEM = (pl.BlockSpec(memory_space=space) for space in (pl.ANY, pltpu.SMEM))
ROWS = pl.BlockSpec((8, 128), lambda i, *_: (i, 0))


def like(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def output(function, *arrays, **options):
    return assert_engines_agree(from_jax(function), *arrays, **options).output


def on_block(function, out=X):
    def body(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return pl.pallas_call(body, out)


def test_reductions_stay_columns_as_they_do_with_keepdims():
    def softmax(x_ref, out_ref):
        x = x_ref[...]
        x = np.exp(x - np.maximum(-np.inf, x.max(axis=1, keepdims=True)))
        out_ref[...] = x / x.sum(axis=1, keepdims=True)

    ours = tpusim.run(from_jax(on_block(jax.nn.softmax)), X)
    twin = tpusim.run(tl.kernel(softmax, X), X)
    assert sum(line.slots["transpose"] for line in ours.profile.lines) == 0
    assert_same_bits(ours.output, twin.output)


def test_strides_masks_and_accumulation():
    def body(x_ref, out_ref):
        out_ref[...] = pltpu.load(x_ref, mask=x_ref[...] > 0) * 0 + 1
        out_ref[pl.ds(1, 4, 3)] = x_ref[pl.ds(pl.program_id(0) + 2, 4, 2)]
        pltpu.store(out_ref.at[16:], -x_ref[16:], mask=x_ref[16:] < 0)
        jax.ref.addupdate(out_ref, (slice(None), 5), x_ref[...].max(axis=1))

    expected = np.ones_like(X)
    expected[1:13:3], expected[16:] = X[2:10:2], np.where(X[16:] < 0, -X[16:], 1)
    expected[:, 5] += X.max(axis=1)
    assert np.array_equal(output(pl.pallas_call(body, X, grid=1), X), expected)


def test_rolls_by_fixed_and_traced_shifts():
    def body(shift_ref, x_ref, out_ref):
        rolled = pltpu.roll(x_ref[...], shift_ref[0], 0)
        out_ref[...] = pltpu.roll(rolled, 3, 1, stride=2, stride_axis=0)

    kernel = pl.pallas_call(body, X[:6], in_specs=[IN_SMEM, pl.BlockSpec()])
    expected = [np.roll(row, 3 + 2 * i) for i, row in enumerate(np.roll(X[:6], 11, 0))]
    assert np.array_equal(output(kernel, np.array([11], np.int32), X[:6]), expected)


def test_a_bitcast_packs_rows():
    half = X.astype(jnp.bfloat16)
    packed = output(on_block(partial(pltpu.bitcast, ty=np.int32), like(16, 128, dtype="i4")), half)
    assert np.array_equal(packed, half.reshape(16, 2, 128).mT.copy().view(np.int32)[..., 0])
    assert_same_bits(output(on_block(partial(pltpu.bitcast, ty=half.dtype), half), packed), half)


def test_batched_and_transposed_dots():
    a = np.round(normal(2, 16, 8) * 4)
    dot = partial(jnp.einsum, "bki,bkj->bij")
    assert np.array_equal(output(on_block(dot, like(2, 8, 8)), a, a), a.mT @ a)


def test_a_dot_that_names_its_precision_has_the_bits_of_a_run_at_it():
    def squared(**precision):
        return on_block(lambda x: jnp.dot(x, x.T, **precision), like(32, 32))

    for precision in ("high", "highest"):
        asked = tpusim.run(from_jax(squared(precision=precision)), X).output
        assert_same_bits(asked, tpusim.run(from_jax(squared()), X, precision=precision).output)
        assert not np.array_equal(asked, tpusim.run(from_jax(squared()), X).output)


def test_vmap_adds_a_parallel_axis_that_program_id_does_not_count():
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] + pl.program_id(0) * pl.num_programs(0)

    kernel = jax.vmap(pl.pallas_call(body, X, grid=4, in_specs=[ROWS], out_specs=ROWS))
    expected = np.stack([X, -X]) + np.float32(np.arange(32) // 8 * 4)[:, None]
    assert np.array_equal(output(kernel, np.stack([X, -X]), chip="v4"), expected)


def test_blocks_that_overlap_and_overhang():
    def body(x_ref, out_ref):
        row = pl.program_id(0) * 8 - 8 + jax.lax.broadcasted_iota(int, x_ref.shape, 0)
        x = jnp.where(row >= 0, x_ref[...], 0)
        out_ref[...] = x[:8] + x[8:]

    halo = pl.BlockSpec((pl.Element(16, (8, 0)), pl.Element(128)), lambda i: (8 * i, 0))
    kernel = pl.pallas_call(body, X, grid=4, in_specs=[halo], out_specs=ROWS)
    assert np.array_equal(output(kernel, X), X + np.pad(X, [(8, 0), (0, 0)])[:32])


@pytest.mark.parametrize(("chip", "counts"), [("v5e", [5, 6, 7, 8]), ("v4", [5, 6, 5, 6])])
def test_each_core_keeps_its_own_state_in_a_prefetched_scalar(chip, counts):
    def body(count_ref, out_ref):
        out_ref[...] = jnp.full((8, 128), count_ref[1], np.float32)
        count_ref[1] += 1

    kernel = pl.pallas_call(
        body,
        X,
        grid_spec=pltpu.PrefetchScalarGridSpec(1, (4,), [], ROWS),
        compiler_params=pltpu.CompilerParams(dimension_semantics=[pltpu.PARALLEL]),
    )
    assert output(kernel, np.array([0, 5], np.int32), chip=chip)[::8, 0].tolist() == counts


def test_one_wait_for_many_copies_into_scoped_memory():
    def body(order_ref, x_hbm, out_ref):
        @partial(pl.run_scoped, rows=pltpu.VMEM((4, 8, 128), X.dtype), done=pltpu.SemaphoreType.DMA)
        def _(rows, done):
            @pl.loop(0, 4)
            def _(i):
                pltpu.async_copy(x_hbm.at[order_ref[i]], rows.at[i], done)

            pltpu.make_async_copy(x_hbm, rows, done).wait()
            out_ref[...] = rows.reshape(32, 128)[...]

    x, order = X.reshape(4, 8, 128), np.array([2, 2, 0, 3], np.int32)
    kernel = pl.pallas_call(body, X, in_specs=[IN_SMEM, IN_HBM])
    assert np.array_equal(output(kernel, order, x), x[order].reshape(32, 128))


def test_an_aliased_input_in_hbm_is_written_in_place():
    def body(new_ref, cache_hbm, _):
        pltpu.sync_copy(new_ref, cache_hbm.at[8:16])

    specs = dict(in_specs=[pl.BlockSpec(), IN_HBM], out_specs=IN_HBM)
    kernel = pl.pallas_call(body, X, input_output_aliases={1: 0}, **specs)
    assert np.array_equal(output(kernel, -X[:8], X), np.concatenate([X[:8], -X[:8], X[16:]]))


def test_semaphores_and_printing(capsys):
    def body(x_ref, out_ref, semaphore):
        pl.semaphore_signal(semaphore, 2)
        pl.semaphore_wait(semaphore, 2, decrement=False)
        pl.semaphore_wait(semaphore, 2)
        pl.debug_print("step {}", pl.program_id(0) + 41)
        out_ref[...] = x_ref[...]

    kernel = pl.pallas_call(body, X, grid=1, scratch_shapes=[pltpu.SemaphoreType.REGULAR])
    assert np.array_equal(output(kernel, X), X)
    assert capsys.readouterr().out.count("step 41") == 2


def test_scalars_and_narrow_formats_in_smem():
    def body(scale_ref, steps_ref, out_ref):
        out_ref[0] = scale_ref[...] * (steps_ref[0] + steps_ref[1])

    kernel = pl.pallas_call(body, like(1), in_specs=[IN_SMEM] * 2, out_specs=IN_SMEM)
    assert output(kernel, np.float32(0.5), np.array([100, 100], np.int8)) == (200 - 256) / 2


def test_a_kernel_on_a_mesh_of_cores_with_its_own_pipeline():
    def double(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    def function(x):
        @pl.kernel(out_type=x, mesh=core_mesh("core", num_cores=2))
        def kernel(x_hbm, out_hbm):
            pltpu.emit_pipeline(
                double,
                grid=(4,),
                in_specs=[ROWS],
                out_specs=[ROWS],
                core_axis_name="core",
                dimension_semantics=(pltpu.PARALLEL,),
            )(x_hbm, out_hbm)

        return kernel(x)

    assert np.array_equal(output(function, X, chip="v5p"), 2 * X)


@pytest.mark.parametrize("chip", ["v4", "v6e", "v7"])
def test_a_kernel_can_ask_about_its_chip(chip):
    kernel = on_block(lambda x: x * 0 + pltpu.get_tpu_info().mxu_column_size)
    assert tpusim.run(from_jax(kernel), X, chip=chip).output[0, 0] == tpusim.chip(chip).mxu_size


def unwritten(x_ref, out_ref):
    out_ref[...] += x_ref[...]


def sorts(x_ref, out_ref):
    out_ref[...] = jnp.sort(x_ref[...])


def looks_up(x_ref, out_ref):
    out_ref[...] = x_ref[jnp.arange(32)]


def overruns(x_ref, out_ref):
    out_ref[:8] = x_ref[pl.ds(pl.program_id(0) + 30, 8)]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (unwritten, "uninitialised memory read from out_ref"),
        (sorts, "primitive sort is not supported in a Pallas kernel"),
        (looks_up, "indexing a ref with an array"),
        (overruns, "out of bounds"),
    ],
)
def test_a_fault_is_named_with_the_kernels_line(body, cause):
    with pytest.raises(tpusim.Error, match=cause) as caught:
        tpusim.run(from_jax(pl.pallas_call(body, X, grid=1)), X)
    assert f"test_pallas.py:{body.__code__.co_firstlineno + 1}" in str(caught.value)
