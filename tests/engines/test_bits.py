"""Moves and bitcasts keep every bit of every format, and casts give those of `tpusim.cast`."""

import numpy as np
import pytest

import tpusim
from tests.oracles import bitcast_rows
from tests.strategies import assert_engines_agree, bits, random_bits
from tpusim import lang as tl
from tpusim.lang import bitcast, pack_elementwise, unpack_elementwise
from tpusim.numerics.anomalies import KINDS
from tpusim.numerics.formats import BF16, BOOL, F32, FORMATS, SIGNED, UNSIGNED, format_of

NUMBERS = [fmt for fmt in FORMATS if fmt is not BOOL]


def check(function, expected, *arrays):
    """`function` of whole blocks gives the bits of the arrays in `expected`."""

    def body(*refs):
        results = function(*(ref[...] for ref in refs[: len(arrays)]))
        for ref, result in zip(refs[len(arrays) :], results, strict=True):
            ref[...] = result

    result = assert_engines_agree(tl.kernel(body, list(expected)), *arrays)
    for ours, theirs in zip(result.output, expected, strict=True):
        np.testing.assert_array_equal(bits(ours), bits(theirs), str(theirs.dtype))
    return result


@pytest.mark.parametrize("fmt", NUMBERS, ids=str)
def test_moves_keep_every_bit(fmt):
    x = random_bits((70, 130), fmt)
    mask = np.random.default_rng(1).random(x.shape) < 0.5

    def moves(x, mask):
        return x, x.T, x[3:, 1:], np.where(mask, x, x[::-1]), np.broadcast_to(x[5, 7], (2, 3))

    check(moves, [np.ascontiguousarray(y) for y in moves(x, mask)], x, mask)


@pytest.mark.parametrize("source", NUMBERS, ids=str)
def test_casts_to_every_format(source):
    x = random_bits((16, 128), source)
    expected = [tpusim.cast(x, fmt) for fmt in FORMATS]
    check(lambda x: [x.astype(fmt.dtype) for fmt in FORMATS], expected, x)


@pytest.mark.parametrize("source", NUMBERS, ids=str)
def test_bitcasts_to_every_format_and_back(source):
    x = random_bits((2, 24, 130), source)
    there = [bitcast_rows(x, fmt.dtype) for fmt in NUMBERS]

    def function(x):
        there = [bitcast(x, fmt.dtype) for fmt in NUMBERS]
        return *there, *(bitcast(y, x.dtype) for y in there)

    check(function, [*there, *[x] * len(there)], x)


@pytest.mark.parametrize("source", NUMBERS, ids=str)
def test_bitcasts_of_scalars(source):
    x = random_bits((1, 8), source)
    targets = [fmt.dtype for fmt in NUMBERS if fmt.bits == source.bits]

    def body(x_ref, *outs):
        for out in outs:
            for i in range(8):
                out[0, i] = bitcast(x_ref[0, i], out.dtype)

    result = assert_engines_agree(tl.kernel(body, [x.view(dtype) for dtype in targets]), x)
    assert [y.tobytes() for y in result.output] == [x.tobytes()] * len(targets)


def test_a_bitcast_takes_no_cycle():
    x = random_bits((128, 128), F32)
    there_and_back = check(lambda x: [bitcast(bitcast(x, BF16.dtype), x.dtype)], [x], x)
    assert there_and_back.cycles == check(lambda x: [x], [x], x).cycles


@pytest.mark.parametrize("narrow", ["bf16", "int8", "uint4"])
@pytest.mark.parametrize("engine", ["fast", "stepped"])
def test_a_word_takes_the_poison_of_its_fields(narrow, engine):
    fmt = format_of(narrow)

    def body(x_ref, out, scratch, *, row, through):
        scratch[:9] = x_ref[...]
        out[...] = bitcast(bitcast(scratch[...], through), fmt.dtype)[row : row + 1]

    def run(row, through):
        scratch = [tl.VMEM((16, 128), narrow)]
        kernel = tl.kernel(
            lambda *refs: body(*refs, row=row, through=through), x[:1], scratch_shapes=scratch
        )
        return tpusim.run(kernel, x, engine=engine, strict=True).output

    x = random_bits((9, 128), fmt)
    assert run(7, np.int32).tobytes() == x[7].tobytes()
    assert run(8, SIGNED[fmt.bits].dtype).tobytes() == x[8].tobytes()
    with pytest.raises(tpusim.Error, match=r"written|uninitiali"):
        run(8, np.int32)


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [("f32", "bf16"), ("int32", "int16"), ("int32", "int4"), ("uint32", "uint8"), ("int8", "int4")],
)
def test_pack_elementwise_and_its_inverse(wide, narrow):
    wide, narrow = format_of(wide), format_of(narrow)
    count = wide.bits // narrow.bits
    xs = random_bits((count, 9, 130), wide)
    parts = tpusim.cast(xs, narrow)
    packed = bitcast_rows(parts.swapaxes(0, 1), UNSIGNED[wide.bits].dtype)[:, 0]

    def function(xs):
        packed = pack_elementwise([xs[i] for i in range(count)], narrow.dtype)
        return packed, *(unpack_elementwise(packed, i, narrow, wide) for i in range(count))

    check(function, [packed, *parts.astype(wide.dtype)], xs)


def test_uint32_is_unsigned_in_every_function():
    x, y = random_bits((2, 9, 130), format_of("uint32"))

    def function(x, y):
        ordered = x < y, x >= y, np.maximum(x, y), np.minimum(x, y), x.max(0), x.min(1), abs(x)
        return *ordered, x // (y >> 9), x % (y >> 3), x >> (y & 31), x.astype(np.float32)

    check(function, function(x, y), x, y)


def test_arithmetic_flushes_the_bf16_subnormals_that_moves_keep():
    x = np.uint16([[1, 0x807F, 0xFFC1]]).view(BF16.dtype)
    flushed = np.uint16([[0, 0x8000, 0x7FC0]]).view(BF16.dtype)
    check(lambda x: [x + x, x * 1, x.astype(np.float32).astype(x.dtype)], [flushed] * 3, x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: bitcast(x.astype(BF16.dtype), np.int32), "whole rows"),
        (lambda x: bitcast(x[0], np.int8), "whole rows"),
        (lambda x: bitcast(x > 0, np.int8), "no bool"),
        (lambda x: pack_elementwise([x], "bf16"), "pack 2 blocks, not 1"),
        (lambda x: pack_elementwise([x, x[:1]], "bf16"), "of one type"),
        (lambda x: pack_elementwise([x, x], "int16"), "does not pack"),
        (lambda x: unpack_elementwise(x, 2, "bf16", "f32"), "no field 2"),
        (lambda x: unpack_elementwise(x, 0, "int8", "int16"), "another width"),
    ],
)
def test_misuse_is_named(function, message):
    x = np.ones((3, 128), np.float32)
    with pytest.raises(tpusim.Error, match=message):
        check(function, [x], x)


@pytest.mark.parametrize("fmt", NUMBERS, ids=str)
def test_the_debugger_shows_every_format(fmt):
    def body(few_ref, x_ref, out):
        out[:3] = x_ref[:3]
        out[3:] = x_ref[3:]

    few, x = random_bits((5,), fmt.wide), random_bits((8 * fmt.packing, 128), fmt)
    debugger = tpusim.debug(tl.kernel(body, x, num_scalar_prefetch=1), few, x)
    debugger.run_until(lambda d: not d.vmem.poison("out").all())
    assert debugger.smem["few"].tobytes() == few.tobytes()
    assert debugger.vmem["x"].tobytes() == x.tobytes()
    assert debugger.vmem["out"][:3].tobytes() == x[:3].tobytes()
    assert debugger.vmem.poison("out").all(1).tolist() == [False] * 3 + [True] * (len(x) - 3)
    vreg = next(vreg for vreg in debugger.vregs.values() if vreg.poison[3].all())
    assert (vreg.values.dtype, vreg.values[:3].tobytes()) == (fmt.dtype, x[:3].tobytes())


@pytest.mark.parametrize(
    ("dtype", "counts"),
    [
        ("f16", (1, 1, 0)),
        ("e4m3b11", (2, 1, 2)),
        ("e2m1", (3, 1, 0)),
        ("uint32", (1, 0, 0)),
        ("uint8", (1, 0, 0)),
        ("int4", (3, 0, 0)),
    ],
)
def test_casts_count_their_anomalies(dtype, counts):
    x = np.float32([[1, 1e-9, 9, 40, -1e5]])
    found = tpusim.validate(lambda x: x.astype(format_of(dtype).dtype), x)
    assert tuple(getattr(found, kind).count for kind in KINDS) == counts
