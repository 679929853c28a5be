"""The state after a seek is the state after stepping from cycle 0, in every view."""

from dataclasses import astuple
from functools import partial

import numpy as np
import pytest

import tpusim
from tests.strategies import random_array
from tpusim import Shape, kernels
from tpusim import lang as tl

ANY = tl.BlockSpec(memory_space=tl.ANY)
QUICK = dict(dma_latency_seconds=3e-8, local_dma_latency_seconds=1e-8)
X = random_array((64, 256), "f32")


def gather(indices, x):
    """Manual DMAs, SMEM, a loop that carries a block, and branches on data."""

    def body(indices, x_hbm, out, rows, semaphore, corner):
        index = indices[tl.program_id(0)]
        tl.async_copy(x_hbm.at[tl.ds(index * 8, 8)], rows, semaphore).wait()
        corner[0] = rows[0, 3]
        total = tl.fori_loop(0, index + 1, lambda _, sum: sum + rows[...], np.zeros((8, 256)))

        @tl.when(rows[0, 0] > 0)
        def _():
            out[...] = total + corner[0]

        @tl.when(rows[0, 0] <= 0)
        def _():
            out[...] = 0

        out[2:5, 3:131] = rows[1:4, 100:228]

    return tl.kernel(
        body,
        Shape((32, 256), "f32"),
        grid=4,
        num_scalar_prefetch=1,
        in_specs=[ANY],
        out_specs=tl.BlockSpec((8, 256), lambda i, _: (i, 0), pipeline_mode=tl.Buffered(3)),
        scratch_shapes=[tl.VMEM((8, 256), "f32"), tl.SemaphoreType.DMA, tl.SMEM(1, "f32")],
        dimension_semantics=["parallel"],
    )(indices, x)


def relay(x):
    """One core fills CMEM, and the other empties it."""

    def body(x, out, shared, ready):
        @tl.when(tl.program_id(0) == 0)
        def _():
            tl.sync_copy(x, shared)
            shared[0:8] = shared[0:8] * 2
            tl.semaphore_signal(ready, core_index=1)

        @tl.when(tl.program_id(0) == 1)
        def _():
            tl.semaphore_wait(ready)
            tl.sync_copy(shared, out)

    scratch = [tl.CMEM(x.shape, "f32"), tl.SemaphoreType.REGULAR]
    specs = dict(in_specs=[ANY], out_specs=ANY, scratch_shapes=scratch)
    return tl.kernel(body, x, grid=2, dimension_semantics=["parallel"], **specs)(x)


def softmax(x, depth):
    """Ragged blocks, reductions, a transpose, and a narrow value that outlives its basic block."""

    def body(x, out):
        e = np.exp(x[...].T.T.astype(np.float32))
        e = tl.fori_loop(0, tl.program_id(0) + 1, lambda _, e: e * 0.5, e)
        out[...] = (e / e.sum(axis=1, keepdims=True)).astype(out.dtype)

    spec = tl.BlockSpec((16, 100), lambda i: (i, 0), pipeline_mode=tl.Buffered(depth))
    return tl.kernel(body, x, grid=4, in_specs=[spec], out_specs=spec)(x)


def twice(a, b):
    return kernels.matmul(kernels.matmul(a, b, bm=8, out_dtype="bf16"), b)


def operands(m, k, n, dtype="bf16"):
    return random_array((m, k), dtype), random_array((k, n), dtype, 1)


TILED = partial(kernels.matmul, bm=16, bk=128, bn=128)
CASES = {
    "ragged matmul": (TILED, operands(24, 200, 130), "v5e", {}),
    "two cores": (TILED, operands(48, 256, 128), "v4", {}),
    "spills": (kernels.matmul, operands(64, 64, 40, "int8"), "v5e", dict(mxu_size=16, vregs=8)),
    "two kernels": (twice, operands(16, 16, 16), "v4", dict(mxu_size=8)),
    "shapes": (twice, (Shape((16, 16), "bf16"),) * 2, "v5e", dict(mxu_size=8)),
    "gather": (gather, (np.array([3, 0, 7, 2]), X), "v4", {}),
    "relay": (relay, (X,), "v4", {}),
    "one buffer": (partial(softmax, depth=1), (random_array((60, 100), "bf16"),), "v5e", {}),
    "three buffers": (partial(softmax, depth=3), (random_array((60, 100), "f32"),), "v5e", {}),
}


def state(debugger):
    def exact(*arrays):
        return [(array.dtype, array.shape, hash(array.tobytes())) for array in arrays]

    seen = {"cycle": debugger.cycle, "done": debugger.done, "kernel": debugger.kernel}
    for core in range(debugger._execution.options.cores):
        debugger.core = core
        for view in ("bundle", "stall", "dmas", "grid_step"):
            seen[core, view] = getattr(debugger, view)
        seen[core, "mxu"] = [exact(*astuple(mxu)) for mxu in debugger.mxu]
        for number, vreg in debugger.vregs.items():
            seen[core, number] = exact(vreg.values, vreg.poison), vreg.ready, vreg.writer
        for memory in (debugger.vmem, debugger.smem, debugger.cmem):
            seen |= {(core, name): exact(memory[name], memory.poison(name)) for name in memory}
    return seen


@pytest.mark.parametrize("points", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_a_seek_gives_the_state_that_stepping_gives(case, points, monkeypatch):
    program, args, chip, figures = CASES[case]
    chip = tpusim.chip(chip, **QUICK, **figures)
    expected = tpusim.run(program, *args, chip=chip)
    stepped, sought = (tpusim.debug(program, *args, chip=chip) for _ in range(2))
    rng = np.random.default_rng(0)
    edges = 0, expected.kernels[0].cycles, expected.cycles
    cycles = sorted({*edges, *rng.integers(0, expected.cycles, points)})
    states = {cycle: state(stepped.step(cycle - stepped.cycle)) for cycle in cycles}
    assert stepped.done

    monkeypatch.setattr(tpusim.Debugger, "_is_far", lambda *_: True)  # hand over every time
    for cycle in rng.permutation(cycles):
        assert state(sought.seek(cycle)) == states[cycle]
        later = cycles[min(cycles.index(cycle) + 1, len(cycles) - 1)]
        assert state(sought.step(later - cycle)) == states[later]

    for debugger in (stepped, sought.seek(expected.cycles // 2).step(expected.cycles)):
        assert debugger.result.to_dict() == expected.to_dict()
        np.testing.assert_array_equal(debugger.result.output, expected.output)
