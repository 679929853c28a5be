"""The debugger on a slice, where it shows one chip at a time."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tests.debugger.test_seek import QUICK, state
from tests.strategies import random_array
from tpusim import kernels, pod
from tpusim import lang as tl
from tpusim.cli.step import Session

LINKS = dict(ici_launch_seconds=5e-8, ici_hop_seconds=3e-8, ici_link_bandwidth=2e11, mxu_size=8)
X, W = random_array((48, 16), "bf16"), random_array((16, 24), "bf16", 1)


def shifted(x, has_barrier=False, deadlocks=False):
    def body(x_ref, out_ref, sent, received):
        right = (tl.axis_index("x") + 1) % 3
        copy = tl.make_async_remote_copy(x_ref, out_ref, sent, received, right)
        if has_barrier:
            tl.semaphore_signal(tl.get_barrier_semaphore(), device_id=(right + 1) % 3)
            tl.semaphore_wait(tl.get_barrier_semaphore())
        tl.when(not deadlocks or right > 0)(copy.start)
        copy.wait_recv()
        tl.when(not deadlocks or right > 0)(copy.wait_send)

    return tl.kernel(body, x, scratch_shapes=[tl.SemaphoreType.DMA] * 2)(x)


def late(x):
    def body(x_ref, out_ref):
        tl.delay(100 * tl.axis_index("x"))
        out_ref[...] = x_ref[...]

    return tl.kernel(body, x)(x)


def uneven(x, **options):
    def on_shard(x):
        return late(shifted(late(x), **options))

    return pod.per_chip(on_shard, ["x"], ["x"])(x).sum(axis=0) * 2


CASES = {
    "collective matmul": (partial(kernels.collective_matmul, bm=8), (X, W), "v5e"),
    "two cores": (partial(kernels.collective_matmul, bm=8), (X, W), "v4"),
    "own barrier": (partial(uneven, has_barrier=True), (X,), "v5e"),
    "kernels and a collective": (uneven, (X,), "v5e"),
}


def start(program, *args, chip="v5e"):
    return tpusim.debug(program, *args, chip=tpusim.chip(chip, **QUICK, **LINKS), topology="3x1")


@pytest.mark.parametrize("points", [3, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_every_way_to_a_chip_and_a_cycle_gives_the_same_state(case, points, monkeypatch):
    program, args, chip = CASES[case]
    expected = tpusim.run(program, *args, chip=tpusim.chip(chip, **QUICK, **LINKS), topology="3x1")
    rng, states = np.random.default_rng(0), {}
    cycles = sorted({0, expected.cycles, *rng.integers(0, expected.cycles, points).tolist()})
    for number in range(3):
        stepped = start(program, *args, chip=chip)
        stepped.chip = number
        states |= {(number, at): state(stepped.step(at - stepped.cycle)) for at in cycles}
        assert stepped.done and stepped.result.to_dict() == expected.to_dict()
        np.testing.assert_array_equal(stepped.result.output, expected.output)

    sought = start(program, *args, chip=chip)
    monkeypatch.setattr(tpusim.Debugger, "_is_far", lambda *_: True)  # hand over every time
    for number, cycle in rng.permutation(list(states)).tolist():
        sought.seek(cycle).chip = number
        assert state(sought) == states[number, cycle]


def test_it_shows_a_copy_at_both_ends_and_why_a_chip_waits():
    debugger = start(uneven, X).run_until(lambda d: "other chips" in (d.stall or ""))
    assert debugger.kernel == 1
    debugger.run_until(lambda d: sum("of chip" in dma.source for dma in d.dmas) == 2)
    assert [str(dma).count("chip 0") for dma in debugger.dmas] == [1, 1]
    debugger.chip = 2
    np.testing.assert_array_equal(debugger.vmem["x"], X[32:])
    assert debugger.vmem.poison("out").all()
    assert "all_reduce" in debugger.run_until(lambda d: "all_reduce" in (d.stall or "")).stall


def test_a_sender_waits_for_its_copy_to_leave():
    debugger = tpusim.debug(kernels.collective_matmul, X, W, topology="3x1").seek(5000)
    assert "of chip 0 to leave the chip, until cycle" in debugger.stall


def test_it_stops_at_a_deadlock():
    debugger = start(partial(uneven, deadlocks=True), X)
    with pytest.raises(tpusim.Error, match="deadlock"):
        debugger.seek(10**9)
    assert debugger.stall.startswith("waits for semaphore received")
    debugger.chip = 2
    assert (debugger.kernel, debugger.stall, debugger.bundle) == (1, None, ())


def test_a_step_of_the_grid_on_the_chosen_chip():
    session = Session(start(partial(kernels.collective_matmul, bm=8), X, W))
    session.execute("chip 2")
    assert "chip 2, core 0, grid step (0, 1, 0, 1)" in session.execute("grid 0 1 0 1")
    with pytest.raises(tpusim.Error, match="no chip 3; this run has 3"):
        session.execute("chip 3")
