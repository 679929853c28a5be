"""A window of cycles says what the stepped machine does in those cycles."""

import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings

import tpusim
from tests import random_kernels
from tests.debugger import test_seek
from tests.debugger.test_seek import QUICK, TILED, operands
from tests.lang import test_semaphores
from tpusim import Shape, kernels, sparsecore
from tpusim import lang as tl
from tpusim.core.units import CAUSES
from tpusim.profiler.cycle_window import MAX_CYCLES
from tpusim.runtime.result_views import window_of

pytestmark = pytest.mark.filterwarnings("ignore::tpusim.PortabilityWarning")

X = Shape((512, 512), "bf16")


def sleeper(x):
    def body(x, out):
        tl.delay(50)
        out[...] = x[...]

    return tl.kernel(body, x)(x)


def pooled(table, ids):
    return np.exp(sparsecore.lookup(table, ids, np.array([0, 7, 16])))


CASES = test_seek.CASES | {
    "remote copies": (test_semaphores.swap(), (test_semaphores.X,), "v5p", {}),
    "delay": (sleeper, (test_seek.X,), "v5e", {}),
    "lookup": (pooled, (test_seek.X, np.arange(16)), "v5p", {}),
}


def assert_agrees(window, debugger):
    cycle, in_flight = debugger.cycle, []
    for number, core in enumerate(window.cores):
        debugger.core = number
        stall = next((x for x in core.stalls if x.start <= cycle < x.end), None)
        bundle = core.bundles.get(cycle, (stall.wait,) if stall and stall.wait else ())
        shown = [(x.text, x.unit, *(x.source or ("", 0))[:2]) for x in bundle]
        assert shown == [(x.text, x.unit, x.file, x.line) for x in debugger.bundle]
        assert bool(stall) == bool(debugger.stall)
        if stall and "cycle" in debugger.stall:
            assert debugger.stall.replace(",", "").endswith(f"cycle {stall.end}")
        if stall:  # the debugger cannot know of a copy that another core has yet to start
            is_started = bool(stall.copy) and stall.copy.started < cycle
            assert is_started == ("DMA" in debugger.stall)
        if stall and is_started:
            assert stall.copy in window.copies
            assert stall.copy.done == stall.end
            assert stall.copy.name.partition(":")[0] in debugger.stall
        for visit in (x for x in core.visits if x.start <= cycle < x.end):
            assert (visit.kernel, visit.step) == (debugger.kernel, debugger.grid_step)
        in_flight += [(x.started, x.done, x.line) for x in debugger.dmas]
    copies = [(*x[:2], x.source.line) for x in window.copies if x.started < cycle < x.done]
    assert sorted(copies) == sorted(in_flight)


@pytest.mark.parametrize("stride", [61, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_bundles_stalls_steps_and_dmas_are_the_debuggers(case, stride):
    program, args, chip, figures = CASES[case]
    assert_run_agrees(program, args, tpusim.chip(chip, **QUICK, **figures), stride)


@pytest.mark.slow
@settings(max_examples=25)
@given(random_kernels.kernels())
def test_random_kernels_on_random_chips(case):
    writer, chip = case
    assert_run_agrees(writer.kernel(), writer.arrays, chip, 17)


def assert_run_agrees(program, args, chip, stride):
    result, debugger = (f(program, *args, chip=chip) for f in (tpusim.run, tpusim.debug))
    for start in range(0, min(result.cycles, 8000), 400):  # so that windows start and stop anywhere
        window = window_of(result, (start, start + 400))
        edges = {x + d for c in window.cores for s in c.stalls for x in s[:2] for d in (-1, 0)}
        for cycle in (x for x in window.cycles if x % stride == 0 or x in edges):
            assert_agrees(window, debugger.step(cycle - debugger.cycle))


@pytest.mark.parametrize("case", ["ragged matmul", "spills", "two kernels", "relay", "lookup"])
def test_the_causes_add_up_to_the_stepped_engines(case):
    program, args, chip, figures = CASES[case]
    chip = tpusim.chip(chip, **QUICK, **figures)
    result = tpusim.run(program, *args, chip=chip, engine="stepped")
    core = window_of(result, (0, result.cycles)).cores[result._runs[0][1].last_core]
    assert Counter(CAUSES[cause] for cause in core.causes) == +Counter(result.breakdown)


def reasons(result):
    window = window_of(result, (0, MAX_CYCLES))
    return [f"{stall.what}: {stall.why}" for core in window.cores for stall in core.stalls]


def test_a_stall_says_why():
    result = tpusim.run(TILED, *operands(32, 256, 128))
    first, second, *middle, last = reasons(result)
    latency = round(result.chip.dma_latency_seconds * result.chip.clock_hz)
    assert first.startswith("the DMA a_ref: HBM to VMEM (4 KiB): This is the core's first")
    assert f"({latency:,} of latency, " in first
    assert "behind earlier copies in the HBM queue" in second
    assert any("to hide the latency" in each for each in middle)
    assert last.startswith("the DMA out_ref: VMEM to HBM (8 KiB): The kernel cannot end")

    assert any("delay" in each for each in reasons(tpusim.run(sleeper, test_seek.X)))
    relay = reasons(tpusim.run(test_seek.relay, test_seek.X, chip="v4"))
    assert any(each.startswith("the semaphore ready: What test_seek.py:") for each in relay)


def test_the_default_is_where_the_costliest_dot_begins_with_the_stall_before_it():
    def program(x, tall):
        return kernels.softmax(tall), kernels.matmul(x[:8], x), kernels.matmul(x, x)

    result = tpusim.run(program, X, Shape((16384, 512), "bf16"))
    window = window_of(result, None)
    (core,) = window.cores
    costliest = max(kernel.cycles for kernel in result.kernels if kernel.name == "matmul")
    assert result.kernels[core.visits[0].kernel].cycles == costliest < result.kernels[0].cycles
    assert core.stalls[0].end < core.mxus[0].launches[0].start < window.opening
    assert window.opening in core.bundles


def test_with_no_dot_the_default_is_the_first_work_on_vregs():
    window = window_of(tpusim.run(kernels.softmax, Shape((4096, 512), "f32")), None)
    (core,) = window.cores
    assert core.stalls[0].end < window.opening
    assert "load" in [instruction.unit for instruction in core.bundles[window.opening]]


def test_a_pickled_result_gives_the_same_window():
    result = tpusim.run(TILED, *operands(32, 256, 128))
    before, after = (
        window_of(x, None).cores[0] for x in (result, pickle.loads(pickle.dumps(result)))
    )
    assert (after.bundles, after.stalls) == (before.bundles, before.stalls)
    assert after.stalls[0].copy


@pytest.mark.parametrize(
    ("window", "problem"),
    [
        ((5, 5), "is empty"),
        ((9, 5), "is empty"),
        ((-1, 5), "outside the run; start it from cycle 0 to"),
        ((10**30, 10**31), "outside the run"),
        ((1, MAX_CYCLES + 2), f"at most {MAX_CYCLES:,}; try 1:{MAX_CYCLES + 1}"),
        *((bad, "two whole numbers") for bad in (5, "12", (1.0, 5), (1, 2, 3), range(0, 9, 2))),
    ],
)
def test_a_bad_window_is_refused_and_writes_nothing(window, problem, tmp_path):
    result = tpusim.run(kernels.softmax, Shape((4096, 512), "f32"))
    with pytest.raises(tpusim.Error, match=problem):
        result.save_html(tmp_path / "r.html", window=window)
    assert not list(tmp_path.iterdir())


def test_a_window_stops_at_the_end_of_the_run():
    result = tpusim.run(kernels.softmax, X)
    assert window_of(result, range(10, 10**9)).cycles == range(10, result.cycles)
