"""The bugs that hardware hides: each is named alike by both engines, and its correct twin runs.

A comment such as `# <read>` marks a line, and `<read>` in an expected message stands for it.
"""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree
from tpusim import lang as tl

LINES = {
    found[1]: f"test_bugs.py:{number}"
    for number, line in enumerate(Path(__file__).read_text().splitlines(), 1)
    if (found := re.search(r"  # (<[\w ]+>)$", line))
}
X = np.arange(32 * 256, dtype=np.float32).reshape(32, 256) % 97
ROWS = tl.BlockSpec((8, 256), lambda i, *_: (i, 0))
HBM = tl.BlockSpec(memory_space=tl.HBM)
BLOCK = tl.VMEM((8, 256), "f32")
DMA, REGULAR = tl.SemaphoreType.DMA, tl.SemaphoreType.REGULAR

# The first and last of four parallel steps, on one core and on two.
at_the_ends = pytest.mark.parametrize(("step", "cores"), [(0, 1), (3, 1), (0, 2), (2, 2), (3, 2)])
on_any_cores = pytest.mark.parametrize("cores", [1, 2])


def by_rows(body, *scratch, source=ROWS, target=ROWS, out=X, grid=4):
    specs = dict(in_specs=[source], out_specs=target, scratch_shapes=scratch)
    return tl.kernel(body, out, grid=grid, dimension_semantics=["parallel"], **specs)


def copy_block(x, out):
    out[...] = x[...]


def at(step, cores, *inner, name="body"):
    return f"in {name} at grid step {(step, *inner)}" + (f" on core {step // 2}" * (cores > 1))


def assert_caught(kernel, *args, says, cores=1):
    expected = re.sub(r"<[\w ]+>", lambda mark: LINES[mark[0]], says)
    for engine in ("fast", "stepped"):
        with pytest.raises(tpusim.Error) as caught:
            tpusim.run(kernel, *args, chip="v4", cores=cores, engine=engine)
        assert str(caught.value)[: len(expected)] == expected, engine


def assert_warned(kernel, *args, says, cores=1):
    """Gives the result."""
    with pytest.warns(tpusim.PortabilityWarning):
        result = assert_engines_agree(kernel, *args, chip="v4", cores=cores)
    expected = re.sub(r"<[\w ]+>", lambda mark: LINES[mark[0]], says)
    assert [warning[: len(expected)] for warning in result.warnings] == [expected]
    return result


def assert_gives(expected, kernel, *args, cores=1, warnings=0):
    result = assert_engines_agree(kernel, *args, chip="v4", cores=cores)
    np.testing.assert_array_equal(result.output, expected)
    assert len(result.warnings) == warnings


@on_any_cores
@pytest.mark.parametrize("prints", [False, True])
def test_a_forgotten_reset(cores, prints):
    def summing(resets):
        def body(x, out, acc):
            tl.when((tl.program_id(1) == 0) & resets)(lambda: acc.__setitem__(..., 0))
            acc[...] += x[...]  # <accumulate>
            out[...] = acc[...]
            if prints:
                tl.debug_print("{}", tl.program_id(0))

        return tl.kernel(
            body,
            X[:, :128],
            grid=(4, 2),
            in_specs=[tl.BlockSpec((8, 128), lambda i, k: (i, k))],
            out_specs=tl.BlockSpec((8, 128), lambda i, k: (i, 0)),
            scratch_shapes=[tl.VMEM((8, 128), "f32")],
            dimension_semantics=["parallel", "arbitrary"],
        )

    says = f"<accumulate>: {at(0, cores, 1)}, uninitialised memory read from acc reaches the output"
    assert_caught(summing(False), X, cores=cores, says=says)
    assert_gives(X[:, :128] + X[:, 128:], summing(True), X, cores=cores)


@at_the_ends
def test_accumulating_into_an_output_that_was_not_reset(step, cores):
    def body(x, out):
        tl.when(tl.program_id(0) != step)(lambda: out.__setitem__(..., 0))
        out[...] += x[...]  # <add to out>

    says = f"<add to out>: {at(step, cores)}, uninitialised memory read from out reaches the output"
    assert_caught(by_rows(body), X, cores=cores, says=says)


@pytest.mark.parametrize("prints", [False, True])
def test_of_several_faults_both_engines_name_the_same(prints):
    def faulty(overreach):
        def body(x, out, junk):
            i = tl.program_id(0)
            out[...] = np.where((i == 1) | (i == 2), junk[...], x[...])  # <junk>
            if prints:
                tl.debug_print("{}", i)
            out[0] = x[np.where(i == 3, overreach, 0)]  # <late>

        return by_rows(body, BLOCK)

    assert_caught(faulty(0), X, cores=2, says=f"<junk>: {at(1, 2)}, uninitialised")
    assert_caught(faulty(8), X, says=f"<late>: {at(3, 1)}, x[8, 0:256] is out of bounds")


def test_garbage_may_be_read_and_masked():
    def body(x, out, junk, word):
        junk[:, :100] = x[:, :100]
        noisy = np.exp(junk[...] * word[0]) + junk[...].sum(1, keepdims=True)
        clean = np.where(tl.iota(x.shape, 1) < 100, junk[...], x[...])
        out[...] = np.where(tl.program_id(0) < 0, noisy, clean)

    assert_gives(X, by_rows(body, BLOCK, tl.SMEM(1, "f32")), X, cores=2)


@at_the_ends
@pytest.mark.parametrize("use", ["read", "written"])
def test_using_a_target_before_its_wait(step, cores, use):
    def hasty(bad_step):
        def body(x, out, near, done):
            i = tl.program_id(0)
            copy = tl.async_copy(x.at[tl.ds(8 * i, 8)], near, done)  # <start>

            @tl.when(i == bad_step)
            def _():
                (out if use == "read" else near)[2] = (near if use == "read" else out)[2]  # <use>

            copy.wait()
            out[...] = near[...]

        return by_rows(body, BLOCK, DMA, source=HBM)

    says = f"near[2, 0:256] is {use} before the wait for the DMA started at <start>"
    assert_caught(hasty(step), X, cores=cores, says=f"<use>: {at(step, cores)}, {says}")
    assert_gives(X, hasty(-1), X, cores=cores)


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_a_manual_pipeline(depth):
    def pipelined(ahead):
        def body(x, out, slots, done):
            def copy(n):
                return tl.make_async_copy(x.at[n], slots.at[n % depth], done.at[n % depth])

            def step(n, _):
                tl.when(n + ahead < len(x))(lambda: copy(n + ahead).start())  # <fetch>
                copy(n).wait()
                out[n] = slots[n % depth]

            for n in range(ahead):
                copy(n).start()  # <fill>
            tl.fori_loop(0, len(x), step)

        scratch = [tl.VMEM((depth, 256), "f32"), DMA(depth)]
        return tl.kernel(body, X, in_specs=[HBM], scratch_shapes=scratch)

    assert_gives(X, pipelined(depth - 1), X)
    says = "slots[0, 0:256] is overwritten before the wait for the DMA started at <fill>"
    assert_caught(pipelined(depth), X, says=f"<fetch>: in body at grid step 0, {says}")


def test_changing_a_source_before_its_wait():
    def body(x, out, near, done):
        near[...] = x[...]
        copy = tl.async_copy(near, out.at[tl.ds(8 * tl.program_id(0), 8)], done)  # <send>
        near[0] = 0  # <spoil>
        copy.wait()

    says = "near[0, 0:256] is written before the wait for the DMA started at <send>"
    assert_caught(by_rows(body, BLOCK, DMA, target=HBM), X, says=f"<spoil>: {at(0, 1)}, {says}")


@at_the_ends
def test_a_dma_that_is_never_awaited(step, cores):
    def body(x, out, near, done):
        tl.when(tl.program_id(0) == step)(lambda: tl.async_copy(x, near, done))  # <forgotten>
        out[...] = 0

    kernel = by_rows(body, tl.VMEM(X.shape, "f32"), DMA, source=HBM)
    says = f"<forgotten>: {at(step, cores)}, the DMA to near is never waited for"
    assert_caught(kernel, X, cores=cores, says=says)


def ring(*, awaits_data=True, awaits_room=True, signals=True):
    """Core 0 passes blocks to core 1 through two slots of CMEM."""

    def body(x, out, slots, full, free):
        def produce(n, _):
            tl.when((n >= 2) & awaits_room)(lambda: tl.semaphore_wait(free))  # <room>
            tl.sync_copy(x.at[tl.ds(8 * n, 8)], slots.at[n % 2])  # <produce>
            tl.semaphore_signal(full, core_index=1)  # <signal>

        def consume(n, _):
            tl.when(awaits_data)(lambda: tl.semaphore_wait(full))
            tl.sync_copy(slots.at[n % 2], out.at[tl.ds(8 * n, 8)])  # <consume>
            tl.when((n < 2) & signals)(lambda: tl.semaphore_signal(free, core_index=0))

        tl.when(tl.program_id(0) == 0)(lambda: tl.fori_loop(0, 4, produce))
        tl.when(tl.program_id(0) == 1)(lambda: tl.fori_loop(0, 4, consume))

    scratch = tl.CMEM((2, 8, 256), "f32"), REGULAR, REGULAR
    return by_rows(body, *scratch, source=HBM, target=HBM, grid=2)


def test_a_ring_between_cores():
    assert_gives(X, ring(), X, cores=2)
    race = "there is a race on slots[0, 0:8, 0:256] with another core's access at"
    first, second = (f"in body at grid step ({core},) on core {core}" for core in (0, 1))
    for kernel, cores, says in [
        (ring(awaits_data=False), 2, f"<consume>: {second}, {race} <produce>"),
        (ring(awaits_room=False), 2, f"<produce>: {first}, {race} <consume>"),
        (ring(signals=False), 2, f"<room>: {first}, the wait on free can never end"),
        (ring(), 1, f"<signal>: {at(0, 1)}, the signal to full names a core that is not running"),
    ]:
        assert_caught(kernel, X, cores=cores, says=says)


def test_cores_that_write_one_block():
    target = tl.BlockSpec((8, 256), lambda i: (0, 0))  # <one block>
    kernel = by_rows(copy_block, target=target, out=X[:8])
    race = "there is a race with core 0, which also writes block (0, 0) of out"
    assert_caught(kernel, X, cores=2, says=f"<one block>: {at(3, 2, name='copy_block')}, {race}")
    assert_gives(X[24:], kernel, X)


@at_the_ends
@pytest.mark.parametrize("start", [-1, 7])
def test_an_index_out_of_bounds(step, cores, start):
    def body(x, out):
        out[...] = x[...]
        out[:2] = x[tl.ds(np.where(tl.program_id(0) == step, start, 0), 2)]  # <index>

    says = f"x[{start}:{start + 2}, 0:256] is out of bounds for f32[8,256]"
    assert_caught(by_rows(body), X, cores=cores, says=f"<index>: {at(step, cores)}, {says}")


@at_the_ends
@pytest.mark.parametrize("depth", [1, 2, 3, 6])
@pytest.mark.parametrize(("role", "name"), [("source", "x"), ("target", "out")])
def test_a_block_out_of_bounds(step, cores, depth, role, name):
    def kernel(bad_step):
        def index_map(i):
            return np.where(i == bad_step, 4, i), 0

        spec = tl.BlockSpec((8, 256), index_map, pipeline_mode=tl.Buffered(depth))  # <map>
        return by_rows(copy_block, **{role: spec})

    says = f"the index map of {name} gives block (4, 0), which is out of bounds for f32[32,256]"
    where = at(step, cores, name="copy_block")
    assert_caught(kernel(step), X, cores=cores, says=f"<map>: {where}, {says}")
    if step == 0:  # once for each number of cores: nothing is fetched for a step past the last
        too_deep = role == "target" and depth > 2  # for a TPU
        assert_gives(X, kernel(4), X, cores=cores, warnings=too_deep)


def test_a_prefetched_table_out_of_bounds():
    def body(table, x, out):
        out[...] = x[...]

    spec = tl.BlockSpec((8, 256), lambda i, table: (table[i], 0))  # <table>
    kernel = tl.kernel(body, X, grid=4, in_specs=[spec], out_specs=ROWS, num_scalar_prefetch=1)
    assert_gives(X, kernel, np.arange(4), X)
    says = f"<table>: {at(3, 1)}, table[3] is out of bounds for int32[3]"
    assert_caught(kernel, np.arange(3), X, says=says)


def test_a_block_that_is_revisited_starts_uninitialised():
    def body(x, out):
        tl.when(tl.program_id(0) < 2)(lambda: out.__setitem__(..., 0))
        out[...] += x[...]  # <back again>

    kernel = partial(by_rows, copy_block, out=X[:16])
    target = tl.BlockSpec((8, 256), lambda i: (i % 2, 0))
    says = f"<back again>: {at(2, 1)}, uninitialised memory read from out reaches the output"
    assert_caught(by_rows(body, target=target, out=X[:16]), X, says=says)
    assert_gives(X[16:], kernel(target=target), X)
    target = tl.BlockSpec((8, 256), lambda i: (i // 2, 0))
    assert_gives(X[np.r_[8:16, 24:32]], kernel(target=target), X, cores=2)


@on_any_cores
def test_a_block_that_no_step_visits(cores):
    target = tl.BlockSpec((8, 256), lambda i: (i, 0))  # <short grid>
    kernel = by_rows(copy_block, target=target, out=tpusim.Shape((33, 256), "f32"))
    says = "<short grid>: in copy_block, block (4, 0) of out is never written"
    result = assert_warned(kernel, X, cores=cores, says=says)
    np.testing.assert_array_equal(result.output, [*X, np.full(256, np.nan)])
    assert result.warnings[0].endswith(
        "256 of the 8,448 elements of the result, within [32:33, 0:256]"
    )
    with pytest.warns(tpusim.PortabilityWarning, match=r"block \(4, 0\) of out is never written"):
        tpusim.run(kernel, tpusim.Shape(X.shape, "f32"), chip="v4", cores=cores)


@at_the_ends
def test_a_block_that_a_step_leaves_unwritten(step, cores):
    def body(x, out):
        out[:7] = x[:7]
        tl.when(tl.program_id(0) != step)(lambda: out.__setitem__(7, x[7]))

    target = tl.BlockSpec((8, 256), lambda i: (i, 0))  # <unwritten>
    says = f"<unwritten>: {at(step, cores)}, part of the block of out is never written"
    output = assert_warned(by_rows(body, target=target), X, cores=cores, says=says).output
    is_written = np.arange(32)[:, None] != 8 * step + 7
    np.testing.assert_array_equal(output, np.where(is_written, X, np.nan))


@at_the_ends
@pytest.mark.parametrize("kind", [DMA, REGULAR])
def test_a_wait_that_can_never_end(step, cores, kind):
    def body(x, out, done):
        regular = partial(tl.semaphore_wait, done)

        @tl.when(tl.program_id(0) == step)
        def _():
            (tl.make_async_copy(x, out, done).wait if kind is DMA else regular)()  # <w>

        out[...] = x[...]

    says = f"<w>: {at(step, cores)}, the wait on done can never end"
    assert_caught(by_rows(body, kind), X, cores=cores, says=says)


@pytest.mark.parametrize("block", [(4, 256), (8, 100), (None, 256)])
def test_a_block_shape_that_the_hardware_refuses(block):
    spec = tl.BlockSpec(block, lambda i: (i, 0))  # <shape>
    says = f"<shape>: the hardware refuses the block shape {block} for x, which is f32[32,256]"
    assert_caught(by_rows(copy_block, source=spec), X, says=says)


@on_any_cores
@pytest.mark.parametrize("through", [lambda x: x.sum(0), lambda x: np.ones(8, np.float32) @ x])
def test_padding_that_reaches_a_result(cores, through):
    def summing(mask):
        def body(x, out):
            rows = 8 * tl.program_id(0) + tl.iota(x.shape, 0)
            out[...] = through(mask(rows < 29, x[...]))  # <ragged>

        return by_rows(body)

    says = f"<ragged>: {at(3, cores)}, the padding of x, past the edge of its array, reaches"
    for useless in (lambda inside, x: x, np.multiply):
        assert_caught(summing(useless), X[:29], cores=cores, says=says)
    sums = np.add.reduceat(X[:29], [0, 8, 16, 24]).repeat(8, axis=0)
    assert_gives(sums, summing(lambda inside, x: np.where(inside, x, 0)), X[:29], cores=cores)
    assert_gives(X[:29], by_rows(copy_block, out=X[:29]), X[:29], cores=cores)


@pytest.mark.parametrize("space", [tl.SMEM, tl.VMEM, tl.CMEM])
@pytest.mark.parametrize("use", ["a branch", "an address"])
def test_poison_that_reaches_control_flow(space, use):
    def body(x, out, junk):
        word = junk[0]  # <word>
        out[...] = tl.cond(word, float, float) if use == "a branch" else x[word % 8]  # <s>

    says = f"<word>: {at(0, 1)}, uninitialised memory read from junk reaches {use} at <s>"
    assert_caught(by_rows(body, space(4, "int32")), X, says=says)


@pytest.mark.parametrize("source", [ROWS, tl.BlockSpec((8, 256), memory_space=tl.SMEM)])
def test_timing_alone_cannot_follow_values(source):
    def body(x, out):
        out[...] = tl.cond(x[0, 0] > 0, lambda: 1.0, lambda: 2.0)  # <needs values>

    says = f"<needs values>: {at(0, 1)}, a branch depends on values"
    assert_caught(by_rows(body, source=source), tpusim.Shape(X.shape, "f32"), says=says)


def test_unwritten_scratch_has_the_same_bits_in_both_engines(capsys):
    def body(x, out, junk):
        tl.debug_print("{}", junk[0, 0])
        out[...] = x[...]

    assert_gives(X, by_rows(body, tl.VMEM((8, 128), "int32")), X)
    assert capsys.readouterr().out.split() == ["-1"] * 8
