"""The bare array: cycles against closed forms, and values against the exact dot."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from tests.graphs import assert_same_bits
from tests.oracles import exact_dot
from tpusim.errors import Error
from tpusim.mxu import SystolicArray
from tpusim.mxu import array as array_module
from tpusim.mxu.cycle_counts import count_matmuls

DATAFLOWS = ("ws", "is", "os")
DTYPES = (bfloat16, float8_e4m3fn, float8_e5m2, np.int8)

# The index of the last cycle in SCALE-Sim 3.0.0, for ws, is and os, by (R, C, M, N, K).
SCALE_SIM = {
    (4, 4, 4, 4, 4): (13, 13, 9),
    (8, 4, 10, 7, 19): (167, 224, 115),
    (4, 16, 33, 20, 9): (329, 377, 485),
    (32, 32, 1, 100, 70): (1139, 581, 527),
}


def tiles_and_stream(dataflow, rows, cols, m, n, k):
    down, across, stream = {"ws": (k, n, m), "is": (k, m, n), "os": (m, n, k)}[dataflow]
    return -(-down // rows) * -(-across // cols), stream


def random_operand(rng, shape, dtype, any_bits):
    if any_bits or dtype is np.int8:
        noise = rng.bytes(2 * shape[0] * shape[1])
        return np.frombuffer(noise, dtype, np.prod(shape)).reshape(shape)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-6, 6, shape)).astype(dtype)


@pytest.mark.parametrize("dataflow", DATAFLOWS)
@pytest.mark.parametrize("case", SCALE_SIM)
def test_without_overlap_the_count_is_scale_sims_last_cycle_plus_one(case, dataflow):
    rows, cols, m, n, k = case
    result = SystolicArray(rows, cols, dataflow, False).run(np.ones((m, k)), np.ones((k, n)))
    assert result.cycles - result.drain_cycles == SCALE_SIM[case][DATAFLOWS.index(dataflow)] + 1
    assert (result.output == k).all()
    (count,) = count_matmuls(rows, cols, dataflow, [(m, n, k)])
    assert (count.cycles, count.drain_cycles) == (result.cycles, result.drain_cycles)


@settings(max_examples=300)
@given(
    st.sampled_from(DATAFLOWS),
    st.booleans(),
    st.tuples(st.integers(1, 40), st.integers(1, 40), *[st.integers(1, 90)] * 3),
)
def test_cycles_match_the_closed_forms(dataflow, overlap, case):
    rows, cols, m, n, k = case
    rng = np.random.default_rng(case)
    a, b = rng.integers(-128, 128, (m, k)), rng.integers(-128, 128, (k, n))
    result = SystolicArray(rows, cols, dataflow, overlap).run(a, b)
    tiles, stream = tiles_and_stream(dataflow, *case)
    alone = 2 * rows + cols + stream - 2
    assert result.cycles == alone + (tiles - 1) * (max(stream, rows) if overlap else alone)
    if dataflow != "os":
        assert result.drain_cycles == 0
    elif overlap:  # the last tile's drain, and its wait for the one before
        assert result.drain_cycles == rows + (tiles > 1) * max(rows - k, 0)
    else:
        assert result.drain_cycles == tiles * rows
    assert result.utilization == m * n * k / (rows * cols * result.cycles)
    assert_same_bits(result.output, (a @ b).astype(np.int32))


@settings(max_examples=200)
@given(
    st.sampled_from(DATAFLOWS),
    st.booleans(),
    st.tuples(*[st.integers(1, 6)] * 2, *[st.integers(1, 9)] * 2, st.integers(1, 20)),
    st.tuples(*[st.sampled_from(DTYPES)] * 2),
    st.booleans(),
)
def test_values_follow_the_order_of_accumulation(dataflow, overlap, case, dtypes, any_bits):
    rows, cols, m, n, k = case
    rng = np.random.default_rng(case)
    a = random_operand(rng, (m, k), dtypes[0], any_bits)
    b = random_operand(rng, (k, n), dtypes[1], any_bits)
    output = SystolicArray(rows, cols, dataflow, overlap).run(a, b).output
    if dtypes == (np.int8, np.int8):
        assert_same_bits(output, a.astype(np.int32) @ b.astype(np.int32))
        return
    with np.errstate(invalid="ignore"):
        a, b = (x.astype(np.float32) for x in (a, b))
        a, b = (np.where(abs(x) < 2.0**-126, 0, x) for x in (a, b))  # bf16 subnormals flush
    assert_same_bits(output, exact_dot(a, b, k if dataflow == "os" else rows))


@pytest.mark.parametrize(("dataflow", "expected"), [("ws", 2), ("is", 2), ("os", 0)])
def test_passes_round_apart_and_one_chain_does_not(dataflow, expected):
    output = SystolicArray(2, 1, dataflow).run([[2.0**24, 0, 1, 1]], np.ones((4, 1))).output
    assert output[0, 0] == 2**24 + expected


@pytest.mark.parametrize("dataflow", DATAFLOWS)
def test_a_pe_rounds_once(dataflow):
    a, b = [[-(2.0**127), 2.0**64]], [[1.0], [2.0**64]]  # the second product alone overflows
    assert SystolicArray(2, 2, dataflow).run(a, b).output[0, 0] == 2.0**127


@pytest.mark.parametrize("dataflow", DATAFLOWS)
def test_int32_sums_are_exact_and_wrap(dataflow):
    a = np.full((1, 140_001), -128, np.int8)
    a[0, 5] = 127
    rows = 1 if dataflow == "os" else 1024
    output = SystolicArray(rows, 1, dataflow).run(a, a.T).output
    assert output.tolist() == [[140_000 * 128**2 + 127**2 - 2**32]]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ">f8"])
def test_other_floats_round_to_bf16(dtype):
    a = np.asfortranarray([[1 + 2**-8, 1 + 3 * 2**-8], [3, 5]], dtype)
    output = SystolicArray(2, 2).run(a, np.eye(2, dtype=np.uint8)).output
    assert_same_bits(output, np.array([[1, 1 + 2**-6], [3, 5]], np.float32))


@pytest.mark.parametrize("dataflow", DATAFLOWS)
def test_stepping_shows_each_pe(dataflow):
    a, b = np.arange(1, 10).reshape(3, 3), np.arange(11, 20).reshape(3, 3)
    sums = np.cumsum(a[:, :, None] * b, axis=1)  # [m, k, n]
    array = SystolicArray(3, 3, dataflow)
    array.start(a, b)
    row, col = np.indices((3, 3))
    load_cycles = 0 if dataflow == "os" else 3
    for cycle in range(10):
        assert (array.cycle, array.done) == (cycle, False)
        array.step()
        index = cycle - load_cycles - row - col
        passing, begun, i = (index >= 0) & (index < 3), index >= 0, index % 3
        m, k, n = {"ws": (i, row, col), "is": (col, row, i), "os": (row, i, col)}[dataflow]
        assert (array.activations == a[m, k] * (begun if dataflow == "is" else passing)).all()
        assert (array.weights == b[k, n] * (begun if dataflow == "ws" else passing)).all()
        assert (array.partial_sums == sums[m, k, n] * passing).all()
        loaded = (index >= row - 3) & ~begun
        shadow = {"ws": b * loaded, "is": a.T * loaded, "os": a @ b * (index >= 3)}[dataflow]
        assert (array.shadow == shadow).all()
    array.step(10**30)
    assert (array.cycle, array.done) == (10, True)
    assert (array.result.output == a @ b).all()


def test_a_long_run_returns_to_python_and_survives_an_interrupt(monkeypatch):
    advance = array_module.advance

    def interrupted(*args):
        advance(*args)
        raise KeyboardInterrupt

    array = SystolicArray(256, 256)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(array_module, "advance", interrupted)
        array.run(np.ones((2000, 256)), np.ones((256, 3)))
    assert 0 < array.cycle < 2000
    array.step(10_000)
    assert (array.result.output == 256).all()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((0, 4), "rows is 0; use a whole number from 1 to 1024"),
        ((4, 1025), "cols is 1025"),
        ((4.0, 4), "rows is 4.0"),
        ((True, 4), "rows is True"),
        ((4, 4, "rs"), "unknown dataflow 'rs'.*ws, is, os"),
        ((4, 4, None), "unknown dataflow None"),
        ((4, 4, "ws", "false"), "use True or False"),
    ],
)
def test_bad_arrays_are_refused(args, message):
    with pytest.raises(Error, match=message):
        SystolicArray(*args)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.ones((2, 3)), np.ones((2, 3)), r"shapes \(2, 3\) and \(2, 3\)"),
        (np.ones(3), np.ones((3, 3)), "give matrices"),
        (np.ones((2, 0)), np.ones((0, 3)), "1 or more"),
        ([[128]], [[1]], "a holds 128"),
        ([[1.0]], [[-129]], "b holds -129"),
        ([[1j]], [[1]], "no dtype complex"),
        (np.ones((10**7, 1), np.int8), np.ones((1, 10**7), np.int8), "of memory"),
    ],
)
def test_bad_operands_are_refused(a, b, message):
    with pytest.raises(Error, match=message):
        SystolicArray(4, 4).run(a, b)


def test_steps_out_of_order_are_refused():
    array = SystolicArray(np.int64(2), 2, "WS")
    with pytest.raises(Error, match="call start"):
        array.step()
    array.start([[1]], [[1]])
    with pytest.raises(Error, match="no result yet"):
        _ = array.result
    with pytest.raises(Error, match="cannot step -1"):
        array.step(-1)


@pytest.mark.parametrize("dataflow", DATAFLOWS)
def test_long_rows_of_pes_at_full_occupancy(dataflow):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 200, 200)).astype(np.float32)
    assert_same_bits(
        SystolicArray(5, 139, dataflow).run(a, b).output, a @ b + 0
    )  # every sum is exact
