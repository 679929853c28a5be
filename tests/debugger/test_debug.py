"""What the debugger shows, and how it moves."""

from functools import partial

import numpy as np
import pytest

import tpusim
from tests.strategies import random_array
from tpusim import Error, Shape, kernels
from tpusim import lang as tl

CHIP = tpusim.chip("v5e", mxu_size=8, mxus=1, dma_latency_seconds=3e-8)
X = random_array((32, 128), "f32")
ROWS = tl.BlockSpec((8, 128), lambda i: (i, 0))


def double(x, *, prints=False, forgets_at=None):
    def body(x_ref, out_ref, spare_ref):
        with tl.named_scope("scaling"):
            out_ref[...] = x_ref[...] * 2
        if prints:
            tl.debug_print("step {}", tl.program_id(0))
        if forgets_at is not None:

            @tl.when(tl.program_id(0) == forgets_at)
            def _():
                out_ref[...] = spare_ref[...]

    specs = dict(in_specs=[ROWS], out_specs=ROWS, scratch_shapes=[tl.VMEM((8, 128), "f32")])
    return tl.kernel(body, x, grid=x.shape[0] // 8, dimension_semantics=["parallel"], **specs)(x)


def test_each_pe_holds_its_weight_its_activation_and_its_share_of_the_sum():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(1, 9, shape).astype(np.float32) for shape in ((16, 8), (8, 8)))
    debugger = tpusim.debug(kernels.matmul, a, b, chip=CHIP)
    (mxu,) = debugger.run_until(lambda d: d.mxu[0].valid[0, 7, 7]).mxu
    np.testing.assert_array_equal(mxu.weights, b)
    for k, c in np.ndindex(8, 8):
        row = a[14 - k - c]  # row 0 has just reached the far corner
        assert mxu.activations[0, k, c] == row[k]
        assert mxu.partial_sums[0, k, c] == row[: k + 1] @ b[: k + 1, c]


def test_a_bundle_names_its_source_and_the_vregs_and_buffers_hold_the_block():
    debugger = tpusim.debug(double, X, chip=CHIP).seek_step(2)
    debugger.run_until(lambda d: any(ins.unit == "store" for ins in d.bundle))
    (store,) = (ins for ins in debugger.bundle if ins.unit == "store")
    assert (store.file, store.scope) == (__file__, "scaling")
    assert store.code == "out_ref[...] = x_ref[...] * 2"
    assert debugger.grid_step == (2,)
    assert list(debugger.vmem) == ["x_ref", "out_ref", "spare_ref"]
    np.testing.assert_array_equal(debugger.vmem["x"], X[16:24])
    product = debugger.vregs[int(store.text.rpartition("v")[2])]
    np.testing.assert_array_equal(product.values, X[16:24] * 2)
    assert debugger.vmem.poison("out").all()
    np.testing.assert_array_equal(debugger.step().vmem["out"], X[16:24] * 2)
    assert "x" in debugger.vmem and "y" not in debugger.vmem


def test_a_stall_lasts_until_the_cycle_that_it_names_and_hides_the_target():
    debugger = tpusim.debug(double, X, chip=CHIP).run_until(lambda d: d.stall)
    dma, stall = debugger.dmas[0], debugger.stall
    copy = "HBM x_ref[0:8, 0:128] -> VMEM x_ref slot 0"
    assert stall == f"waits for the DMA {copy}, until cycle {dma.done}"
    assert debugger.step(dma.done - 1 - debugger.cycle).stall == stall
    assert debugger.vmem.poison("x").all()
    assert debugger.step().stall is None
    assert dma not in debugger.dmas
    np.testing.assert_array_equal(debugger.vmem["x"], X[:8])


def test_the_stalls_shown_are_the_stalls_counted():
    debugger, stalls = tpusim.debug(double, X, chip=CHIP), 0
    while not debugger.done:
        stalls += debugger.stall is not None
        debugger.step()
    assert stalls == debugger.result.breakdown["dma_wait"]
    assert (debugger.cycle, debugger.bundle) == (debugger.result.cycles, ())


def test_a_grid_step_begins_where_stepping_first_shows_it_on_its_core():
    debugger = tpusim.debug(double, X, chip=tpusim.chip("v4", dma_latency_seconds=3e-8))
    for step in (3, 0, 2, 1):
        cycle = debugger.seek_step(step).cycle
        assert debugger.core == step // 2
        debugger.seek(0).run_until(lambda d, step=step: d.grid_step == (step,))
        assert debugger.cycle == cycle


def test_cycles_are_counted_across_kernels_and_the_result_does_not_move_the_debugger():
    debugger = tpusim.debug(lambda x: double(double(x)), X, chip=CHIP)
    first = debugger.seek_step(1).cycle
    result = debugger.result
    assert debugger.cycle == first
    np.testing.assert_array_equal(result.output, X * 4)
    assert debugger.seek_step(1, kernel=1).cycle == result.kernels[0].cycles + first
    assert debugger.seek(10**30).cycle == result.cycles


def test_prints_come_from_steps_and_not_from_seeks(capsys):
    debugger = tpusim.debug(partial(double, prints=True), X, chip=CHIP)
    assert debugger.seek(10**6).seek_step(2).result.cycles
    assert capsys.readouterr().out == ""
    debugger.step(10**6)
    assert capsys.readouterr().out == "step 2\nstep 3\n"


def test_a_fault_surfaces_in_its_own_cycle_and_the_debugger_goes_on():
    program, x = partial(double, forgets_at=150), random_array((8 * 200, 128), "f32")
    stepped, sought = (tpusim.debug(program, x, chip=CHIP) for _ in range(2))
    with pytest.raises(Error, match="uninitialised memory read from spare_ref"):
        stepped.step(10**6)
    assert sought.seek(stepped.cycle).cycle == stepped.cycle > 5000
    for move in (sought.step, lambda: sought.seek(0).seek(10**9)):
        with pytest.raises(Error, match=r"grid step \(150,\)"):
            move()
        assert (sought.cycle, sought.done) == (stepped.cycle, False)
        assert (sought.bundle, sought.dmas) == (stepped.bundle, stepped.dmas)
    np.testing.assert_array_equal(sought.seek_step(3).step(5).seek(0).vmem.poison("x"), True)


def test_a_fault_that_only_the_end_reveals_stops_in_the_last_cycle():
    def body(x, out, scratch):
        out[...] = x[...] + scratch[...]

    kernel = tl.kernel(body, X, scratch_shapes=[tl.VMEM(X.shape, X.dtype)])
    debugger = tpusim.debug(kernel, X, chip=CHIP)
    for move in (debugger.seek, debugger.step):
        with pytest.raises(Error, match="scratch"):
            move(10**6)
        assert not debugger.done and debugger.bundle


def test_shapes_step_on_zeros_but_control_cannot_depend_on_them():
    debugger = tpusim.debug(double, Shape(X.shape, "f32"), chip=CHIP)
    assert not debugger.run_until(lambda d: d.vregs).vmem["x"].any()
    assert debugger.result.output is None

    def body(x, out):
        out[...] = tl.fori_loop(0, x[0, 0].astype(np.int32), lambda _, y: y + 1, x[...])

    with pytest.raises(Error, match="depends on values"):
        tpusim.debug(lambda x: tl.kernel(body, x)(x), Shape(X.shape, "f32"))


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda d: d.step(-1), "0 or more"),
        (lambda d: d.seek(1.5), "whole number"),
        (lambda d: d.seek_step(4), r"no step of the grid \(4,\)"),
        (lambda d: d.seek_step(0, kernel=1), "no kernel 1"),
        (lambda d: d.run_until(True), "takes a function"),
        (lambda d: setattr(d, "core", 1), "no core 1"),
        (lambda d: d.vmem["out_reff"], "did you mean 'out_ref'"),
    ],
)
def test_misuse_is_named(misuse, cause):
    with pytest.raises(Error, match=cause):
        misuse(tpusim.debug(double, X, chip=CHIP))
