"""The chip's clock and DMA queues outlive each kernel."""

import numpy as np
import pytest

import tpusim
from tpusim import Shape
from tpusim import lang as tl
from tpusim.engines.event_log import DMA
from tpusim.memory.pipes import HBM_ROUTE
from tpusim.runtime.compiled import compile_for
from tpusim.runtime.execution import Execution
from tpusim.runtime.options import check_options

X = np.ones((32, 128), np.float32)
ROWS = tl.BlockSpec((8, 128), lambda i: (i, 0))
CHIP = tpusim.chip("v4", dma_latency_seconds=3e-8, launch_seconds=0)


def add_one(x, out):
    out[...] = x[...] + 1


def add_one_if_positive(x, out):
    """The fast engine needs a second attempt at this, in lockstep."""
    out[...] = x[...] + tl.cond(x[0, 0] > 0, lambda: 1.0, lambda: 0.0)


def thrice(body, x, semantics="parallel"):
    """An execution that launches one program three times."""
    specs = dict(in_specs=[ROWS], out_specs=ROWS, dimension_semantics=[semantics])
    kernel = tl.kernel(body, X, grid=4, **specs)

    def program(x):
        return tl.fori_loop(0, 3, lambda _, y: kernel(y), x, unroll=True)

    options = check_options(CHIP)
    return Execution(compile_for(program, [x], options), [x], options)


@pytest.mark.parametrize("body", [add_one, add_one_if_positive])
def test_either_engine_leaves_the_same_queues_for_the_next_kernel(body):
    first, second = thrice(body, X), thrice(body, X)
    pipes = first.device.dma_queues.pipes
    for engines in (("fast", "stepped"), ("stepped", "fast"), ("fast", "stepped")):
        assert first.launch().queues.pipes is pipes
        start = first.device.cycle
        first.run_kernel(engines[0])
        second.run_kernel(engines[1])
        assert start < pipes["last_done"].max() <= first.device.cycle == second.device.cycle
        np.testing.assert_array_equal(pipes, second.device.dma_queues.pipes)
    np.testing.assert_array_equal(first.output(), X + 3)


@pytest.mark.parametrize("engine", ["fast", "stepped"])
@pytest.mark.parametrize("semantics", ["parallel", "arbitrary"])
@pytest.mark.parametrize(
    ("body", "x"), [(add_one, X), (add_one_if_positive, X), (add_one, Shape(X.shape, "f32"))]
)
def test_a_dma_left_in_flight_delays_the_next_kernel(body, x, semantics, engine):
    execution, busy_cycles = thrice(body, x, semantics), 2000
    execution.run_kernel(engine)
    queues, until = execution.device.dma_queues, execution.device.cycle + busy_cycles
    for field in ("free", "last_done"):
        queues.pipes[field][queues.routes[:, HBM_ROUTE]] = until
    queues.commit()
    execution.run_kernel(engine)
    execution.run_kernel(engine)

    before, delayed, after = execution.device.kernels
    assert before.record.cycles == after.record.cycles < busy_cycles
    assert busy_cycles < delayed.record.cycles < busy_cycles + before.record.cycles
    batches = []
    delayed.replay.play(lambda events: batches.append(events.copy()))
    events = np.concatenate(batches)
    assert events["end"][events["kind"] == DMA].min() > busy_cycles
    assert events["end"].max() == delayed.record.cycles
