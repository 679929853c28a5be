"""Kernels at the edge of what a TPU takes: those that it runs, and those that it refuses."""

import warnings

import numpy as np
import pytest

import tpusim
from tests.importers.jax_reference import IS_OLDEST_JAX

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax.experimental import pallas as pl  # noqa: E402
from jax.experimental.pallas import tpu as pltpu  # noqa: E402

X = np.arange(16 * 128, dtype=np.float32).reshape(16, 128)
IN_SMEM, IN_HBM = (pl.BlockSpec(memory_space=x) for x in (pltpu.SMEM, pl.ANY))
PASSED = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def run(function, *arrays):
    program = tpusim.from_jax(function)
    with warnings.catch_warnings(action="ignore", category=tpusim.PortabilityWarning):
        fast, stepped = (tpusim.run(program, *arrays, engine=e) for e in ("fast", "stepped"))
    assert fast.cycles == stepped.cycles and np.array_equal(fast.output, stepped.output)
    return fast


def flipping(limit_bytes, **keywords):
    def body(x_ref, out_ref):
        out_ref[...] = ~x_ref[...]

    params = pltpu.CompilerParams(vmem_limit_bytes=limit_bytes)
    return lambda x: pl.pallas_call(body, like(x), compiler_params=params, **keywords)(x)


@pytest.mark.parametrize("dtype", [np.int32, np.int8])
def test_a_vector_takes_only_the_vmem_of_its_elements(dtype):
    x = np.arange(4 * 4096).astype(dtype)
    spec = pl.BlockSpec((4096,), lambda i: i)
    blocks = dict(grid=4, in_specs=[spec], out_specs=spec)
    needed = 4 * x[:4096].nbytes  # two buffers each way
    assert np.array_equal(run(flipping(needed, **blocks), x).output, ~x)
    with pytest.raises(tpusim.Error, match="of VMEM and the limit is"):
        run(flipping(needed - 1, **blocks), x)


@pytest.mark.parametrize(
    ("rows", "dtype"), [(None, "i4"), (2, "i4"), (4, "i4"), (2, "i2"), (4, "i1"), (2, "i1")]
)
def test_a_block_of_few_rows_runs_if_this_jax_takes_it(rows, dtype):
    x = np.arange(15 * 256).reshape(15, 256).astype(dtype)
    spec = pl.BlockSpec((rows, 128), lambda i, j: (i, j))
    function = flipping(None, grid=(-(-15 // (rows or 1)), 2), in_specs=[spec], out_specs=spec)
    if IS_OLDEST_JAX or (rows or 1) * x.itemsize < 4:
        with pytest.raises(tpusim.Error, match="refuses the block shape"):
            run(function, x)
    else:
        result = run(function, x)
        assert np.array_equal(result.output, ~x) and not result.warnings


def test_a_limit_above_the_chips_vmem_is_all_of_it():
    x, program = X.astype(np.int32), tpusim.from_jax(flipping(100 << 20))
    assert np.array_equal(tpusim.run(program, x, chip="v7").output, ~x)
    with pytest.raises(tpusim.Error, match="the limit is 64 MiB"):
        tpusim.run(program, tpusim.Shape((10240, 1024), "int32"), chip="v7")


@pytest.mark.parametrize(
    ("index_map", "buffers"),
    [(lambda i, j: (1, 0), 1), (lambda i, j: (j, 0), 1), (lambda i, j: (i, 0), 2)],
)
def test_a_block_whose_index_cannot_change_has_one_buffer(index_map, buffers):
    x, tile = X.astype(np.int32), 4096
    specs = [pl.BlockSpec((8, 128), each) for each in (index_map, lambda i, j: (i, 0))]
    blocks = dict(grid=(2, 1), in_specs=specs[:1], out_specs=specs[1])
    expected = [x.reshape(2, 8, 128)[index_map(i, 0)[0]] for i in range(2)]
    assert np.array_equal(
        run(flipping((2 + buffers) * tile, **blocks), x).output, ~np.vstack(expected)
    )
    with pytest.raises(tpusim.Error, match="of VMEM and the limit is"):
        run(flipping((1 + buffers) * tile, **blocks), x)


def test_a_core_reads_its_own_signal_at_once():
    def body(out_ref, flag):
        pl.semaphore_signal(flag, 7)
        out_ref[0] = pl.semaphore_read(flag)
        pl.semaphore_wait(flag, 7)

    scratch = [pltpu.SemaphoreType.REGULAR]
    call = pl.pallas_call(body, like(jnp.int32([0])), out_specs=IN_SMEM, scratch_shapes=scratch)
    assert run(call).output.tolist() == [7]


def copy_in_two_kernels(x, use=lambda copy, _: copy.wait()):
    def start(x_ref, out_ref, semaphore):
        pltpu.make_async_copy(x_ref.at[8:], out_ref, semaphore).start()

    def finish(x_ref, _, semaphore, out_ref):
        use(pltpu.make_async_copy(x_ref.at[8:], out_ref, semaphore), semaphore)

    half = like(x[8:])
    outputs = half, pltpu.SemaphoreType.DMA(())
    flying = pl.pallas_call(start, outputs, in_specs=[IN_HBM], out_specs=(IN_HBM, PASSED))(x)
    specs = dict(in_specs=[IN_HBM, IN_HBM, PASSED], out_specs=IN_HBM)
    return pl.pallas_call(finish, half, input_output_aliases={1: 0}, **specs)(x, *flying)


def test_one_kernel_may_wait_for_the_copy_of_another():
    result = run(copy_in_two_kernels, X)
    assert np.array_equal(result.output, X[8:]) and not result.warnings
    with pytest.raises(tpusim.Error, match="semaphore_read, with a semaphore that passes"):
        run(
            lambda x: copy_in_two_kernels(
                x, lambda copy, s: (copy.wait(), pl.delay(pl.semaphore_read(s)))
            ),
            X,
        )


@pytest.mark.parametrize(
    ("dtype", "warns"), [(np.int16, True), (np.uint8, True), (np.int32, False)]
)
@pytest.mark.parametrize(
    "name", ["subtract", "minimum", "bitwise_xor", "left_shift", "right_shift"]
)
def test_arithmetic_on_narrow_integer_scalars_draws_a_warning(name, dtype, warns):
    def body(x_ref, out_ref):
        out_ref[0] = getattr(jnp, name)(x_ref[0], x_ref[1])

    x = np.array([5, 3], dtype)
    result = run(pl.pallas_call(body, like(x[:1]), in_specs=[IN_SMEM], out_specs=IN_SMEM), x)
    assert result.output == getattr(np, name)(*x)
    assert any("integer scalars only in 32 bits" in each for each in result.warnings) == warns


@pytest.mark.parametrize(("rows", "axis", "warns"), [(16, 0, False), (12, 0, True), (12, 1, False)])
def test_a_traced_roll_of_partial_tiles_draws_a_warning(rows, axis, warns):
    def body(shift_ref, x_ref, out_ref):
        out_ref[...] = pltpu.roll(x_ref[...], shift_ref[0], axis)

    x = X[:rows]
    result = run(
        pl.pallas_call(body, like(x), in_specs=[IN_SMEM, pl.BlockSpec()]), np.int32([3]), x
    )
    assert np.array_equal(result.output, np.roll(x, 3, axis))
    assert any("by a traced shift" in each for each in result.warnings) == warns


def test_an_aliased_result_in_vmem_is_its_input():
    def body(x_ref, out_ref):
        x_ref[:8] = out_ref[8:] * 2

    call = pl.pallas_call(body, pltpu.VMEM(X.shape, X.dtype), input_output_aliases={0: 0})
    assert np.array_equal(run(call, X).output, np.vstack([X[8:] * 2, X[8:]]))
