import subprocess
import sys
import tracemalloc
from math import inf, nan

import numpy as np
import pytest

from tpusim.errors import Error
from tpusim.numerics import casts
from tpusim.numerics.casts import admit, cast
from tpusim.numerics.formats import BOOL, E4M3, E4M3B11, FORMATS, UINT32, format_of

F32_MAX = float(np.finfo(np.float32).max)
BF16_MAX = (2 - 2**-7) * 2.0**127

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("value", "dtype", "plain", "saturated"),
    [
        (1 + 2**-8, "bf16", 1.0, 1.0),
        (1 + 3 * 2**-8, "bf16", 1 + 2**-6, 1 + 2**-6),
        (2.0**-126, "bf16", 2.0**-126, 2.0**-126),
        (-(2.0**-126 - 2.0**-149), "bf16", -0.0, -0.0),
        (F32_MAX, "bf16", inf, BF16_MAX),
        (-inf, "bf16", -inf, -BF16_MAX),
        (464.0, "e4m3", 448.0, 448.0),
        (465.0, "e4m3", nan, 448.0),
        (-inf, "e4m3", nan, -448.0),
        (-nan, "e4m3", nan, nan),
        (2.0**-9, "e4m3", 2.0**-9, 2.0**-9),
        (-(2.0**-10), "e4m3", -0.0, -0.0),
        (61439.0, "e5m2", 57344.0, 57344.0),
        (61440.0, "e5m2", inf, 57344.0),
        (2.0**-16, "e5m2", 2.0**-16, 2.0**-16),
        (2.0**-149, "f32", 2.0**-149, 2.0**-149),
        (1e300, "f32", inf, F32_MAX),
        (-nan, "f32", -nan, -nan),
        (65519.0, "f16", 65504.0, 65504.0),
        (65520.0, "f16", inf, 65504.0),
        (1.5 * 2.0**-24, "f16", 2.0**-23, 2.0**-23),
        (31.0, "e4m3b11", nan, 30.0),
        (-0.0, "e4m3b11", 0.0, 0.0),
        (-inf, "e2m1", -6.0, -6.0),
        (2.5, "e2m1", 2.0, 2.0),
        (2.0**32 - 256, "uint32", 2**32 - 256, 2**32 - 256),
        (inf, "uint32", 2**32 - 1, 2**32 - 1),
        (-1.0, "uint32", 0, 0),
        (-1, "uint32", 2**32 - 1, 0),
        (np.uint32(2**32 - 1), "int32", -1, 2**31 - 1),
        (np.uint32(2**32 - 1), "f32", 2.0**32, 2.0**32),
        (-1.0, "uint8", 255, 0),
        (9, "int4", -7, 7),
        (-2.9, "int32", -2, -2),
        (2.0**31 - 128, "int32", 2**31 - 128, 2**31 - 128),
        (2.0**31, "int32", 2**31 - 1, 2**31 - 1),
        (-inf, "int32", -(2**31), -(2**31)),
        (nan, "int32", 0, 0),
        (200.7, "int8", -56, 127),
        (inf, "int8", -1, 127),
        (nan, "int8", 0, 0),
        (-129, "int8", 127, -128),
        (2**24 + 1, "f32", 2.0**24, 2.0**24),
        (2**24 + 2**16 + 1, "bf16", 2.0**24, 2.0**24),  # float32 first makes it a tie
        (1000, "e4m3", nan, 448.0),
        (-0.0, "bool", False, False),
        (0.5, "bool", True, True),
        (nan, "bool", True, True),
        (256, "bool", True, True),
    ],
)
def test_edge_values(value, dtype, plain, saturated):
    for saturate, expected in ((False, plain), (True, saturated)):
        for shape in ((), (67,)):  # the scalar loop and the vector one
            result = cast(np.full(shape, value), dtype, saturate=saturate)
            assert result.shape == shape
            assert result.tobytes() == np.full(shape, expected, format_of(dtype).dtype).tobytes()


@pytest.mark.parametrize("source", FORMATS, ids=str)
@pytest.mark.parametrize("target", FORMATS, ids=str)
def test_every_pair_of_formats(source, target):
    numbers = np.random.default_rng(0).uniform(-100, 100, (3, 1500))
    numbers[0, :9] = 0
    numbers = numbers.clip(-30, 30) if source is E4M3B11 else numbers  # it overflows to NaN
    array = (numbers if source.is_float else numbers.astype(np.int64)).astype(source.dtype)
    exact = array.astype(np.float64)
    if not target.is_float and target is not BOOL:
        exact = exact.clip(0) if source.is_float and target is UINT32 else exact
        exact = exact.astype(np.int64)
    with np.errstate(over="ignore"):
        expected = (exact.astype(np.float32) if target.is_float else exact).astype(target.dtype)
    if target is E4M3:
        expected[np.isnan(expected)] = nan  # an overflow has no sign
    result = cast(array, target.dtype)
    assert result.dtype == target.dtype
    assert not np.shares_memory(result, array)
    assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("shape", [(1000,), (37, 29), (2, 3, 250), (1, 1000), (1000, 1), (0, 5)])
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "f2", "i8"])
@pytest.mark.parametrize("order", "CF")
def test_chunks_cover_any_layout(monkeypatch, shape, dtype, order):
    monkeypatch.setattr(casts, "_CHUNK_ELEMENTS", 96)
    array = np.random.default_rng(0).normal(0, 99, shape).astype(dtype, order=order)[::-1]
    expected = array.astype(np.float32).astype(format_of("bf16").dtype)
    assert cast(array, "bf16").tobytes() == expected.tobytes()


def test_cast_makes_no_full_size_temporary(monkeypatch):
    monkeypatch.setenv("TPUSIM_THREADS", "2")
    array = np.broadcast_to(1.0, (4096, 8192))
    cast(array[:1], "e4m3")  # compile first
    tracemalloc.start()
    try:
        result = cast(array, "e4m3")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.5 * result.nbytes


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_admit_copies_only_what_it_must_convert(fmt):
    array = np.arange(6).reshape(2, 3).astype(fmt.dtype)
    assert admit(array) is array
    unaligned = np.frombuffer(b"\0" + array.tobytes(), fmt.dtype, offset=1).reshape(2, 3)
    swapped = array.byteswap().view(fmt.dtype.newbyteorder())
    for awkward in (np.asfortranarray(array), unaligned, swapped):
        result = admit(awkward)
        assert result.dtype == fmt.dtype
        assert result.flags.c_contiguous
        assert result.flags.aligned
        assert result.tobytes() == array.tobytes()


@pytest.mark.parametrize("dtype", ["f8", ">f8", np.longdouble, ">i8", "u8"])
def test_admit_narrows_to_32_bits(dtype):
    result = admit(np.array(7, dtype))
    assert (result.shape, result.item()) == ((), 7)
    assert result.dtype == (np.float32 if np.dtype(dtype).kind == "f" else np.int32)


def test_admit_takes_the_ends_of_each_range():
    assert admit([-(2**31), 2**31 - 1]).tolist() == [-(2**31), 2**31 - 1]
    assert admit([1e300, -1e300, 1e-300]).tolist() == [inf, -inf, 0]
    assert admit(np.empty((0, 2), np.int64)).shape == (0, 2)


@pytest.mark.parametrize("function", [admit, lambda array: cast(array, "f32")])
@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([0, 2**31]), "2147483648 does not fit"),
        (np.array([0, -(2**31) - 1]), "-2147483649 does not fit"),
        (np.array([2**64 - 1], np.uint64), "18446744073709551615 does not fit"),
        (np.array([1j]), "complex128"),
        (np.array([None]), "object"),
        (np.array(["1"]), "U1"),
        (np.zeros(1, "V2"), "V2"),
        (np.zeros(1, "m8[s]"), "timedelta"),
        ([[1, 2], [3]], "not an array"),
        (np.broadcast_to(1.0, (1 << 24, 1 << 24)), "memory"),
    ],
)
def test_refusals(function, array, message):
    with pytest.raises(Error, match=message):
        function(array)


def test_numba_is_imported_only_for_a_real_cast():
    script = (
        "import sys; from tpusim.numerics.casts import admit, cast;"
        "admit([1.0]); cast([1], 'int32'); assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
