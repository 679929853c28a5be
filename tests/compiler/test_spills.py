"""What a kernel's values take of VMEM, beyond its buffers."""

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree
from tpusim import Shape
from tpusim import lang as tl

MIB = 1 << 20


def whole(body, outputs):
    """A kernel with one buffer for each array."""
    once = tl.BlockSpec(pipeline_mode=tl.Buffered(1))

    def program(*args):
        specs = dict(in_specs=[once] * len(args), out_specs=[once] * len(outputs))
        return tl.kernel(body, outputs, **specs)(*args)

    return program


def integers(*shape):
    return np.random.default_rng(0).integers(-8, 9, shape).astype(np.float32)


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_stored_value_is_loaded_again_only_if_it_stays_in_memory(overwrites):
    def body(x_ref, w_ref, kept_ref, out_ref):
        kept_ref[...] = kept = (x_ref[...] * 2).astype(kept_ref.dtype)
        if overwrites:
            kept_ref[...] = np.zeros_like(kept)
        out_ref[...] = kept @ w_ref[...]

    x, w = integers(128, 1024), tpusim.cast(integers(1024, 256), "bf16")
    program = whole(body, [Shape(x.shape, "bf16"), Shape((128, 256), "f32")])
    result = assert_engines_agree(program, x, w, chip=tpusim.chip("v5e", vregs=32))
    kept, product = result.output
    assert (product == 2 * x @ np.float32(w)).all()
    assert (kept == (0 if overwrites else 2 * x)).all()
    spilled_bytes = result.vmem_bytes - sum(array.nbytes for array in (x, w, kept, product))
    assert (spilled_bytes > kept.nbytes / 2) == overwrites


def test_a_transposed_left_operand_is_not_staged_whole():
    def body(x_ref, w_ref, out_ref):
        out_ref[...] = x_ref[...].T @ w_ref[...]

    x, w = Shape((1024, 1024), "bf16"), Shape((1024, 128), "bf16")
    result = tpusim.run(whole(body, [Shape((1024, 128), "f32")]), x, w)
    buffers = 2.75 * MIB
    assert buffers < result.vmem_bytes < buffers + 2 * MIB  # as words, all of `x` takes 4 MiB


@pytest.mark.parametrize("shape", [(384, 520), (3, 130, 260)])
def test_transposes_that_share_their_staging_move_every_element(shape):
    def body(x_ref, first_ref, second_ref):
        first_ref[...], second_ref[...] = x_ref[...].mT, (x_ref[...] + 1).mT

    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    result = assert_engines_agree(whole(body, [Shape(x.mT.shape, "f32")] * 2), x)
    assert (np.stack(result.output) == [x.mT, x.mT + 1]).all()
    assert "transpose" in tpusim.compile(whole(body, [Shape(x.mT.shape, "f32")] * 2), x).assembly


def test_rows_that_are_stored_and_pushed_beside_slow_work_take_no_spills():
    def body(x_ref, w_ref, kept_ref, out_ref):
        kept_ref[...] = kept = np.exp(x_ref[...]).astype(kept_ref.dtype)
        out_ref[...] = kept @ w_ref[...]

    x, w, out = Shape((256, 2048), "f32"), Shape((2048, 2048), "bf16"), Shape((256, 2048), "f32")
    result = tpusim.run(whole(body, [Shape(x.shape, "bf16"), out]), x, w, chip="v6e")
    buffers = (2 + 8 + 1 + 2) * MIB
    assert buffers <= result.vmem_bytes < buffers + MIB / 2  # `kept` takes 1 MiB
