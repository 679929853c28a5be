"""`validate` with a topology."""

import numpy as np
import pytest

import tpusim
import tpusim.lang as tl
from tests.runtime.sharded_programs import mlp, on_ring, psum, psum_scatter
from tpusim import Shape, pod

RANDOM = np.random.default_rng(0)
X, UP, DOWN = (RANDOM.normal(size=x).astype("f") for x in [(32, 128), (128, 256), (256, 128)])


def validate(fn, *args, **options):
    return tpusim.validate(fn, *args, topology="2x2", **options)


def test_a_sharded_function_is_its_own_reference():
    found = validate(mlp, X, UP, DOWN)
    assert found.ok and found.end_to_end == "the function, run by NumPy, agrees"
    assert found.result.topology == "2x2" and found.rounding_error > 0


def test_a_false_claim_about_shards_fails():
    found = validate(pod.per_chip(lambda x: x - x.mean(0), [("x",)], [("x",)]), X)
    assert not found.ok and "gives other results" in found.end_to_end


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_reference_takes_the_whole_arrays(dtype):
    x, program = tpusim.cast(X, dtype), on_ring(psum_scatter)
    assert validate(program, x, reference=lambda x: x.reshape(4, 8, 128).sum(0)).ok
    assert not validate(program, x, reference=lambda x: x.reshape(4, 8, 128)[1:].sum(0)).ok


def test_overflows_are_counted_on_every_chip():
    found = validate(on_ring(lambda x: psum(np.exp(x))), np.full((32, 128), 100, np.float32))
    assert found.overflows.count == 32 * 128


def add_neighbour(x):
    def body(x_ref, o_ref, landing, sent, received):
        right = (tl.axis_index("i") + 1) % 4
        copy = tl.make_async_remote_copy(x_ref, landing, sent, received, right)
        copy.start()
        copy.wait()
        o_ref[...] = np.exp(x_ref[...] + landing[...])

    scratch = [tl.VMEM(x.shape, x.dtype), *[tl.SemaphoreType.DMA] * 2]
    return tl.kernel(body, out_shape=Shape(x.shape, x.dtype), scratch_shapes=scratch)(x)


def test_a_kernel_that_spans_chips_is_interpreted_with_its_copies():
    def reference(x, rows=8):
        return np.exp(x + np.roll(x, rows, 0))

    x, program = tpusim.cast(X, "bf16"), on_ring(add_neighbour)
    assert validate(program, x, reference=reference).ok
    assert not validate(program, x, reference=lambda x: reference(x, -8)).ok
    large = tpusim.cast(np.full(X.shape, 50), "bf16")
    assert validate(program, large, reference=reference).overflows.count == X.size
    with pytest.raises(tpusim.Error, match="pass reference="):
        validate(program, x)


def test_formats_are_compared_on_one_chip_only():
    with pytest.raises(tpusim.Error, match="leave out topology"):
        tpusim.compare_dtypes(mlp, X, UP, DOWN, topology="2x2")


@pytest.mark.slow
def test_sharded_jax_programs_agree_with_jax():
    from tests.spmd.jax_programs import SHARD_MAPS

    for name, (fn, *args) in SHARD_MAPS.items():
        found = tpusim.validate(tpusim.from_jax(fn), *args, topology="2x4")
        assert found.ok and found.end_to_end.endswith("agrees"), name


@pytest.mark.slow
def test_a_distributed_pallas_kernel_agrees_with_the_interpreter():
    pytest.importorskip("jax")
    from tests.distributed_pallas import blocks, plus_index, sharded, shift

    for kernel in (shift, plus_index):
        found = validate(tpusim.from_jax(sharded(kernel, x=4)), blocks(4))
        assert found.ok and found.end_to_end.endswith("Pallas' interpreter, agrees")
