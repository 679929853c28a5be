"""Every ALU function against NumPy, one word at a time and in runs."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tpusim.jit import jit
from tpusim.numerics import alu
from tpusim.numerics.formats import FORMATS, NAN_WORD

SIZES = [0, 1e-45, 1e-40, 2**-126, 2**-25, 0.25, 0.5, 0.75, 1 - 2**-24, 1, 1 + 2**-23, 1.5, 2, 2.5]
SIZES += [3, math.pi, 4, 88.7, 88.8, 103.9, 104, 128, 149, 150, 464, 465, 61440, 2**23 + 1, 2**24]
SIZES += [2**31, 2**47, 2**48, 3.4028234e38, np.inf, np.nan]
FLOAT_EDGES = np.float32([SIZES, np.negative(SIZES)]).view(np.int32).ravel()
EDGES = np.r_[FLOAT_EDGES, np.int32([-33, -32, -2, -1, 2, 7, 31, 32, 33, 64, 128, 2**31 - 1])]


@jit
def run(code, out, a, b, c, count):
    alu.evaluate_run(code, out.ctypes.data, a.ctypes.data, b.ctypes.data, c.ctypes.data, count)


@jit
def one_at_a_time(code, out, a, b, c):
    for i in range(len(out)):
        out[i] = alu.evaluate(code, a[i], b[i], c[i])


def results(entry, a, b, c):
    out = np.empty_like(a)
    run(entry.code, out, a, b, c, len(a))
    return out


def flush(x):
    return np.where(abs(x) < 2.0**-126, np.copysign(np.float32(0), x), x)


def narrowed_to(fmt):
    def narrowed(words):
        values = words.view(fmt.wide.dtype)
        if fmt.is_float:
            values = np.where(np.isnan(values), np.float32(np.nan), flush(values))
        return values.astype(fmt.dtype).astype(fmt.wide.dtype)

    return narrowed


def truncated(x, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max).astype(dtype)


def pack_bf16(*words):
    halves = (words_of(narrowed_to(FORMATS[1])(x)).view(np.float32).astype(bfloat16) for x in words)
    return np.stack(list(halves), 1).view(np.int32).ravel()


def threefry(row, column_key, key):
    primitive = pytest.importorskip("jax.extend.random").threefry2x32_p
    words = (x.view(np.uint32) for x in (column_key, key, row, np.zeros_like(row)))
    return np.bitwise_xor(*primitive.bind(*words))


def power(x, y):
    # NumPy may take a square root for an exponent of 0.5, which differs at -0 and -infinity.
    return np.power(np.where((y == 0.5) & ((x == 0) | np.isinf(x)), abs(x), x), y)


# Where the reference is not just the ufunc of that name.
REFERENCES = {
    "select": np.where,
    "copy": np.copy,
    "to_int": lambda x: truncated(x, np.int32),
    "to_uint32": lambda x: truncated(x, np.uint32),
    "to_float": np.float32,
    **{name: narrowed_to(fmt) for name, fmt in alu.NARROWINGS.items()},
    "pack": lambda low, high, bits: (
        low.astype(np.int64) % 2 ** (bits % np.int64(32)) | high << bits % 32
    ),
    "pack_bf16": pack_bf16,
    "random": threefry,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "sin": lambda x: np.where(abs(x) < 2**48, np.sin(x), np.nan),
    "cos": lambda x: np.where(abs(x) < 2**48, np.cos(x), np.nan),
    "power": power,
}
APPROXIMATE = [e for e in alu.FUNCTIONS if e.name in alu.TRANSCENDENTAL - {"divide", "sqrt"}]
# `encode` and `decode` are the codec's, and are tested in bitcasts of scalars.
EXACT = [e for e in alu.FUNCTIONS if e not in APPROXIMATE and e.name not in ("encode", "decode")]


@np.errstate(all="ignore")
def reference(entry, operands):
    dtype = np.float32 if entry.on_floats else np.uint32 if entry.unsigned else np.int32
    values = [x.view(dtype) for x in operands[: entry.arity]]
    flushes = entry.on_floats and entry.name not in ("copy", "negative", "absolute")
    values = list(map(flush, values)) if flushes else values
    if entry in APPROXIMATE:
        values = [x.astype(np.float64) for x in values]
    result = (REFERENCES.get(entry.name) or getattr(np, entry.name))(*values)
    return flush(result) if flushes and result.dtype.kind == "f" else result


def words_of(values):
    if values.dtype != np.float32:
        return values.astype(np.int32)
    return np.where(np.isnan(values), np.int32(NAN_WORD), values.view(np.int32))


@np.errstate(all="ignore")
def worst_ulps(entry, operands):
    """The largest error. Signs, NaNs and infinities must be just as in the rounded truth."""
    words, truth = results(entry, *operands), reference(entry, operands)
    # Within rounding of the smallest normal number, a result may be flushed or not.
    size = abs(words.view(np.float32))
    edge = (size + abs(truth) < 2.0**-126 * (1 + 2.0**-22)) & (size + abs(truth) > 0)
    words, truth = words[~edge], truth[~edge]
    assert not ((size > 0) & (size < 2.0**-126)).any()
    nearest = truth.astype(np.float32)
    finite = np.isfinite(nearest)
    exact = ~finite | (truth == 0)
    np.testing.assert_array_equal(words[exact], words_of(nearest[exact]))
    np.testing.assert_array_equal(words[finite] < 0, np.signbit(truth[finite]))
    ulp = np.ldexp(1.0, np.frexp(np.maximum(abs(truth), 2.0**-126))[1] - 24)
    return np.max(abs(words.view(np.float32) - truth) / ulp, where=finite, initial=0)


@pytest.fixture(scope="module")
def operands():
    """Each pair of edge values, then random words, then floats and integers of modest size."""
    rng = np.random.default_rng(0)
    pairs = np.reshape(np.meshgrid(EDGES, EDGES), (2, -1))
    modest = rng.standard_normal((3, 50_000)) * 2.0 ** rng.integers(-4, 7, (3, 50_000))
    parts = [
        np.vstack([pairs, ~pairs[:1]]),
        rng.integers(-(2**31), 2**31, (3, 50_000), np.int32),
        modest.astype(np.float32).view(np.int32),
        modest[:, :5000].round().astype(np.float32).view(np.int32),
        modest[:, :5000].astype(np.int32),
    ]
    return list(np.hstack(parts))


@pytest.mark.parametrize("entry", EXACT, ids=repr)
def test_exact_functions_have_numpys_bits(entry, operands):
    expected = words_of(reference(entry, operands))
    if entry.on_floats and entry.name in ("maximum", "minimum"):
        # Between zeros of two signs NumPy's choice depends on the host; ours is the second.
        first, second = (flush(x.view(np.float32)).view(np.int32) for x in operands[:2])
        expected = np.where((first | second) << 1 == 0, second, expected)
    np.testing.assert_array_equal(results(entry, *operands), expected)


@pytest.mark.parametrize("entry", APPROXIMATE, ids=repr)
def test_approximate_functions_are_within_their_stated_ulps(entry, operands):
    assert worst_ulps(entry, operands) <= entry.ulps


@pytest.mark.slow
@pytest.mark.parametrize("entry", APPROXIMATE, ids=repr)
def test_every_61st_float32_is_within_the_stated_ulps(entry):
    rng = np.random.default_rng(0)
    worst = 0
    for start in range(-(2**31), 2**31, 2**22):
        x = np.arange(start, start + 2**22, 61).astype(np.int32)
        y = x
        if entry.arity == 2:  # exponents that spread the results over the whole range
            with np.errstate(all="ignore"):
                y = np.float32(rng.uniform(-155, 130, len(x)) / np.log2(abs(x.view(np.float32))))
                y = np.where(x < 0, y.round(), y).view(np.int32)
        worst = max(worst, worst_ulps(entry, [x, y, x]))
    print(f"{entry.name}: {worst:.3f} ULP")
    assert worst <= entry.ulps


@pytest.mark.parametrize("entry", alu.FUNCTIONS, ids=repr)
def test_a_word_at_a_time_agrees_with_a_run(entry, operands):
    out = np.empty_like(operands[0])
    one_at_a_time(entry.code, out, *operands)
    np.testing.assert_array_equal(out, results(entry, *operands))


@pytest.mark.parametrize("entry", alu.FUNCTIONS, ids=repr)
def test_a_run_may_work_in_place_and_stops_at_its_count(entry, operands):
    sources = [x[-20_000:][:200] for x in operands]
    expected = results(entry, *sources)
    for which in range(entry.arity):
        for count in (0, 1, 15, 64, 131):
            copies = [x.copy() for x in sources]
            run(entry.code, copies[which], *copies, count)
            assert copies[which].tolist() == [*expected[:count], *sources[which][count:]]


def test_the_transcendental_unit_takes_only_functions_of_floats():
    assert {"divide", "sqrt", "exp", "power"} <= alu.TRANSCENDENTAL
    assert not {"floor", "ceil", "rint", "trunc"} & alu.TRANSCENDENTAL
    for name in alu.TRANSCENDENTAL:
        assert alu.has_function(name, True)
        assert not alu.has_function(name, False)
