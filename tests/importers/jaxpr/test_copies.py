"""Pallas' DMAs and semaphores, and its views of refs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import tpusim
from tests.importers.jax_reference import core_mesh

X = np.arange(32 * 128, dtype=np.float32).reshape(32, 128)
IN_HBM, IN_SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)


def run(function, *arrays, **options):
    program = tpusim.from_jax(function)
    fast, stepped = (tpusim.run(program, *arrays, engine=e, **options) for e in ("fast", "stepped"))
    assert fast.cycles == stepped.cycles
    assert fast.output.tobytes() == stepped.output.tobytes()
    return fast.output


def copying(body, *in_specs):
    scratch = [pltpu.SemaphoreType.DMA]
    kind = jax.ShapeDtypeStruct(X.shape, X.dtype)
    return pl.pallas_call(body, kind, in_specs=in_specs, scratch_shapes=scratch)


def test_one_wait_takes_copies_of_sizes_known_only_at_run_time():
    def body(split_ref, x_hbm, out_ref, semaphore):
        split = pl.multiple_of(split_ref[0], 8)
        for rows in (pl.ds(0, split), pl.ds(split, 32 - split)):
            pltpu.async_copy(x_hbm.at[rows], out_ref.at[rows], semaphore)
        pltpu.make_async_copy(x_hbm, out_ref, semaphore).wait()

    for split in (0, 8, 32):
        assert np.array_equal(run(copying(body, IN_SMEM, IN_HBM), np.int32([split]), X), X)


def test_waiting_for_half_of_a_copy_does_not_give_all_of_it():
    def body(x_hbm, out_ref, semaphore):
        pltpu.async_copy(x_hbm, out_ref, semaphore)
        pltpu.make_async_copy(x_hbm.at[:16], out_ref.at[:16], semaphore).wait()
        out_ref[...] += 1

    with pytest.raises(tpusim.Error, match="is read before the wait for the DMA"):
        run(copying(body, IN_HBM), X)


@pytest.mark.parametrize("which", [0, 1])
def test_select_ref_chooses_a_copys_source(which):
    def body(which_ref, x_hbm, y_hbm, out_ref, semaphore):
        source = pl.select_ref(which_ref[0], x_hbm, y_hbm.at[8:])
        pltpu.async_copy(source, out_ref, semaphore).wait()

    y = np.ones((40, 128), np.float32).cumsum(0)
    found = run(copying(body, IN_SMEM, IN_HBM, IN_HBM), np.int32([which]), X, y)
    assert np.array_equal(found, [X, y[8:]][which])


def test_a_bitcast_ref_and_a_bitcast_value_are_inverses():
    def body(x_ref, out_ref):
        halves = x_ref.bitcast(jnp.bfloat16)[...]
        out_ref.reshape(4, 8, 128)[...] = pltpu.bitcast(halves, jnp.int32).reshape(4, 8, 128)

    x = np.random.default_rng(0).integers(-(2**31), 2**31, X.shape, np.int32)
    assert np.array_equal(run(pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype)), x), x)


def test_cores_meet_at_a_barrier_and_swap_halves():
    def swap(x):
        scratch = [pltpu.VMEM((16, 128), x.dtype)] * 2 + [pltpu.SemaphoreType.DMA] * 2

        def body(x_hbm, out_hbm, mine, inbox, sent, received):
            core = jax.lax.axis_index("core")
            rows, other = pl.ds(16 * core, 16), {"core": 1 - core}
            pltpu.sync_copy(x_hbm.at[rows], mine)
            pl.semaphore_signal(barrier := pltpu.get_barrier_semaphore(), device_id=other)
            pl.semaphore_wait(barrier)
            pltpu.async_remote_copy(mine, inbox, sent, received, other).wait()
            pltpu.sync_copy(inbox, out_hbm.at[rows])

        options = dict(scratch_types=scratch, compiler_params=pltpu.CompilerParams(collective_id=0))
        kind = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.kernel(body, kind, mesh=core_mesh("core"), **options)(x)

    assert np.array_equal(run(swap, X, chip="v5p"), np.roll(X, 16, axis=0))


def test_a_debug_check_counts_only_while_checks_are_on():
    def checked(flag):
        def body(flag_ref, out_ref):
            pl.debug_check(flag_ref[0] > 0, "the flag is not set")
            pl.delay(100)
            out_ref[...] = jnp.ones_like(out_ref)

        return pl.pallas_call(body, jax.ShapeDtypeStruct(X.shape, X.dtype), in_specs=[IN_SMEM])(
            flag
        )

    assert run(checked, np.int32([0])).all()
    with pl.enable_debug_checks(True):
        assert run(checked, np.int32([1])).all()
        with pytest.raises(tpusim.Error, match=r"test_copies.py:\d+: .*the flag is not set"):
            run(checked, np.int32([0]))


def test_a_scalar_past_the_end_of_smem_is_garbage_that_a_select_can_drop():
    def padded(count, table):
        def body(count_ref, table_ref, out_ref):
            step = pl.program_id(0)
            out_ref[...] = jnp.full(
                (8, 128), jax.lax.select(step < count_ref[0], table_ref[step], 0)
            )

        kind, rows = (
            jax.ShapeDtypeStruct(X.shape, np.int32),
            pl.BlockSpec((8, 128), lambda i: (i, 0)),
        )
        return pl.pallas_call(body, kind, grid=4, in_specs=[IN_SMEM] * 2, out_specs=rows)(
            count, table
        )

    table = np.int32([5, 6, 7])
    assert run(padded, np.int32([3]), table)[::8, 0].tolist() == [5, 6, 7, 0]
    with pytest.raises(tpusim.Error, match="a read of table_ref is out of bounds, and reaches"):
        run(padded, np.int32([4]), table)


def test_a_constant_index_is_out_of_bounds_only_if_it_is_reached():
    def body(flag_ref, x_hbm, out_ref, semaphore):
        first = jnp.int32(8) * 4 - 8
        pltpu.async_copy(x_hbm, out_ref, semaphore).wait()

        @pl.when(flag_ref[0] > 0)
        def _():
            pltpu.async_copy(x_hbm.at[pl.ds(first, 16)], out_ref.at[:16], semaphore).wait()

    assert np.array_equal(run(copying(body, IN_SMEM, IN_HBM), np.int32([0]), X), X)
    with pytest.raises(tpusim.Error, match=r"x_hbm\[24:40, 0:128\] is out of bounds"):
        run(copying(body, IN_SMEM, IN_HBM), np.int32([1]), X)


def test_a_load_with_a_stride_of_0_repeats_a_row():
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(5, 32, 0), :]

    assert np.array_equal(run(pl.pallas_call(body, jax.typeof(X)), X), X[[5] * 32])


def pipelined(step, x):
    """Each of the last blocks is copied up to the end of its last tile."""
    grid, block = (-(-x.shape[0] // 16), -(-x.shape[1] // 256)), (16, 256)
    specs = [pl.BlockSpec(block, lambda i, j: (i, j))]

    def body(*refs):
        pltpu.emit_pipeline(step, grid=grid, in_specs=specs, out_specs=specs)(*refs)

    return run(pl.pallas_call(body, jax.typeof(x), in_specs=[IN_HBM], out_specs=IN_HBM), x)


@pytest.mark.parametrize("shape", [(21, 300), (13, 250)])
def test_a_pipeline_copies_the_padding_of_an_uneven_array(shape):
    def step(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1

    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    assert np.array_equal(pipelined(step, x), x + 1)


def test_the_padding_that_a_copy_reads_is_zeros_and_draws_a_warning_in_a_result():
    def step(x_ref, out_ref):
        out_ref[...] = x_ref[...] + x_ref[...].sum(1, keepdims=True)

    with pytest.warns(tpusim.PortabilityWarning, match="reads past an array's edge"):
        assert (pipelined(step, np.ones((16, 250), np.float32)) == 251).all()


@pytest.mark.parametrize(("start", "size"), [(16, 9), (22, 2)])
def test_a_copy_starts_in_its_array_and_ends_by_the_last_tile(start, size):
    def body(span_ref, x_hbm, out_ref, semaphore):
        source = x_hbm.at[pl.ds(span_ref[0], span_ref[1])]
        pltpu.async_copy(source, out_ref.at[pl.ds(0, span_ref[1])], semaphore).wait()

    with pytest.raises(tpusim.Error, match="out of bounds"):
        run(copying(body, IN_SMEM, IN_HBM), np.int32([start, size]), X[:21])


def updating(order):
    """Fetches all of an array and overwrites its last rows, with both copies in flight at once."""

    def body(_, new_ref, fetched_ref, cache_hbm, semaphores):
        fetch = pltpu.make_async_copy(cache_hbm, fetched_ref, semaphores.at[0])
        update = pltpu.make_async_copy(new_ref, cache_hbm.at[-8:], semaphores.at[1])
        for copy in (fetch, update)[::order]:
            copy.start()
        update.wait()
        fetch.wait()

    x = np.tile(X, (16, 1))
    call = pl.pallas_call(
        body,
        [jax.typeof(x)] * 2,
        in_specs=[IN_HBM, pl.BlockSpec()],
        out_specs=[pl.BlockSpec(), IN_HBM],
        scratch_shapes=[pltpu.SemaphoreType.DMA((2,))],
        input_output_aliases={0: 1},
    )
    return x, run(lambda *arrays: jnp.stack(call(*arrays)), x, -X[:8])


def test_an_update_in_place_may_start_during_a_fetch_with_a_warning():
    with pytest.warns(tpusim.PortabilityWarning, match="may still read those elements"):
        x, (fetched, cache) = updating(1)
    assert np.array_equal(fetched, x)
    assert np.array_equal(cache, np.concatenate([x[:-8], -X[:8]]))


def test_a_fetch_may_not_start_during_an_update_in_place():
    with pytest.raises(tpusim.Error, match="before the wait for the DMA"):
        updating(-1)


def test_a_copy_of_no_rows_past_the_end_keeps_its_alignment():
    """As a kernel does that prefetches the next block, if there is one."""

    def body(count_ref, x_hbm, out_ref):
        for block in range(2):
            start = jax.lax.mul(block, 16)  # JAX would refuse a plain number
            rows = pl.multiple_of(jax.lax.select(start < count_ref[0], 16, 0), 16)
            pltpu.sync_copy(x_hbm.at[pl.ds(start, rows)], out_ref.at[pl.ds(0, rows)])

    x = np.arange(16 * 128).reshape(16, 128).astype(jax.numpy.bfloat16)
    specs = [pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pl.ANY)]
    call = pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), in_specs=specs)
    result = tpusim.run(tpusim.from_jax(call), np.int32([16]), x, strict=True)
    assert np.array_equal(result.output, x)
