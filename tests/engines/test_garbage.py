"""Garbage in HBM is legal. It is followed from kernel to kernel, and reported where it is used."""

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree
from tpusim import Shape, nn
from tpusim import lang as tl
from tpusim.engines.shadows import Shadow

X = np.arange(32 * 128, dtype=np.float32).reshape(32, 128) % 89
ROWS = tl.BlockSpec((8, 128), lambda i, *_: (i, 0))
HBM = tl.BlockSpec(memory_space=tl.HBM)
BLOCK = tl.VMEM((8, 128), "f32")
IS_REAL = np.arange(32)[:, None] < 20

on_either_engine = pytest.mark.parametrize("engine", ["fast", "stepped"])


def by_rows(body, x, *scratch, grid=4, target=ROWS, **options):
    specs = dict(in_specs=[ROWS], out_specs=target, scratch_shapes=scratch, **options)
    return tl.kernel(body, X, grid=grid, dimension_semantics=["parallel"], **specs)(x)


def real_rows():
    return 8 * tl.program_id(0) + tl.iota((8, 128), 0) < 20


# Each of these copies the first 20 rows of its argument, and leaves the others as garbage.


def masked_store(x):
    def body(x, out):
        out[...] = np.where(real_rows(), x[...], out[...])

    return by_rows(body, x, grid=3)


def through_scratch(x):
    def body(x, out, acc):
        tl.when(tl.program_id(0) < 2)(lambda: out.__setitem__(..., x[...]))

        @tl.when(tl.program_id(0) == 2)
        def _():
            acc[...] = np.where(real_rows(), 2 * x[...], acc[...])
            out[...] = acc[...] / 2

    return by_rows(body, x, BLOCK)


def by_hand(x):
    def body(x, out):
        tl.sync_copy(x.at[:20], out.at[:20])

    return tl.kernel(body, X, out_specs=HBM)(x)


def short_fetch(x):
    def body(x, out, near):
        tl.sync_copy(x.at[:20], near.at[:20])
        out[...] = -(0 - near[...])

    return tl.kernel(body, X, in_specs=[HBM], scratch_shapes=[tl.VMEM(X.shape, "f32")])(x)


LEAVERS = [masked_store, through_scratch, by_hand, short_fetch]


def forgets_to_reset(x):
    def body(x, out, acc):
        out[...] = np.where(real_rows(), x[...], acc[...] + x[...])

    return by_rows(body, x, BLOCK)


def warned(program, *args, **options):
    with pytest.warns(tpusim.PortabilityWarning):
        return assert_engines_agree(program, *args, **options)


def silent(program, *args, **options):
    result = assert_engines_agree(program, *args, strict=True, **options)
    return result.output


@pytest.mark.parametrize("leaves", [*LEAVERS, forgets_to_reset])
def test_garbage_that_is_dropped_is_not_mentioned(leaves):
    def program(x):
        y = leaves(x)
        return y[:20], np.where(IS_REAL, y + 1, 0)

    sliced, selected = silent(program, X, chip="v4")
    np.testing.assert_array_equal(sliced, X[:20])
    np.testing.assert_array_equal(selected, np.where(IS_REAL, X + 1, 0))


@pytest.mark.parametrize("leaves", LEAVERS)
def test_garbage_in_a_result_draws_a_warning_and_reads_as_nan(leaves):
    result = warned(leaves, X, chip="v4")
    np.testing.assert_array_equal(result.output, np.where(IS_REAL, X, np.nan))
    assert all("uninitialised" in x and "test_garbage.py" in x for x in result.warnings)
    counts = [x.split("The garbage is in ")[1].split()[0] for x in result.warnings]
    assert sum(int(count.replace(",", "")) for count in counts) == 12 * 128


def aliased(y):
    def body(y, out):
        out[...] = y[...]

    return by_rows(body, y, grid=1, input_output_aliases={0: 0})


def swapped_in_a_loop(y):
    return nn.fori_loop(0, 3, lambda _, pair: (pair[1] * 1, pair[0]), (y, np.zeros_like(y)))[1]


@pytest.mark.parametrize(
    "carries",
    [
        aliased,
        swapped_in_a_loop,
        lambda y: nn.cond(y[0, 1] > 0, lambda: y, lambda: np.zeros_like(y)),
        lambda y: y.reshape(4, 8, 128),
        lambda y: y.astype("bfloat16") @ np.eye(128, dtype="bfloat16"),
        lambda y: y[np.arange(32)[::-1]][::-1],
    ],
)
def test_garbage_follows_its_array(carries):
    result = warned(lambda x: carries(by_hand(x)), X)
    np.testing.assert_array_equal(result.output.reshape(X.shape), np.where(IS_REAL, X, np.nan))
    assert len(result.warnings) == 1 and "element (20, 0) of out is never" in result.warnings[0]


@on_either_engine
def test_a_bug_is_an_error_once_its_garbage_reaches_a_result(engine):
    says = r"step \(2,\), uninitialised memory read from acc reaches the output out.* \[20:32\]$"
    with pytest.raises(tpusim.Error, match=says):
        tpusim.run(lambda x: forgets_to_reset(x).sum(1), X, engine=engine)
    tpusim.run(forgets_to_reset, Shape(X.shape, "f32"), engine=engine, strict=True)


@on_either_engine
def test_garbage_cannot_steer(engine):
    def in_a_graph(x):
        return nn.cond(by_hand(x)[31, 0] > 0, lambda: x, lambda: -x)

    def body(x, out):
        out[...] = tl.cond(x[7, 0] > 0, lambda: 1.0, lambda: 2.0)

    with pytest.raises(tpusim.Error, match="garbage reaches the condition of this cond"):
        tpusim.run(in_a_graph, X, engine=engine)
    with pytest.raises(
        tpusim.Error, match=r"step \(2,\), uninitialised memory in HBM reaches a br"
    ):
        tpusim.run(lambda x: by_rows(body, by_hand(x)), X, engine=engine)


def test_an_output_in_hbm_that_is_read_first_holds_zeros():
    def adding(clears):
        def body(x, out, near):
            near[...] = 0
            tl.when(clears)(lambda: tl.sync_copy(near, out))
            tl.sync_copy(out, near)
            near[...] += x[...]
            tl.sync_copy(near, out)

        return tl.kernel(body, X, out_specs=HBM, scratch_shapes=[tl.VMEM(X.shape, "f32")])

    result = warned(adding(False), X)
    assert "out starts as uninitialised memory" in result.warnings[0]
    np.testing.assert_array_equal(result.output, X)
    np.testing.assert_array_equal(silent(adding(True), X), X)


def test_more_causes_than_codes_are_told_apart_if_they_are_dropped_in_turn():
    def program(x):
        for number in range(32):
            drops = tl.kernel(lambda x, out: out.__setitem__(0, x[0]), x, name=f"k{number}")
            x = np.where(np.arange(32)[:, None] == 0, drops(x), x)
        return by_hand(x)

    with pytest.warns(tpusim.PortabilityWarning, match="in body, element"):
        tpusim.run(program, X)


@on_either_engine
def test_a_clean_run_touches_no_shadow(monkeypatch, engine):
    made, make = [], Shadow.__init__
    monkeypatch.setattr(Shadow, "__init__", lambda *x: made.append(x[0]) or make(*x))
    tpusim.run(lambda x: np.exp(x[:29]) @ x.T, X, engine=engine)
    assert made and not any(shadow.memory.any() for shadow in made)


@pytest.mark.parametrize("threads", ["1", "4"])
def test_a_block_that_is_skipped_does_not_hide_one_that_is_shared(monkeypatch, threads):
    def body(x, out):
        out[...] = x[...]

    monkeypatch.setenv("TPUSIM_THREADS", threads)
    target = tl.BlockSpec((8, 128), lambda i: (np.minimum(i, 2), 0))
    output = silent(lambda x: by_rows(body, x, target=target)[:24], X)
    np.testing.assert_array_equal(output, X[np.r_[:16, 24:32]])


def test_validate_fails_garbage_unless_the_reference_has_nan_there():
    with pytest.warns(tpusim.PortabilityWarning):
        assert not tpusim.validate(by_hand, X, reference=lambda x: np.where(IS_REAL, x, 0)).ok
        assert tpusim.validate(by_hand, X, reference=lambda x: np.where(IS_REAL, x, np.nan)).ok
    assert tpusim.validate(lambda x: masked_store(x)[:20], X, reference=lambda x: x[:20]).ok


def summing(semantics, in_scratch, by_select):
    def body(x, out, scratch):
        acc, is_first = scratch if in_scratch else out, tl.program_id(1) == 0
        if by_select:
            acc[...] = np.where(is_first, 0, acc[...]) + x[...]
        else:
            tl.when(is_first)(lambda: acc.__setitem__(..., 0))
            acc[...] += x[...]
        out[...] = acc[...]

    source = tl.BlockSpec((8, 128), lambda i, k: (2 * i + k, 0))
    specs = dict(in_specs=[source], out_specs=ROWS, scratch_shapes=[BLOCK])
    return tl.kernel(body, X[:16], grid=(2, 2), dimension_semantics=semantics, **specs)


@pytest.mark.parametrize("in_scratch", [False, True])
@pytest.mark.parametrize("by_select", [False, True])
def test_a_sum_over_a_parallel_axis_draws_a_warning(in_scratch, by_select):
    sums = X.reshape(2, 2, 8, 128).sum(1).reshape(16, 128)
    result = warned(summing(["parallel", "parallel"], in_scratch, by_select), X)
    np.testing.assert_array_equal(result.output, sums)
    (warning,) = result.warnings
    assert f"{'scratch' if in_scratch else 'out'} carries a sum or other state along" in warning
    assert "grid axis 1, which is parallel" in warning
    output = silent(summing(["parallel", "arbitrary"], in_scratch, by_select), X)
    np.testing.assert_array_equal(output, sums)


def test_a_semaphore_left_non_zero_draws_a_warning():
    def signalling(awaited):
        def body(x, out, ready):
            tl.semaphore_signal(ready, 3)
            tl.semaphore_wait(ready, awaited)
            out[...] = x[...]

        return lambda x: by_rows(body, x, tl.SemaphoreType.REGULAR)

    (warning,) = warned(signalling(1), X).warnings
    assert "body ends with the semaphore ready at 8, and a TPU needs it to be zero" in warning
    np.testing.assert_array_equal(silent(signalling(3), X), X)


@pytest.mark.parametrize("fuse", [False, True])
def test_an_output_that_serves_both_cores_as_scratch(fuse):
    def body(x, out, spare):
        spare[...] = x[...]
        out[...] = spare[...] + 1

    specs = dict(in_specs=[ROWS], out_specs=[ROWS, tl.BlockSpec((8, 128), lambda i: (0, 0))])
    call = tl.kernel(body, [X, X[:8]], grid=4, dimension_semantics=["parallel"], **specs)
    np.testing.assert_array_equal(silent(lambda x: call(x)[0], X, chip="v4", fuse=fuse), X + 1)
    with pytest.raises(tpusim.Error, match="there is a race with core 0"):
        tpusim.run(lambda x: call(x)[1] * 2, X, chip="v4", fuse=fuse)


def test_tune_refuses_a_grid_that_skips_blocks():
    def copying(x, *, steps):
        return by_rows(lambda x, out: out.__setitem__(..., x[...]), x, grid=steps)

    tuned = tpusim.tune(copying, X, space={"steps": [3, 4]})
    assert [trial.params["steps"] for trial in tuned.trials if not trial.error] == [4]
    assert "block (3, 0) of out is never written" in tuned.trials[-1].error
