from functools import partial

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import tpusim
from tests.oracles import exact_dot
from tests.strategies import OPERANDS, bits, random_array
from tpusim import Shape, kernels
from tpusim.chips import preset_names

ENGINES = ("fast", "stepped")


def f32(array):
    return array.astype(np.float32)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("chip", "size"), [("v5e", 128), ("v6e", 256)])
@pytest.mark.parametrize("dtypes", ["bf16 bf16", "e4m3 e5m2", "int8 bf16", "e5m2 e5m2"])
def test_the_documented_order_of_accumulation(engine, chip, size, dtypes):
    first, second = dtypes.split()
    a, b = random_array((2, 900), first), random_array((900, 3), second, 1)
    expected = np.zeros((2, 3), np.float32)
    for k in range(0, 900, 384):
        expected += exact_dot(f32(a[:, k : k + 384]), f32(b[k : k + 384]), size)
    result = tpusim.run(partial(kernels.matmul, bk=384), a, b, chip=chip, engine=engine)
    np.testing.assert_array_equal(bits(result.output), bits(expected))


@pytest.mark.parametrize(
    ("precision", "pairs"),
    [("default", "hh"), ("high", "mh hm hh"), ("highest", "mm hl lh hm mh hh")],
)
def test_f32_is_a_sum_of_bf16_dots(precision, pairs):
    def terms(x):
        high = f32(x.astype(bfloat16))
        middle = f32((x - high).astype(bfloat16))
        return {"h": high, "m": middle, "l": f32((x - high - middle).astype(bfloat16))}

    a, b = random_array((2, 150), "f32"), random_array((150, 3), "f32", 1)
    expected = sum(exact_dot(terms(a)[i], terms(b)[j], 128) for i, j in pairs.split())
    result = tpusim.run(kernels.matmul, a, b, precision=precision)
    np.testing.assert_array_equal(bits(result.output), bits(expected))


def test_passes_cost_mxu_time_and_buy_accuracy():
    a, b = random_array((256, 512), "f32"), random_array((512, 256), "f32", 1)
    runs = [tpusim.run(kernels.matmul, a, b, precision=p) for p in ("default", "high", "highest")]
    errors = [np.abs(run.output - a.astype(float) @ b).max() for run in runs]
    assert errors[0] > 100 * errors[1] > 200 * errors[2]
    streaming = np.array([run.breakdown["mxu"] for run in runs])
    assert streaming / streaming[0] == pytest.approx([1, 3, 6], rel=0.15)
    assert {run.flops for run in runs} == {2 * 256 * 512 * 256}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("precision", ["default", "high", "highest"])
def test_infinities_nan_overflow_and_subnormals(engine, precision):
    a = np.float32([[np.inf, 1], [np.nan, 1], [np.inf, -np.inf], [1.001e30, 0], [1e-40, 0]])
    b = np.float32([[1.001e10, -1], [1, -1]])
    out = tpusim.run(kernels.matmul, a, b, engine=engine, precision=precision).output
    expected = [[np.inf, -np.inf], [np.nan] * 2, [np.nan] * 2, [np.inf, -1.001e30], [0, 0]]
    np.testing.assert_allclose(out, expected, rtol=2**-8)
    assert set(bits(out[1:3]).flat) == {0x7FC00000}


def test_a_bf16_subnormal_operand_is_zero_and_an_fp8_one_is_not():
    big = np.float32([[2.0**100]])
    assert tpusim.run(kernels.matmul, np.array([[2.0**-130]], bfloat16), big).output == 0
    assert tpusim.run(kernels.matmul, tpusim.cast([[2.0**-9]], "e4m3"), big).output == 2.0**91


@pytest.mark.parametrize("chip", ["v1", "v5e", tpusim.chip("v7", dtypes={"int8": "widened"})])
def test_int8_is_exact_and_wraps_in_int32(chip):
    a, b = random_array((3, 140_000), "int8"), random_array((140_000, 2), "int8", 1)
    a[0], b[:, 0] = -128, -128
    exact = a.astype(np.int64) @ b.astype(np.int64)
    assert exact[0, 0] > 2**31
    output = tpusim.run(kernels.matmul, a, b, chip=chip).output
    assert output.dtype == np.int32
    np.testing.assert_array_equal(output, exact.astype(np.int32))


@pytest.mark.parametrize("chip", ["v5e", "v6e"])
def test_outputs_recorded_on_a_real_tpu(silicon, chip):
    recorded = np.load(silicon / "matmul_outputs.npy")
    x = (1 + np.float32(0.001) * np.arange(1024 * 512, dtype=np.float32)).reshape(1024, 512)
    program = partial(kernels.matmul, bm=256, bk=256, bn=256)
    ours = tpusim.run(program, x, x[:512, :256], chip=chip).output[::16, ::16]
    ulps = np.abs(ours.view(np.int32) - recorded.view(np.int32))
    assert ulps.max() <= 1
    assert np.count_nonzero(ulps == 0) == 1009


@settings(max_examples=40)
@given(
    st.tuples(*[st.integers(1, 700)] * 3),
    st.sampled_from(OPERANDS),
    st.sampled_from([None, 128, 256, 1024]),
    st.sampled_from(["v4", "v5e", "v6e"]),
)
def test_any_shape(sizes, dtype, tile, chip):
    m, k, n = sizes
    a, b = random_array((m, k), dtype), random_array((k, n), dtype, 1)
    check = tpusim.validate(partial(kernels.matmul, bm=tile, bk=tile, bn=tile), a, b, chip=chip)
    assert check.ok
    assert check.result.flops == 2 * m * k * n


SMALL_VMEM = tpusim.chip("v5e", vmem_bytes=2 << 20)


@settings(max_examples=60)
@given(
    st.tuples(*[st.sampled_from([1, 100, 1000, 1024, 3000, 4099])] * 3),
    st.tuples(*[st.sampled_from(OPERANDS)] * 2),
    st.sampled_from(["default", "high", "highest"]),
    st.sampled_from([None, 256]),
    st.sampled_from(["v4", "v5e", "v6e", SMALL_VMEM]),
)
@example((1, 3000, 1000), ("e4m3", "e4m3"), "default", None, SMALL_VMEM)
@example((8, 3000, 1000), ("bf16", "e5m2"), "highest", None, SMALL_VMEM)
def test_the_default_tiles_fit(sizes, dtypes, precision, bm, chip):
    m, k, n = sizes
    a, b = Shape((m, k), dtypes[0]), Shape((k, n), dtypes[1])
    result = tpusim.run(partial(kernels.matmul, bm=bm), a, b, chip=chip, precision=precision)
    assert result.vmem_bytes <= result.chip.vmem_limit_bytes


@pytest.mark.parametrize("name", preset_names())
def test_the_published_peak_comes_out_of_the_machine(name):
    """Twice the rows through the same weights: the extra time is the MXUs' own rate."""
    chip = tpusim.chip(name, hbm_bandwidth=1e17, vmem_bytes=1 << 30, vmem_limit_bytes=1 << 30)
    for dtype in (d for d, support in chip.dtypes.items() if support not in ("widened", "refused")):
        if name == "v6e" and "int4" in dtype:
            continue  # adding to the sums in VMEM fills its VPU; tests/mxu shows this peak
        short, long = (
            tpusim.run(
                partial(kernels.matmul, bm=bm, bk=2048, bn=512),
                Shape((bm * chip.cores, 1 << 18), dtype),
                Shape((1 << 18, 512), dtype),
                chip=chip,
            )
            for bm in (1024, 2048)
        )
        rate = (long.flops - short.flops) / (long.seconds - short.seconds)
        assert rate == pytest.approx(chip.peak_flops(dtype), rel=0.01)
        assert long.utilization == pytest.approx(long.flops / long.seconds / chip.peak_flops(dtype))


def test_a_widened_dtype_pays_for_its_casts():
    e4m3, e5m2 = (
        tpusim.run(kernels.matmul, Shape((8, 2048), dtype), Shape((2048, 2048), dtype))
        for dtype in ("e4m3", "e5m2")
    )
    assert e4m3.traffic == e5m2.traffic
    assert e4m3.cycles > e5m2.cycles


def test_a_refused_dtype():
    with pytest.raises(tpusim.Error, match="v7 takes no int8"):
        tpusim.run(kernels.matmul, Shape((8, 8), "int8"), Shape((8, 8), "int8"), chip="v7")


@pytest.mark.parametrize(
    ("shapes", "keywords", "message"),
    [
        (((4, 5), (6, 7)), {}, r"not \(4, 5\) and \(6, 7\)"),
        (((4,), (4, 7)), {}, r"not \(4,\) and"),
        (((0, 5), (5, 7)), {}, "is empty; every dimension"),
        (((200, 5), (5, 7)), {"bm": 100}, "bm=100 must be a multiple of 8"),
        (((8, 5), (5, 7)), {"bn": 0}, "bn must be a positive whole number"),
        (((8, 5), (5, 7)), {"bk": "big"}, "bk must be a positive whole number"),
        (((8, 5), (5, 7)), {"bq": 8}, "unknown parameter 'bq'"),
        (((8, 5), (5, 7)), {"out_dtype": "f7"}, "unknown dtype 'f7'"),
    ],
)
def test_bad_arguments(shapes, keywords, message):
    with pytest.raises(tpusim.Error, match=message):
        tpusim.run(partial(kernels.matmul, **keywords), *map(np.ones, shapes))
