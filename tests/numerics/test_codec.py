"""The codec against ml_dtypes, and on what it leaves open: every bit pattern comes back."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.numerics.test_alu import flush
from tests.oracles import exact_fma
from tpusim.jit import jit
from tpusim.numerics import codec
from tpusim.numerics.casts import cast
from tpusim.numerics.codec import decode, encode, narrow
from tpusim.numerics.formats import BF16, BOOL, E4M3, E5M2, FORMATS, NAN_WORD
from tpusim.numerics.transcendental import _fma
from tpusim.numerics.words import as_float, canonical, float_to_int

NARROW_FLOATS = [fmt for fmt in FORMATS if fmt.is_float and fmt.bits < 32]
NAN_BITS = {"bf16": 0x7FC0, "f16": 0x7E00, "e4m3": 0x7F, "e5m2": 0x7E, "e4m3b11": 0x80, "e2m1": 8}

run_decode, run_encode = jit(codec.decode_run), jit(codec.encode_run)


@jit
def one_at_a_time(code, inputs, decoded, encoded, narrowed):
    for i in range(len(inputs)):
        decoded[i] = decode(code, inputs[i])
        encoded[i] = encode(code, inputs[i])
        narrowed[i] = narrow(code, inputs[i])


@jit
def scalar_helpers(a, b, c):
    return canonical(_fma(as_float(a), as_float(b), as_float(c))), float_to_int(as_float(a))


def bits_type(fmt):
    return np.dtype(f"u{fmt.itemsize}")


def decoded(fmt, bits):
    words = np.empty(len(bits), np.int32)
    run_decode(fmt.code, bits.ctypes.data, words, 0, len(bits))
    return words


def encoded(fmt, words):
    bits = np.empty(len(words), bits_type(fmt))
    run_encode(fmt.code, words, 0, bits.ctypes.data, len(words))
    return bits


def scalars(fmt, inputs):
    """What `decode`, `encode` and `narrow` give."""
    results = np.empty_like(inputs), *np.empty((2, len(inputs)), np.int64)
    one_at_a_time(fmt.code, inputs, *results)
    return results


@np.errstate(all="ignore")
def expected_bits(fmt, words):
    """Those of a cast, which flushes subnormals and has one NaN."""
    values = words.view(fmt.wide.dtype)
    if fmt not in NARROW_FLOATS:
        return values.astype(fmt.dtype).view(bits_type(fmt))
    rounded = flush(values).astype(fmt.dtype)
    bits = rounded.view(bits_type(fmt))
    bits[np.isnan(values) | np.isnan(rounded)] = NAN_BITS[fmt.name]
    return bits


@pytest.fixture(scope="module")
def boundaries():
    """Every value of a narrow float, every tie between two, and the float32s on either side."""
    high = np.arange(1 << 20, dtype=np.uint32)[:, None] << 12
    return (high | np.array([0, 1, 0xFFF], np.uint32)).view(np.int32).ravel()


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
@np.errstate(all="ignore")
def test_decode_every_pattern_and_encode_it_back(fmt, boundaries):
    bits = np.arange(2**fmt.bits).astype(bits_type(fmt)) if fmt.bits < 32 else boundaries.view("u4")
    words = decoded(fmt, bits)
    if fmt is BOOL:
        np.testing.assert_array_equal(words, bits != 0)
        return
    expected = bits.view(fmt.dtype).astype(fmt.wide.dtype)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(words[numbers], expected.view(np.int32)[numbers])
    assert np.isnan(words.view(np.float32)[~numbers]).all()
    np.testing.assert_array_equal(encoded(fmt, words), bits)


@pytest.mark.parametrize("fmt", [fmt for fmt in FORMATS if fmt.bits < 32], ids=str)
def test_narrow_at_every_rounding_boundary(fmt, boundaries):
    np.testing.assert_array_equal(scalars(fmt, boundaries)[2], expected_bits(fmt, boundaries))


@pytest.mark.slow
@pytest.mark.parametrize("fmt", [BF16, E4M3, E5M2], ids=str)
def test_cast_every_float32(fmt):
    low = np.arange(1 << 16, dtype=np.uint32)
    for high in range(0, 1 << 32, 1 << 16):
        words = (low + high).view(np.int32)
        found = cast(words.view(np.float32), fmt).view(bits_type(fmt))
        assert np.array_equal(found, expected_bits(fmt, words)), hex(high)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_scalar_codec_agrees_and_ignores_high_bits(fmt, boundaries):
    for inputs in (boundaries[::7].copy(), boundaries[::7].byteswap()):
        words, bits, _ = scalars(fmt, inputs)
        low = (inputs.view(np.uint32) & 2**fmt.bits - 1).astype(bits_type(fmt))
        np.testing.assert_array_equal(words, decoded(fmt, low))
        np.testing.assert_array_equal(bits, encoded(fmt, inputs))


@pytest.mark.parametrize("fmt", [fmt for fmt in FORMATS if fmt is not BOOL], ids=str)
@pytest.mark.parametrize("count", [0, 1, 7, 33, 100])
def test_runs_touch_only_their_range(fmt, count):
    values = (np.arange(count) % 4 + 1).astype(fmt.dtype)
    words = np.full(count + 6, -1, np.int32)
    run_decode(fmt.code, values.ctypes.data, words, 3, count)
    assert words.tolist() == [-1] * 3 + values.astype(fmt.wide.dtype).view("i4").tolist() + [-1] * 3
    memory = np.zeros(count + 2, fmt.dtype)
    run_encode(fmt.code, words, 3, memory[1:].ctypes.data, count)
    assert memory.tolist() == [0, *values.tolist(), 0]


@given(*[st.floats(width=32)] * 3)
def test_fma_rounds_once(a, b, c):
    word, _ = scalar_helpers(*np.float32([a, b, c]).view(np.int32).tolist())
    expected = np.float32(exact_fma(a, b, c))
    assert word == (NAN_WORD if np.isnan(expected) else expected.view(np.int32))


@given(st.floats(width=32, allow_nan=False) | st.floats(-(2.0**32), 2.0**32, width=32))
def test_float_to_int_truncates_and_saturates(value):
    _, integer = scalar_helpers(int(np.float32(value).view(np.int32)), 0, 0)
    assert integer == int(min(max(value, -(2**31)), 2**31 - 1))
