"""The narrow and unsigned formats in NumPy programs: NumPy's values and dtypes."""

import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest

import tpusim
from tests.graphs import assert_same_bits, evaluated, graph_of, listed
from tpusim import nn
from tpusim.ir import source_locations
from tpusim.ir.parser import parse_graph
from tpusim.ir.printer import graph_text

INTEGERS = [np.uint8, np.int16, np.uint16, np.uint32]
NIBBLES = [ml_dtypes.int4, ml_dtypes.uint4]
FLOATS = [np.float16, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3b11fnuz]
ENGINES = ["fast", "stepped"]

ON_INTEGERS = {
    "wrapping": lambda x, y: (x + y, x - y, x * y, -x, ~x, x**3, x * 3 + 1, abs(x), np.sign(x)),
    "division": lambda x, y: (x // (y | 1), x % (y | 1), np.fmod(x, y | 1), x // 7),
    "bits": lambda x, y: (x & y, x | y, x ^ y, x << 3, x >> 3, x >> (y & 7)),
    "order": lambda x, y: (x < y, x >= y, x > -1, x == 300, np.maximum(x, y), np.clip(x, -1, 99)),
    "extremes": lambda x, y: (x.max(0), x.min(1), np.maximum.accumulate(x, 1), np.ptp(x, 1)),
    "sorting": lambda x, y: (np.sort(x), np.argsort(x, stable=True), x.argmax(1), x.argmin(0)),
    "casts": lambda x, y: [x.astype(to) for to in (np.float32, np.int8, bool, *INTEGERS)],
    "moving": lambda x, y: (x.T, np.pad(x, 1), np.concatenate([x, y]), np.where(x > y, x, 1)),
    "constants": lambda x, y: (x + np.iinfo(x.dtype).max, x & x.dtype.type(np.iinfo(x.dtype).max)),
    "views": lambda x, y: [x.view(to) for to in (np.int8, np.uint16, np.int32)],
}


def drawn(dtype, shape=(6, 12), seed=0):
    """Integers over their whole range, and floats that are mostly a few units."""
    generator = np.random.default_rng(seed)
    if dtype in FLOATS:
        return generator.normal(0, 2, shape).astype(dtype)
    info = ml_dtypes.iinfo(dtype)
    return generator.integers(int(info.min), int(info.max) + 1, shape).astype(dtype)


def assert_as_numpy(found, wanted):
    """NumPy's int64, as of indices, is the machine's int32."""
    wanted = [np.array(x, np.int32 if x.dtype == np.int64 else None, order="C") for x in wanted]
    assert_same_bits(listed(found), wanted)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("name", ON_INTEGERS)
def test_integers_wrap_and_compare_as_in_numpy(name, dtype):
    x, y, program = drawn(dtype), drawn(dtype, seed=1), ON_INTEGERS[name]
    assert_as_numpy(evaluated(program, x, y), program(x, y))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
@pytest.mark.parametrize("name", [name for name in ON_INTEGERS if name != "sorting"])
def test_integers_on_the_machine(name, dtype, engine):
    x, y, program = drawn(dtype), drawn(dtype, seed=1), ON_INTEGERS[name]
    assert_as_numpy(tpusim.run(program, x, y, engine=engine).output, program(x, y))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", [*NIBBLES, *FLOATS, np.uint32])
def test_each_format_keeps_its_type_on_the_machine(dtype, engine):
    def program(x, y):
        return x + y, x * y, np.where(x > y, x, y), x.T, x < y, x.astype(np.float32)

    x, y = drawn(dtype), drawn(dtype, seed=1)
    found = tpusim.run(program, x, y, engine=engine).output
    for ours, theirs in zip(found, program(x, y), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(ours.astype(np.float64), theirs.astype(np.float64))


PAIRS = itertools.combinations([bool, np.int8, np.int32, *INTEGERS, np.float16, np.float32], 2)


@pytest.mark.filterwarnings("ignore:.*turns negative")
@pytest.mark.parametrize("pair", list(PAIRS), ids=lambda pair: "+".join(x.__name__ for x in pair))
def test_promotion_is_numpys_with_64_bits_narrowed(pair):
    (result,) = graph_of(np.add, *(tpusim.Shape(2, dtype) for dtype in pair)).results
    assert result.type == tpusim.Shape(2, np.result_type(*pair))


@pytest.mark.parametrize(
    ("left", "right", "wanted"),
    [("int4", "uint4", "int8"), ("uint4", "uint8", "uint8"), ("f16", "bf16", "f32")],
)
def test_promotion_of_types_that_numpy_lacks_loses_nothing(left, right, wanted):
    (result,) = graph_of(np.add, tpusim.Shape(2, left), tpusim.Shape(2, right)).results
    assert result.type == tpusim.Shape(2, wanted)


def test_a_uint32_beside_a_signed_integer_compares_exactly_and_warns_of_arithmetic():
    def exact(x, y):
        return x < y, y < x, x <= y, x >= y, x == y, x != y, x >> (y & 15)

    x, y = np.uint32([0, 5, 2**31, 2**32 - 1, 7]), np.int32([-1, 5, -(2**31), -1, 9])
    with warnings.catch_warnings(action="error"):
        found = evaluated(exact, x, y)
    np.testing.assert_array_equal(found, exact(x, y))
    source_locations._warned.clear()
    with pytest.warns(UserWarning, match=r"test_formats.py:\d+: .* from 2\*\*31 up turns negative"):
        evaluated(lambda x, y: x // y, x, y)


def test_sums_of_uint32_wrap_at_32_bits_and_those_of_uint8_do_not_wrap():
    x, small = drawn(np.uint32), drawn(np.uint8)
    found = tpusim.run(lambda x, y: (x.sum(1), x.cumsum(1), x @ x.T, y.sum(1)), x, small).output
    wanted = x.sum(1, np.uint32), x.cumsum(1, np.uint32), x @ x.T, small.sum(1, np.int32)
    assert_same_bits(found, wanted)


@pytest.mark.parametrize("dtype", [*INTEGERS, *NIBBLES])
def test_every_integer_indexes(dtype):
    def program(table, ids):
        return table[ids], nn.scatter_add(table, ids, table[:3])

    table, ids = np.arange(600, dtype=np.float32).reshape(300, 2), np.array([7, 0, 7])
    assert_same_bits(evaluated(program, table, ids.astype(dtype)), program(table, ids))


def test_a_uint32_index_from_2_to_the_31_is_past_the_end():
    ids = np.uint32([2**31, 1, 2**32 - 1])
    found = tpusim.run(nn.embedding, np.float32([10, 11, 12, 13]), ids).output
    np.testing.assert_array_equal(found, [13, 11, 13])


def test_folding_gives_the_bits_that_the_machine_does():
    big, nan = np.uint32([2**31, 5, 2**32 - 1]), np.uint32(0xFFA00001)

    def program(x, y):
        known = np.asarray(big, like=x)
        odd = np.full(3, nan, like=x).view(np.float32)
        folded = np.maximum(known, 7) // 3 + known.max()
        return folded + x, np.minimum(x, 2**31 - 1), odd, y.astype(np.float32).astype(np.uint32)

    *found, saturated = tpusim.run(program, big, np.int16([-3, 0, 3])).output
    assert_same_bits(found, program(big, np.int16([3]))[:3])
    np.testing.assert_array_equal(saturated, [0, 0, 3])


def test_a_view_of_another_width_cannot_be_written():
    def program(x):
        x.view(np.uint8)[0] = 1
        return x

    with pytest.raises(tpusim.Error, match="read-only"):
        graph_of(program, tpusim.Shape(4, "f32"))


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize("dtype", [*INTEGERS, *NIBBLES, *FLOATS])
def test_graph_text_keeps_literals(dtype, size):
    array = drawn(dtype, size)
    text = graph_text(graph_of(lambda x: np.where(x, array, array[::-1]), np.ones(size, bool)))
    literal = next(op for op in parse_graph(text, "x.graph").ops if op.opcode == "literal")
    assert_same_bits(literal.array, array)


def test_4_bit_arrays_take_half_a_byte_of_hbm():
    def moved(dtype):
        return tpusim.run(np.negative, tpusim.Shape((512, 1024), dtype)).traffic["hbm_read"]

    assert moved("int4") == moved("e2m1") == moved("int8") // 2


@pytest.mark.parametrize("dtype", [*INTEGERS, *NIBBLES, *FLOATS])
def test_validate_takes_each_format(dtype):
    def program(x, y):
        return np.maximum(x * y + x, y)

    x, y = drawn(dtype), drawn(dtype, seed=1)
    assert tpusim.validate(program, x, y).ok
    assert tpusim.validate(program, x, y, reference=program).ok
    assert not tpusim.validate(program, x, y, reference=lambda x, y: np.minimum(x * y, y)).ok


def test_compare_dtypes_ranks_the_formats_by_their_bits():
    a, b = np.random.default_rng(0).normal(size=(2, 128, 128)).astype(np.float32)
    dtypes = ["f16", "e4m3b11", "e2m1", "int4", "uint8"]
    rows = tpusim.compare_dtypes(np.matmul, a, b, dtypes=dtypes, precision="highest").rows
    assert rows["f16"].snr_db > 60 > rows["e4m3b11"].snr_db > 25 > rows["int4 scaled"].snr_db > 10
    assert 25 > rows["e2m1 scaled"].snr_db > 10
    assert "negative" in rows["uint8 scaled"].problem


@pytest.mark.parametrize("returned", ["%2, %4", "%4, %4", "%2, %3"])
def test_a_fusion_in_graph_text_may_return_what_it_does_not_compute(tmp_path, returned):
    (path := tmp_path / "x.graph").write_text(f"""tpusim graph 1
    main(%0: uint8[8], %1: uint8[8]) {{
      %5: uint8[8], %6: uint8[8] = fusion %0, %1, name="f"
        body(%2: uint8[8], %3: uint8[8]) {{
          %4: uint8[8] = add %2, %3
          return {returned}
        }}
      return %5, %6
    }}""")
    x, y = drawn(np.uint8, 8), drawn(np.uint8, 8, seed=1)
    wanted = [{"%2": x, "%3": y, "%4": x + y}[name] for name in returned.split(", ")]
    assert_same_bits(tpusim.run(tpusim.load(path), x, y).output, wanted)
