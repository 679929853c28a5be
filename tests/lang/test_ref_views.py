"""Strided, reshaped and bitcast refs, against NumPy's views of the same bytes."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tpusim import lang as tl

IN_HBM = tl.BlockSpec(memory_space=tl.HBM)
BF16, INT4 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.int4)
BITS = {np.dtype("u4"): 32, np.dtype("f4"): 32, BF16: 16, np.dtype("i2"): 16, np.dtype("u1"): 8}
BITS[INT4] = 4


def noise(shape, dtype):
    """Every bit pattern, NaNs and subnormals included."""
    dtype = np.dtype(dtype)
    bits = np.random.default_rng(1).integers(0, 1 << BITS[dtype], shape)
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


def bitcast(x, dtype):
    """Each column's bits, lowest first, cut again."""
    dtype = np.dtype(dtype)
    fields = x.view(f"u{x.itemsize}").astype(np.int64).swapaxes(-1, -2)
    bits = fields[..., None] >> np.arange(BITS[x.dtype]) & 1
    cut = bits.reshape(*fields.shape[:-1], -1, BITS[dtype]) << np.arange(BITS[dtype])
    return cut.sum(-1).swapaxes(-1, -2).astype(f"u{dtype.itemsize}", order="C").view(dtype)


def run(body, out, *arrays, **options):
    """The output, on which both engines agree."""
    call = tl.kernel(body, tpusim.Shape(out.shape, out.dtype), **options)
    fast, stepped = (tpusim.run(call, *arrays, engine=e) for e in ("fast", "stepped"))
    assert fast.cycles == stepped.cycles
    assert fast.output.tobytes() == stepped.output.tobytes()
    return fast


def check(body, expected, *arrays, **options):
    result = run(body, expected, *arrays, **options)
    assert result.output.tobytes() == np.ascontiguousarray(expected).tobytes()
    return result


PAIRS = [(BF16, "u4"), ("u4", BF16), ("f4", "u1"), (INT4, "u4"), ("u1", INT4), (BF16, "i2")]


@pytest.mark.parametrize(("stored", "seen"), PAIRS)
@pytest.mark.parametrize("how", ["load", "store", "copy from", "copy to", "hbm from", "hbm to"])
def test_a_bitcast_ref_keeps_every_bit(stored, seen, how):
    x = noise((2, 16, 256), stored)
    y = bitcast(x, seen)
    specs = dict(in_specs=[IN_HBM], out_specs=IN_HBM) if how.startswith("hbm") else {}

    def body(source, target):
        if how in ("load", "copy from", "hbm from"):
            source = source.bitcast(seen)
        else:
            target = target.bitcast(seen)
        if how in ("load", "store"):
            target[...] = source[...]
        else:
            tl.sync_copy(source, target)

    reads = how == "load" or how.endswith("from")
    check(body, *((y, x) if reads else (x, y)), **specs)


def test_a_bitcast_costs_no_more_than_a_plain_copy():
    def plain(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    def cast(x_ref, out_ref):
        out_ref[...] = x_ref.bitcast("uint32")[...]

    x = noise((256, 128), BF16)
    words = bitcast(x, "u4")
    ours, floor = check(cast, words, x), check(plain, words, words)
    assert ours.breakdown["vector"] == floor.breakdown["vector"]


def test_some_rows_of_a_word_can_be_written_and_read_alone():
    def body(x_ref, out_ref, words):
        halves = words.bitcast(BF16)
        halves[1::2] = x_ref[...]
        out_ref[...] = halves[1::2]

    x = noise((16, 128), BF16)
    result = check(body, x, x, scratch_shapes=[tl.VMEM((16, 128), "uint32")])
    assert all("strided rows only of 32 bits" in warning for warning in result.warnings)
    assert len(result.warnings) == 2


@pytest.mark.parametrize("width", [128, 256])
def test_a_kv_cache_is_read_by_head_as_serving_kernels_read_it(width):
    folds = width // 128

    def body(at, kv_ref, out_ref):
        words = kv_ref.bitcast("uint32").at[at[0]].reshape(-1, width).reshape(-1, 128)
        parts = [words[tl.ds(at[1] * folds + i, 16, 3 * folds)] for i in range(folds)]
        out_ref[...] = np.concatenate(parts, axis=1)

    kv = noise((2, 16, 3, 2, width), BF16)
    expected = bitcast(kv, "u4")[1, :, 2, 0]
    assert not check(body, expected, np.int32([1, 2]), kv, num_scalar_prefetch=1).warnings


SHAPES = [(4, 6, 256), (24, 256), (48, 128), (2, 3, 8, 128), (12, 512), (96, 64), (6144,)]


@st.composite
def indices(draw, shape):
    items = []
    for size in shape:
        start = draw(st.integers(0, size - 1) if size < 64 else st.sampled_from([0, 3, size // 2]))
        stop = draw(st.sampled_from([size, min(start + 5, size)]))
        items.append(slice(start, stop, draw(st.sampled_from([1, 1, 2, 3]))))
    return tuple(items)


@settings(max_examples=25)
@given(
    st.data(), st.sampled_from(SHAPES[:5]), st.sampled_from(SHAPES), st.sampled_from(["f4", BF16])
)
def test_any_slice_of_a_reshaped_ref_is_numpys(data, stored, seen, dtype):
    source, x = data.draw(indices(seen)), noise(stored, dtype)

    def body(x_ref, out_ref):
        out_ref[...] = np.zeros(stored, dtype)
        out_ref.reshape(seen)[source] = x_ref.reshape(seen)[source]

    expected = np.zeros(seen, dtype)
    expected[source] = x.reshape(seen)[source]
    check(body, expected.reshape(stored), x)


def test_steps_backwards_are_stored_too():
    def body(x_ref, out_ref):
        out_ref[::-2] = x_ref[:4]
        out_ref[-2::-2] = x_ref[4:]

    x, expected = noise((8, 128), "u4"), np.empty((8, 128), "u4")
    expected[::-2], expected[-2::-2] = x[:4], x[4:]
    check(body, expected, x)


def test_a_strided_load_takes_one_instruction_a_vreg():
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[1::8]

    call = tl.kernel(body, tpusim.Shape((16, 128), "f32"))
    assembly = tpusim.compile(call, tpusim.Shape((128, 128), "f32")).assembly
    assert assembly.count("load.f32") == 2
    assert "shuffle" not in assembly


def test_a_stride_along_lanes_runs_with_a_warning():
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[:, ::8]

    x = noise((8, 128), "f4")
    (warning,) = check(body, x[:, ::8], x).warnings
    assert "cannot stride along the last axis of x_ref" in warning


def test_copies_take_strides_and_reshapes():
    def body(x_hbm, out_hbm, scratch):
        tl.sync_copy(x_hbm.at[1::2], scratch.reshape(16, 256))
        tl.sync_copy(scratch, out_hbm.reshape(32, 128))

    x = noise((32, 256), "f4")
    specs = dict(in_specs=[IN_HBM], out_specs=IN_HBM, scratch_shapes=[tl.VMEM((32, 128), "f32")])
    (warning,) = check(body, x[1::2].reshape(8, 512), x, **specs).warnings
    assert "cannot copy rows of x_hbm with a stride" in warning


@pytest.mark.parametrize(("row", "clashes"), [(0, False), (1, True)])
def test_hazards_are_found_across_views(row, clashes):
    def body(x_hbm, out_ref, scratch, semaphore):
        scratch[...] = np.zeros((32, 128), BF16)
        copy = tl.async_copy(x_hbm, scratch.reshape(8, 4, 128).at[:, 2:], semaphore)
        out_ref[...] = scratch.bitcast("uint32")[row::2]
        copy.wait()

    scratch = [tl.VMEM((32, 128), "bf16"), tl.SemaphoreType.DMA]
    out = np.zeros((8, 128), "u4")
    arguments = body, out, noise((8, 2, 128), BF16)
    if clashes:
        with pytest.raises(tpusim.Error, match="is read before the wait for the DMA"):
            run(*arguments, in_specs=[IN_HBM], scratch_shapes=scratch)
    else:
        check(*arguments, in_specs=[IN_HBM], scratch_shapes=scratch)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda ref, at: ref.at[:, :128].reshape(8, 256), "is not contiguous"),
        (lambda ref, at: ref.at[::2].bitcast("uint32"), "consecutive rows"),
        (lambda ref, at: ref.at[1:9].bitcast("uint32"), "starts inside an element of uint32"),
        (lambda ref, at: ref.at[tl.ds(at[0], 8)].bitcast("uint32"), "starts inside an element"),
        (lambda ref, at: ref.at[tl.ds(at[0], 8, 2)], "out of bounds"),
    ],
)
def test_a_view_that_memory_cannot_give_is_refused(view, message):
    def body(at, x_ref, out_ref):
        out_ref[...] = view(x_ref, at)[:1, :128].astype(np.float32)

    with pytest.raises(tpusim.Error, match=message):
        run(
            body,
            np.zeros((1, 128), "f4"),
            np.int32([3]),
            noise((16, 256), BF16),
            num_scalar_prefetch=1,
        )


def test_validate_and_the_debugger_follow_views():
    def body(x_ref, out_ref, words):
        words.bitcast(BF16)[...] = x_ref[...] * 2
        out_ref[...] = words.bitcast(BF16).reshape(2, 8, 128)[1, ::2]

    x = np.arange(16 * 128).reshape(16, 128).astype(BF16)
    call = tl.kernel(body, tpusim.Shape((4, 128), BF16), scratch_shapes=[tl.VMEM((8, 128), "u32")])
    assert tpusim.validate(call, x, reference=lambda x: x[8::2] * 2).ok
    debugger = tpusim.debug(call, x)
    debugger.seek(tpusim.run(call, x).cycles - 1)
    assert np.array_equal(debugger.vmem["words"], bitcast(x * 2, "u4"))


def test_short_matrices_are_packed_in_both_memories():
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    kind = tpusim.Shape((512, 2, 128), "bf16")
    result = tpusim.run(tl.kernel(body, kind, vmem_limit_bytes=4 * 2 * kind.size), kind)
    assert result.traffic["hbm_read"] == 2 * kind.size


@pytest.mark.parametrize(
    ("index", "picked"),
    [
        (np.s_[:, tl.ds(3, 16, 0)], np.s_[:, [3] * 16]),
        (np.s_[tl.ds(1, 3, 0), ::2], np.s_[[1] * 3, ::2]),
        (np.s_[1, None, :, tl.ds(5, 128, 0)], np.s_[1:2, :, [5] * 128]),
    ],
)
def test_a_load_with_a_stride_of_0_repeats_one_element(index, picked):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[index]

    x = noise((2, 8, 128), "f4")
    check(body, x[picked], x)


def test_only_a_load_takes_a_stride_of_0():
    def body(x_ref, out_ref):
        out_ref[tl.ds(0, 8, 0)] = x_ref[...]

    x = noise((8, 128), "f4")
    with pytest.raises(tpusim.Error, match="only a load takes a stride of 0"):
        run(body, x, x)
