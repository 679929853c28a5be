"""The codec against ml_dtypes, with the machine's two differences: the bf16 flush and one NaN."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.numerics.test_alu import flush
from tests.oracles import exact_fma
from tpusim.jit import jit
from tpusim.numerics import codec
from tpusim.numerics.codec import as_float, canonical, decode, encode, float_to_int
from tpusim.numerics.formats import BF16, BOOL, E4M3, E5M2, F32, FORMATS, INT8, NAN_WORD
from tpusim.numerics.transcendental import _fma

NARROW_FLOATS = (BF16, E4M3, E5M2)
NAN_BITS = {BF16: 0x7FC0, E4M3: 0x7F, E5M2: 0x7E}

run_decode, run_encode = jit(codec.decode_run), jit(codec.encode_run)


@jit
def one_at_a_time(code, inputs, decoded, encoded):
    for i in range(len(inputs)):
        decoded[i] = decode(code, inputs[i])
        encoded[i] = encode(code, inputs[i])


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


@np.errstate(all="ignore")
def expected_words(fmt, bits):
    if fmt is BOOL:
        return (bits != 0).astype(np.int32)
    values = bits.view(fmt.dtype).astype(fmt.wide.dtype)
    if fmt is BF16:
        values = flush(values)
    return np.where(np.isnan(values), np.int32(NAN_WORD), values.view(np.int32))


@np.errstate(all="ignore")
def expected_bits(fmt, words):
    values = words.view(fmt.wide.dtype)
    narrow = (flush(values) if fmt is BF16 else values).astype(fmt.dtype)
    bits = narrow.view(bits_type(fmt))
    if fmt in NARROW_FLOATS:
        bits[np.isnan(narrow)] = NAN_BITS[fmt]
    return bits


@pytest.fixture(scope="module")
def boundaries():
    """Every value of a narrow float, every tie between two, and the float32s on either side."""
    high = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    low = np.array([0, 1, 0x7F, 0x80, 0xFF, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    return (high | low).view(np.int32).ravel()


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_decode_every_pattern(fmt, boundaries):
    if fmt.itemsize < 4:
        bits = np.arange(256**fmt.itemsize).astype(bits_type(fmt))
    else:
        bits = boundaries.view(np.uint32)
    np.testing.assert_array_equal(decoded(fmt, bits), expected_words(fmt, bits))


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_encode_every_rounding_boundary(fmt, boundaries):
    np.testing.assert_array_equal(encoded(fmt, boundaries), expected_bits(fmt, boundaries))


@pytest.mark.slow
@pytest.mark.parametrize("fmt", NARROW_FLOATS, ids=str)
def test_encode_every_float32(fmt):
    low = np.arange(1 << 16, dtype=np.uint32)
    for high in range(0, 1 << 32, 1 << 16):
        words = (low + high).view(np.int32)
        assert np.array_equal(encoded(fmt, words), expected_bits(fmt, words)), hex(high)


@pytest.mark.parametrize("fmt", FORMATS, ids=str)
def test_scalar_codec_agrees_and_ignores_high_bits(fmt, boundaries):
    words, bits = np.empty_like(boundaries), np.empty(len(boundaries), np.int64)
    for inputs in (boundaries, boundaries.byteswap()):
        one_at_a_time(fmt.code, inputs, words, bits)
        np.testing.assert_array_equal(words, expected_words(fmt, inputs.astype(bits_type(fmt))))
        np.testing.assert_array_equal(bits, expected_bits(fmt, inputs))


@pytest.mark.parametrize("fmt", [F32, BF16, E4M3, INT8], ids=str)
@pytest.mark.parametrize("count", [0, 1, 7, 33, 100])
def test_runs_touch_only_their_range(fmt, count):
    values = (np.arange(count) % 15 + 1).astype(fmt.dtype)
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
