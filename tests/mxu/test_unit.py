"""The MXU's ports: each rule on both sides of its edge, and the values bit for bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from tests.graphs import assert_same_bits
from tests.oracles import exact_dot
from tpusim.errors import Error
from tpusim.jit import jit
from tpusim.mxu import unit as mxu
from tpusim.mxu.probe import read_registers
from tpusim.numerics.formats import NAN_WORD

push_weights, push_rows, pop = map(jit, (mxu.push_weights, mxu.push_rows, mxu.pop))
step, is_streaming, is_busy = map(jit, (mxu.step, mxu.is_streaming, mxu.is_busy))


def vreg(values, dtype=np.float32, row=0, lane=0):
    """`values` in a vreg that is otherwise full of 77s."""
    values = np.asarray(values)
    whole = np.full((32, 128), 77, dtype)
    whole[row : row + len(values), lane : lane + values.shape[1]] = values
    return whole.view(np.int32) if dtype is np.float32 else whole


def operands(seed, *shapes):
    rng = np.random.default_rng(seed)
    drawn = (rng.standard_normal(shape) * 2.0 ** rng.integers(-8, 8, shape) for shape in shapes)
    return [x.astype(bfloat16).astype(np.float32) for x in drawn]


class Bench:
    """Drives the second MXU of two, and checks that a refused call changes nothing."""

    def __init__(self, size=4, lanes=2, weights_per_cycle=512, fifo_rows=64):
        self.mxus = mxu.make_mxus(2, size, lanes, weights_per_cycle, fifo_rows)
        self.size, self.now = size, 0

    def call(self, function, words, poison, *args):
        def snapshot():
            arrays = (*self.mxus.mesh, *self.mxus[1:]) if self.size < 16 else ()
            return [array.tobytes() for array in (*arrays, words, poison)]

        before = snapshot()
        code = function(self.mxus, 1, self.now, words, poison, *args)
        assert code == mxu.OK or snapshot() == before
        return code

    def load(self, block, to_row=0, to_col=0, poison=0, row=0, lane=0):
        rows, lanes = np.shape(block)
        words = vreg(block, row=row, lane=lane)
        poison = vreg(np.broadcast_to(poison, (rows, lanes)), np.uint8, row, lane)
        return self.call(push_weights, words, poison, row, rows, lane, lanes, to_row, to_col)

    def push(self, block, to_k=0, launch=True, switch=False, rate=1, poison=0, lane=0):
        rows, lanes = np.shape(block)
        words = vreg(block, lane=lane)
        poison = vreg(np.broadcast_to(poison, (rows, lanes)), np.uint8, lane=lane)
        return self.call(push_rows, words, poison, rows, lane, lanes, to_k, launch, switch, rate)

    def pop(self, from_col=0, lanes=None, lane=0, release=True):
        lanes = self.size if lanes is None else lanes
        words, poison = vreg([[77]]), vreg([[77]], np.uint8)
        code = self.call(pop, words, poison, from_col, lane, lanes, release)
        if code == mxu.OK:
            self.result = words[:8, lane : lane + lanes].view(np.float32)
            self.poison = poison[:8, lane : lane + lanes]
            assert_same_bits(words, vreg(self.result, lane=lane))
            assert (poison == vreg(self.poison, np.uint8, lane=lane)).all()
        return code

    def step(self, cycles=1):
        for _ in range(cycles):
            step(self.mxus, 1, self.now)
            self.now += 1

    def soon(self, action, *args, **options):
        """Do `action` in the first cycle that accepts it."""
        deadline = self.now + 2 * self.size + 100
        while code := action(*args, **options):
            assert self.now < deadline, mxu.REFUSALS[code]
            self.step()

    def registers(self):
        return read_registers(self.mxus.mesh, 1)


def ones(rows, lanes=4):
    return np.ones((rows, lanes))


@pytest.mark.parametrize(("weights_per_cycle", "busy"), [(512, 1), (16, 1), (15, 2), (1, 16)])
def test_weight_port_holds_off_the_next_push_and_the_switch(weights_per_cycle, busy):
    bench = Bench(weights_per_cycle=weights_per_cycle)
    bench.step(3)
    assert not is_busy(bench.mxus, 1, bench.now)
    assert bench.load(ones(4)) == mxu.OK
    bench.step(busy - 1)
    assert is_busy(bench.mxus, 1, bench.now)
    assert bench.load(ones(4)) == mxu.WEIGHT_PORT_BUSY
    assert bench.push(ones(8), switch=True) == mxu.WEIGHTS_NOT_LOADED
    bench.step()
    assert not is_busy(bench.mxus, 1, bench.now)
    assert bench.push(ones(8), switch=True) == mxu.OK
    assert bench.load(9 * ones(4)) == mxu.OK
    bench.soon(bench.pop)
    assert (bench.result == 4).all()


@pytest.mark.parametrize(("rows", "rate", "cycles"), [(8, 1, 8), (32, 2, 16), (8, 3, 3)])
def test_a_launch_waits_for_the_last_to_enter(rows, rate, cycles):
    bench = Bench(lanes=3)
    assert bench.push(ones(rows), rate=rate) == mxu.OK
    bench.step(cycles - 1)
    assert is_streaming(bench.mxus, 1, bench.now)
    assert bench.push(ones(8)) == mxu.STILL_STREAMING
    assert bench.push(ones(8), launch=False) == mxu.OK
    bench.step()
    assert not is_streaming(bench.mxus, 1, bench.now)
    assert bench.push(ones(8)) == mxu.OK


@pytest.mark.parametrize(("size", "rate"), [(1, 1), (4, 1), (5, 3), (128, 2), (1024, 1)])
def test_results_are_ready_when_the_eighth_row_has_crossed(size, rate):
    bench = Bench(size, lanes=rate)
    bench.push(ones(8, 1), rate=rate)
    bench.step(7 // rate + 2 * size - 2)
    assert bench.pop(lanes=1) == mxu.RESULT_NOT_READY
    bench.step()
    assert is_busy(bench.mxus, 1, bench.now)
    assert bench.pop(lanes=1) == mxu.OK
    assert not is_busy(bench.mxus, 1, bench.now)


def test_results_come_from_stepping_and_not_from_the_time():
    bench = Bench()
    bench.push(ones(8))
    bench.step(8)
    bench.now += 1000
    assert bench.pop() == mxu.RESULT_NOT_READY


def test_one_push_and_one_pop_a_cycle():
    bench = Bench()
    assert bench.push(ones(8), launch=False) == mxu.OK
    assert bench.push(ones(8)) == mxu.SECOND_PUSH
    bench.step()
    assert bench.push(ones(8)) == mxu.OK
    bench.soon(bench.pop, release=False)
    assert bench.pop() == mxu.SECOND_POP
    bench.step()
    assert bench.pop() == mxu.OK
    bench.step()
    assert bench.pop() == mxu.RESULT_NOT_READY


def test_a_faster_format_pops_more_than_once_a_cycle():
    bench = Bench()
    bench.push(ones(8))
    bench.step(30)
    twice_a_cycle = pop, vreg([[1]]), vreg([[1]], np.uint8), 0, 0, 4, False, 2
    for _ in range(2):
        assert [bench.call(*twice_a_cycle) for _ in range(3)] == [mxu.OK, mxu.OK, mxu.SECOND_POP]
        bench.step()


@pytest.mark.parametrize(("rate", "fifo_rows"), [(1, 9), (2, 2)])
def test_fifo_has_room_for_its_rows_and_those_in_flight(rate, fifo_rows):
    roomy, tight = Bench(fifo_rows=fifo_rows), Bench(fifo_rows=fifo_rows - 1)
    for bench in (roomy, tight):
        assert bench.push(ones(8), rate=rate) == mxu.OK
        bench.step(30)
    assert roomy.push(ones(8), rate=rate) == mxu.OK
    assert tight.push(ones(8), rate=rate) == mxu.FIFO_FULL
    assert tight.pop() == mxu.OK
    assert tight.push(ones(8), rate=rate) == mxu.OK


@pytest.mark.parametrize(
    ("function", "args", "code"),
    [
        (push_weights, (28, 4, 124, 4, 0, 0), mxu.OK),
        (push_weights, (29, 4, 0, 4, 0, 0), mxu.OUT_OF_RANGE),
        (push_weights, (0, 4, 125, 4, 0, 0), mxu.OUT_OF_RANGE),
        (push_weights, (0, 4, 0, 4, 1, 0), mxu.OUT_OF_RANGE),
        (push_weights, (0, 4, 0, 4, 0, 1), mxu.OUT_OF_RANGE),
        (push_weights, (-1, 1, 0, 1, 0, 0), mxu.OUT_OF_RANGE),
        (push_weights, (0, 1, 0, 1, -1, 0), mxu.OUT_OF_RANGE),
        (push_weights, (0, 0, 0, 1, 0, 0), mxu.OUT_OF_RANGE),
        (push_rows, (32, 127, 1, 3, True, True, 2), mxu.OK),
        *((push_rows, (n, 0, 1, 0, True, False, 1), mxu.BAD_ROW_COUNT) for n in (0, -8, 12, 40)),
        (push_rows, (8, 127, 2, 0, True, False, 1), mxu.OUT_OF_RANGE),
        (push_rows, (8, 0, 2, 3, True, False, 1), mxu.OUT_OF_RANGE),
        (push_rows, (8, 0, 1, 0, False, True, 1), mxu.SWITCH_WITHOUT_LAUNCH),
        (push_rows, (8, 0, 1, 0, True, False, 0), mxu.BAD_RATE),
        (push_rows, (8, 0, 1, 0, True, False, 3), mxu.BAD_RATE),
        (pop, (1, 0, 4, True), mxu.OUT_OF_RANGE),
        (pop, (0, 125, 4, True), mxu.OUT_OF_RANGE),
    ],
)
def test_operands_are_checked(function, args, code):
    assert Bench().call(function, vreg([[1]]), vreg([[1]], np.uint8), *args) == code
    assert mxu.REFUSALS[code]


@pytest.mark.parametrize(
    "args",
    [(1, 0, 1, 1, 8), (1, 1025, 1, 1, 8), (0, 4, 1, 1, 8), (1, 4, 1, 0, 8), (1, 4, 1, 1, -1)],
)
def test_impossible_banks_are_refused(args):
    with pytest.raises(Error, match=r"size from 1 to 1024|or more"):
        mxu.make_mxus(*args)


def test_every_register_follows_the_wavefronts():
    bench = Bench(weights_per_cycle=8)
    first, second = np.arange(1, 33).reshape(2, 4, 4)
    x = np.arange(1, 33).reshape(8, 4)
    sums = np.cumsum(x[:, :, None] * first, axis=1)
    k, c = np.indices((4, 4))
    for now in range(16):
        if now == 0:
            assert bench.load(first) == mxu.OK  # issued for cycle 1
        if now == 2:
            assert bench.push(x, switch=True, rate=2) == mxu.OK
            assert bench.load(second) == mxu.OK  # issued for cycle 3
        bench.step()
        seen, issued = bench.registers(), now - k - c
        assert (seen.weights == first * (issued >= 2)).all()
        assert (seen.shadow == first * (issued == 1) + second * (issued >= 3)).all()
        for lane in range(2):
            row = 2 * (issued - 2) + lane
            valid = (row >= 0) & (row < 8)
            assert (seen.valid[lane] == valid).all()
            assert (seen.activations[lane] == x[row % 8, k] * valid).all()
            assert (seen.partial_sums[lane] == sums[row % 8, k, c] * valid).all()
    assert not any(array[0].any() for array in bench.mxus.mesh[2:])  # the other MXU


def test_zero_and_nan_come_out_canonical():
    bench = Bench(size=1)
    bench.load([[-(2.0**-100)]])
    x = np.array([0, 2.0**-100, -np.nan, np.inf, 1, 1, 1, 1], np.float32)
    bench.soon(bench.push, x[:, None], switch=True)
    bench.soon(bench.pop)
    assert bench.result.view(np.uint32)[:4, 0].tolist() == [0, 0, NAN_WORD, 0xFF800000]


def test_cycles_that_are_not_busy_may_be_skipped():
    bench = Bench()
    x, w = operands(0, (8, 4), (4, 4))
    bench.load(w)
    bench.step()
    bench.now += 1001
    bench.push(x, switch=True)
    bench.soon(bench.pop)
    assert_same_bits(bench.result, exact_dot(x, w, 4))


def test_a_wide_mxu_is_filled_and_read_in_halves():
    bench = Bench(size=256)
    x, w = operands(1, (8, 256), (256, 256))
    w = np.tile(w[:, :3], 86)[:, :256]  # few distinct columns, for the slow oracle's sake
    expected = np.tile(exact_dot(x, w[:, :3], 256), 86)
    for row in range(0, 256, 16):
        for col in (0, 128):
            bench.soon(bench.load, w[row : row + 16, col : col + 128], row, col)
    bench.push(x[:, :128], launch=False)
    bench.soon(bench.push, x[:, 128:], 128, switch=True, rate=2)
    for col in (0, 128):
        bench.soon(bench.pop, col, 128, release=col > 0)
        assert_same_bits(bench.result, expected[:, col : col + 128])


@settings(max_examples=40)
@given(st.integers(1, 14), st.integers(1, 4), st.sampled_from([3, 40, 512]), st.integers(0, 2**32))
def test_random_programs_give_the_bits_and_poison_of_an_untimed_model(size, lanes, port, seed):
    rng = np.random.default_rng(seed)
    bench = Bench(size, lanes, port, fifo_rows=32)
    # Each register is a pair of planes: values and poison.
    active, shadow, staged = (np.zeros((2, n, size), np.float32) for n in (size, size, 32))
    expected = []

    def span():
        start = int(rng.integers(size)) if rng.random() < 0.5 else 0
        return start, int(rng.integers(start, size)) + 1 if rng.random() < 0.5 else size

    def fill(block):
        block[0] = operands(rng, block.shape[1:])[0]
        block[0][rng.random(block.shape[1:]) < 0.003] = np.inf
        block[1] = rng.integers(1, 256, block.shape[1:]) * (rng.random(block.shape[1:]) < 0.03)
        return block

    def check_oldest():
        values, poison = expected.pop(0)
        bench.soon(bench.pop, lane=int(rng.integers(100)))
        assert_same_bits(bench.result, values)
        assert (bench.poison == poison).all()

    for _ in range(14):
        lane, (left, right) = int(rng.integers(100)), span()
        if rng.random() < 0.4:
            top, bottom = span()
            values, poison = fill(shadow[:, top:bottom, left:right])
            bench.soon(bench.load, values, top, left, poison, int(rng.integers(18)), lane)
            continue
        rows, rate = int(rng.choice([8, 8, 16, 24, 32])), int(rng.integers(lanes)) + 1
        launch = rng.random() < 0.8
        switch = launch and rng.random() < 0.6
        while 8 * len(expected) + rows > 32 + (2 * size - 1) * rate:
            check_oldest()
        values, poison = fill(staged[:, :rows, left:right])
        bench.soon(bench.push, values, left, launch, switch, rate, poison, lane)
        if switch:
            active, shadow = shadow, np.zeros_like(shadow)
        if launch:
            for values, poison in zip(*staged[:, :rows].reshape(2, -1, 8, size), strict=True):
                worst = np.maximum.outer(poison.max(axis=1), active[1].max(axis=0))
                expected.append((exact_dot(values, active[0], size), worst))
            staged[:] = 0
        bench.step(int(rng.choice([0, 0, 1, 11])))
    while expected:
        check_oldest()


def test_an_mxu_with_nothing_in_flight_is_not_clocked():
    bench = Bench()
    bench.push(ones(8), rate=2)
    bench.soon(bench.pop)
    bench.step()
    before = [array.tobytes() for array in bench.mxus.mesh]
    bench.step(3)
    assert [array.tobytes() for array in bench.mxus.mesh] == before
    assert not bench.registers().valid.any()
