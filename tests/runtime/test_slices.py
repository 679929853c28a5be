"""A program on a slice: its values, its cycles, and what goes wrong between chips."""

import math

import numpy as np
import pytest

import tpusim
import tpusim.lang as tl
from tests.runtime.sharded_programs import (
    RING,
    all_gather,
    all_to_all,
    axis_index,
    mlp,
    mlp_inputs,
    on_ring,
    psum,
    psum_scatter,
    shift,
    whole_numbers,
)
from tpusim import Shape, pod
from tpusim.nn import cond, fori_loop, while_loop
from tpusim.runtime.compiled import compile_for
from tpusim.runtime.options import check_options
from tpusim.runtime.slices.chip_inputs import sharded_inputs
from tpusim.runtime.slices.run import joined, run_chip, run_per_chip
from tpusim.runtime.slices.slice_execution import SliceExecution

X = whole_numbers(32, 128)
SHARDS = X.reshape(4, 8, 128)


def run(fn, *args, **options):
    return tpusim.run(fn, *args, topology="2x2", **options)


def shapes_of(arrays):
    return [Shape(x.shape, x.dtype) for x in arrays]


@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        (psum, np.tile(SHARDS.sum(0), (4, 1))),
        (psum_scatter, SHARDS.sum(0)),
        (all_gather, np.tile(X, (4, 1))),
        (all_to_all, SHARDS.reshape(4, 4, 2, 128).transpose(1, 2, 0, 3).reshape(8, 512)),
        (shift, np.roll(X, 8, 0)),
        (
            lambda x: psum(x, groups=((0, 3), (1, 2))),
            (SHARDS + SHARDS[::-1]).reshape(32, 128),
        ),
    ],
)
def test_a_collective_gives_each_chip_its_part(collective, expected):
    result = run(on_ring(collective), X)
    assert np.array_equal(result.output, expected)
    assert result.bound == "interconnect"
    assert result.cycles == run(on_ring(collective), Shape(X.shape, "f32")).cycles


def test_a_lone_collective_takes_what_the_links_take():
    result = tpusim.run(
        pod.per_chip(psum, [("i",)], [()], mesh={"i": 16}),
        Shape((16 * 1024, 512), "f32"),
        topology="4x4",
    )
    alone = pod.collective("all_reduce", 2 << 20, chip="v5e", topology="4x4")
    assert result.cycles == math.ceil(alone.seconds * result.chip.clock_hz)
    assert sum(link["bytes"] for link in result.links) == pytest.approx(alone.link_bytes.sum())
    assert result.traffic["hbm_read"] == 16 * (2 << 20) <= result.traffic["hbm_write"]


def test_the_engines_agree_on_a_slice():
    inputs = mlp_inputs()
    fast, stepped = (run(mlp, *inputs, engine=engine) for engine in ("fast", "stepped"))
    assert np.array_equal(fast.output, tpusim.run(mlp, *inputs).output)
    assert np.array_equal(fast.output, stepped.output)
    assert fast.to_dict() | {"engine": "stepped"} == stepped.to_dict()
    assert run(mlp, *shapes_of(inputs)).to_dict() == fast.to_dict()
    assert fast.mesh == {"x": 2, "y": 2} and [x.name for x in fast.collectives] == ["all_reduce"]


def test_the_output_has_the_programs_structure():
    def program(tree):
        return {"sum": pod.constrain(tree["x"], ("x",)).sum(0), "same": [tree["x"]]}

    output = run(program, {"x": X}).output
    assert np.array_equal(output["sum"], X.sum(0)) and np.array_equal(output["same"][0], X)


@pytest.mark.parametrize(
    "program",
    [
        lambda g, a, b: (psum(g), a @ b),
        lambda g, a, b: (a @ b, psum(g * 2)),
        lambda g, a, b: (a @ b, psum(g @ b[:, :1024]) @ b[:1024, :128]),
        lambda g, a, b: (psum(g) @ b[:, :128], a @ b),
    ],
)
def test_a_collective_hides_behind_a_product_that_does_not_need_it(program):
    args = Shape((2048, 2048), "bf16"), *[Shape((8192, 2048), "bf16")] * 2
    result = run(on_ring(program, 3, 2), *args)
    (collective,) = result.collectives
    assert collective.end - collective.start > 50_000
    assert collective.stall_cycles == 0 and result.bound == "mxu"


def test_a_chip_stalls_for_the_result_that_it_needs():
    result = run(on_ring(lambda x: psum(x + 1) * 2), X)
    (collective,), (before, after) = result.collectives, result.kernels
    assert collective.issued == collective.start == before.cycles
    assert result.cycles == collective.end + after.cycles
    assert (
        result.breakdown["sync_wait"] == collective.stall_cycles == collective.end - before.cycles
    )


def test_collectives_queue_only_for_the_links_that_they_share():
    def two(first, second):
        both = pod.per_chip(lambda a, b: (psum(a, first), psum(b, second)), [()] * 2, [()] * 2)
        return run(both, *[Shape((1024, 1024), "f32")] * 2).collectives

    first, second = two("x", "y")
    assert first.start == second.start == 0
    first, second = two("x", "x")
    launch_cycles = round(tpusim.chip("v5e").ici_launch_seconds * 1.5e9)  # spent in the queue
    assert second.issued == 0 and second.start + launch_cycles == first.end


def ring_sum(x):
    def step(_, carry):
        moved = shift(carry[0])
        return moved, carry[1] + moved

    return fori_loop(0, 3, step, (x, x))[1]


def test_collectives_run_in_loops():
    result = run(on_ring(ring_sum), X)
    assert np.array_equal(result.output, np.tile(SHARDS.sum(0), (4, 1)))
    assert len(result.collectives) == 3


def uneven(x):
    return psum(cond(axis_index() == 2, lambda: np.tanh(x) @ np.ones((128, 128), "f"), lambda: x))


def test_a_collective_waits_for_its_slowest_member():
    inputs = run(on_ring(uneven), X), run(on_ring(uneven), Shape(X.shape, "f32"))
    for result in inputs:
        (collective,) = result.collectives
        assert collective.issued < collective.start and len(set(result.chip_cycles)) == 1
    assert inputs[0].to_dict() == inputs[1].to_dict()


def test_only_one_group_need_take_a_branch_with_a_collective():
    def program(x):
        return cond(axis_index("x") == 1, lambda: psum(x, "y"), lambda: x)

    sharded = pod.per_chip(program, [("x+y",)], [("x+y",)])
    result = run(sharded, X)
    assert np.array_equal(result.output, np.concatenate([*SHARDS[:2], *[SHARDS[2:].sum(0)] * 2]))
    first, second, third, fourth = result.chip_cycles
    assert first == second < third == fourth == result.cycles == sum(result.breakdown.values())
    assert run(sharded, Shape(X.shape, "f32")).to_dict() == result.to_dict()


def test_chips_in_different_collectives_are_a_deadlock():
    def program(x):
        return cond(
            axis_index() == 0,
            lambda: psum(x),
            lambda: shift(x),
        )

    with pytest.raises(tpusim.Error, match="deadlock") as caught:
        run(on_ring(program), X)
    _, first, others = str(caught.value).split("\n")
    assert first.startswith("  chip 0: waiting for chips 1-3 in the all_reduce at ")
    assert others.startswith("  chips 1-3: waiting for chip 0 in the permute at ")


def test_a_chip_that_never_comes_is_a_deadlock():
    program = on_ring(lambda x: fori_loop(0, 1 + (axis_index() > 0), lambda _, y: shift(y), x))
    with pytest.raises(tpusim.Error, match=r"chip 0: at the end of the program\n  chips 1-3: wait"):
        run(program, Shape(X.shape, "f32"))


def half_written(x):
    def body(x_ref, o_ref):
        o_ref[:4] = x_ref[:4]

    return tl.kernel(body, out_shape=Shape(x.shape, x.dtype))(x)


@pytest.mark.parametrize("collective", [psum, psum_scatter, all_gather, all_to_all, shift])
def test_garbage_passes_through_a_collective(collective):
    def program(x):
        return collective(cond(axis_index() == 1, lambda: half_written(x), lambda: x))

    with pytest.warns(tpusim.PortabilityWarning, match="o_ref is never written"):
        result = run(on_ring(program), X)
    marked = SHARDS.copy()
    marked[1, 4:] = np.nan
    expected = run(on_ring(collective), marked.reshape(X.shape)).output
    assert np.isnan(expected).any() and np.array_equal(result.output, expected, equal_nan=True)


def test_a_warning_that_every_chip_draws_is_given_once():
    with pytest.warns(tpusim.PortabilityWarning, match="on chip 0") as caught:
        result = run(on_ring(half_written), X)
    assert len(caught) == len(result.warnings) == 1


def test_an_error_names_its_chip():
    def body(at_ref, x_ref, o_ref):
        o_ref[...] = x_ref[tl.ds(at_ref[0], 8)]

    def program(x):
        specs = [tl.BlockSpec(memory_space=tl.SMEM), tl.BlockSpec()]
        call = tl.kernel(body, out_shape=Shape(x.shape, x.dtype), in_specs=specs)
        return call((axis_index() // 3 * 8).reshape(1), x)

    with pytest.raises(tpusim.Error, match=r"test_slices.py:\d+: .* on chip 3, [^(]*$"):
        run(on_ring(program), X)


def test_garbage_that_is_dropped_after_a_collective_is_no_fault():
    result = run(on_ring(lambda x: all_gather(half_written(x))[8:12]), X)
    assert np.array_equal(result.output, np.tile(X[8:12], (4, 1)))


def test_an_update_in_place_leaves_the_other_chips_and_the_caller_alone():
    def update(x):
        whole = all_gather(x)
        whole[0] = axis_index() + np.zeros(128, np.float32)
        return whole

    expected = np.tile(X, (4, 1, 1))
    expected[:, 0] = np.arange(4)[:, None]
    assert np.array_equal(run(on_ring(update), X).output, expected.reshape(-1, 128))


def test_donation_saves_each_chip_an_array():
    def scale(x):
        return pod.constrain(x, ("x+y",)) * 2

    kept, given = (tpusim.compile(scale, X, topology=4, donate=x).memory["HBM"] for x in ((), 0))
    assert (kept, given) == (X.nbytes // 2, X.nbytes // 4)
    assert np.array_equal(run(scale, mine := X.copy(), donate=0).output, 2 * X)
    assert np.array_equal(mine, X)


def test_an_operand_keeps_its_memory_while_it_is_sent():
    def program(x, y):
        total = psum(x + 1)
        return y * 2, total

    compiled = tpusim.compile(on_ring(program, 2, 2), X, X, topology=4)
    assert compiled.memory["HBM"] == 5 * X.nbytes // 4


@pytest.mark.parametrize("topology", ["1x1", "2x2"])
def test_an_unsharded_program_runs_whole_on_every_chip(topology):
    args = X, whole_numbers(128, 128)
    alone, result = tpusim.run(np.matmul, *args), tpusim.run(np.matmul, *args, topology=topology)
    chips = len(result.chip_cycles)
    assert np.array_equal(result.output, alone.output) and not result.links
    assert (result.cycles, result.flops) == (alone.cycles, chips * alone.flops)
    assert result.utilization == pytest.approx(alone.utilization)
    assert (result.accuracy == alone.accuracy) == (chips == 1)


def test_a_mesh_of_one_chip_needs_no_links():
    result = tpusim.run(pod.per_chip(psum, [("i",)], [()], mesh={"i": 1}), X, topology="1x1")
    assert np.array_equal(result.output, X) and result.bound != "interconnect"


def simulated_chips(fn, *args, topology):
    compiled = tpusim.compile(fn, *args, topology=topology, chip="v5p")
    return len(sharded_inputs(compiled, args).args)


def test_only_chips_that_may_differ_are_simulated():
    def program(x):
        return psum(cond(axis_index("y") == 0, lambda: x + 1, lambda: x), "x")

    kind = Shape((8, 128), "f32")
    assert simulated_chips(pod.per_chip(program, [()], [()]), kind, topology="16x8x16") == 8
    assert simulated_chips(mlp, *shapes_of(mlp_inputs()), topology="16x8x16") == 1


def test_shards_that_do_not_fit_are_refused():
    with pytest.raises(tpusim.Error, match=r"on each chip of the 2x2 slice, .*; shard more"):
        run(on_ring(np.exp), Shape((1 << 20, 1 << 14), "f32"))


def test_too_many_chips_are_refused():
    spread = pod.per_chip(lambda x: x + 1, [("i",)], [("i",)], mesh={"i": 512})
    with pytest.raises(tpusim.Error, match=r"at most 256 chips; for 512, pass tpusim.Shape"):
        tpusim.run(spread, np.zeros(512, np.float32), topology=512, chip="v5p")
    branching = pod.per_chip(uneven, [()], [()], mesh={"i": 512})
    with pytest.raises(tpusim.Error, match="512 chips may each take their own time"):
        tpusim.run(branching, Shape((8, 128), "f32"), topology=512, chip="v5p")


def test_a_loop_that_never_ends_is_stopped_sooner_on_more_chips(monkeypatch):
    monkeypatch.setattr("tpusim.runtime.slices.slice_execution.MAX_SLICE_LAUNCHES", 40)
    endless = on_ring(lambda x: while_loop(lambda y: y.min() < 9, shift, x))
    with pytest.raises(tpusim.Error, match="the 4 chips that differ launch over 40 kernels"):
        run(endless, X)


def test_the_order_in_which_chips_are_simulated_changes_nothing():
    def program(x):
        rows = psum(cond(axis_index("x") == 0, lambda: np.tanh(x), lambda: x), "y")
        return psum(rows + 1, "x"), shift(x, "y")

    options, sharded = check_options(topology=4), pod.per_chip(program, [()], [("x+y",)] * 2)
    compiled = compile_for(sharded, [X], options)
    execution = SliceExecution(compiled, sharded_inputs(compiled, [X], every_chip=True), options)
    while not execution.done:
        execution.executions[execution.runnable[-1]].run_kernel()
        execution.advance()
    usual = SliceExecution(compiled, execution.inputs, options).run()
    assert execution.collectives.rounds == usual.collectives.rounds
    assert len(usual.collectives.rounds) > 3  # since the two rows of chips are not in step


def test_each_chip_can_be_given_its_own_arrays():
    options = check_options(topology=4)
    compiled = compile_for(np.negative, [SHARDS[0]], options)
    together = run_per_chip(compiled, RING, [[x] for x in SHARDS], options)
    assert np.array_equal(together.output, -SHARDS) and together.mesh == RING
    some = joined({2: run_chip(compiled, 2, [SHARDS[2]], options)}, RING, options)
    assert some.chip_cycles == (0, 0, together.cycles, 0)
    assert np.array_equal(some.output[2], -SHARDS[2]) and some.output[0] is None


def signal_neighbour(x):
    def body(x_ref, o_ref, semaphore):
        tl.semaphore_signal(semaphore, device_id=(tl.axis_index("i") + 1) % 4)
        tl.semaphore_wait(semaphore)
        o_ref[...] = x_ref[...]

    scratch = [tl.SemaphoreType.REGULAR]
    return tl.kernel(body, out_shape=Shape(x.shape, x.dtype), scratch_shapes=scratch)(x)


def test_a_kernel_that_spans_chips_is_never_dropped_or_merged():
    def program(x):
        signal_neighbour(x)
        signal_neighbour(x)
        return x + 1

    result = run(on_ring(program), X)
    assert [kernel.name for kernel in result.kernels] == ["body", "body", "add"]


def test_a_chip_that_skips_such_a_kernel_is_a_deadlock():
    program = on_ring(lambda x: cond(axis_index() < 3, lambda: signal_neighbour(x), lambda: x))
    with pytest.raises(tpusim.Error, match=r"0-2: .* kernel body at .*\n  chip 3: at the end"):
        run(program, X)


def test_a_kernels_copies_queue_behind_a_collective():
    def program(x, y):
        return pod.per_chip(psum, [()], [()], mesh=RING)(y), tpusim.kernels.all_gather(x)

    small, large = Shape((64, 128), "f32"), Shape((1024, 1024), "f32")
    alone, both = run(tpusim.kernels.all_gather, small), run(program, small, large)
    assert both.kernels[0].cycles > 0.9 * both.collectives[0].end > 5 * alone.cycles
