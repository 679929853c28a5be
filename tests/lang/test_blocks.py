"""What the pipeline keeps, fetches and writes back, against a model of Pallas' rules."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tpusim
from tests.strategies import assert_engines_agree
from tpusim import lang as tl
from tpusim.validator.float64_interpreter import Float64Interpreter

X = np.arange(32 * 128, dtype=np.float32).reshape(32, 128)
IN_HBM, IN_SMEM = tl.BlockSpec(memory_space=tl.HBM), tl.BlockSpec(memory_space=tl.SMEM)
ROWS = tl.BlockSpec((8, 128), lambda i, *_: (i, 0))


def walk(x, out, places, steps, *, depth, by_element, revisit):
    """Step `i` adds 1 to its block of `x`, and then stores that block in `out`, or adds it."""

    def body(places_ref, x_ref, _, out_ref):
        before = x_ref[0, 0]
        x_ref[...] += 1
        block = x_ref[...] * (x_ref[0, 0] - before)
        out_ref[...] = out_ref[...] + block if revisit else block

    fetched, written = tl.Buffered(depth), tl.Buffered(min(depth, 2), revisit=revisit)
    shape = (tl.Element(8) if by_element else 8, 128)
    return tl.kernel(
        body,
        out,
        grid=steps,
        num_scalar_prefetch=1,
        in_specs=[
            tl.BlockSpec((8, 128), lambda i, at: (at[i, 0], 0), pipeline_mode=fetched),
            IN_HBM,
        ],
        out_specs=tl.BlockSpec(shape, lambda i, at: (at[i, 1], 0), pipeline_mode=written),
        input_output_aliases={2: 0},
    )(places, x, out)


@settings(max_examples=25)
@given(st.data(), st.integers(1, 3), st.booleans(), st.booleans())
def test_blocks_may_come_in_any_order(data, depth, by_element, revisit):
    starts = st.integers(-7, 31) if by_element else st.integers(0, 3)
    places = np.array(data.draw(st.lists(st.tuples(st.integers(0, 3), starts), min_size=6))[:6])
    steps, x, padded = data.draw(st.integers(0, 6)), X.copy(), np.pad(-X, ((8, 8), (0, 0)))
    for step, (source, target) in enumerate(places[:steps]):
        if not step or source != places[step - 1, 0]:
            block = X[8 * source :][:8]
        block, rows = block + 1, padded[8 + target * (1 if by_element else 8) :][:8]
        rows[...] = rows + block if revisit else block

    def program(*arrays):
        return walk(*arrays, depth=depth, by_element=by_element, revisit=revisit)

    result = assert_engines_agree(program, x, -X, places, steps)
    np.testing.assert_array_equal(result.output, padded[8:-8])
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize(("chip", "counts"), [("v5e", [1, 2, 3, 4]), ("v4", [1, 2, 1, 2])])
def test_a_written_input_lasts_across_a_cores_parallel_steps(chip, counts, monkeypatch):
    def body(count_ref, x_ref, out_ref):
        count_ref[0] += 1
        old = x_ref[...]
        x_ref[...] = old + 1
        tl.when(count_ref[0] > 0)(lambda: out_ref.__setitem__(..., old + 10 * count_ref[0]))

    monkeypatch.setenv("TPUSIM_THREADS", "4")
    options = dict(num_scalar_prefetch=1, out_specs=ROWS, dimension_semantics=["parallel"])
    kernel = tl.kernel(body, X, grid=4, **options)
    found = assert_engines_agree(kernel, np.zeros(1, np.int32), X[:8], chip=chip).output
    np.testing.assert_array_equal(found, np.concatenate([X[:8] + 11 * n - 1 for n in counts]))


def test_an_index_map_that_reads_what_the_body_writes_draws_a_warning():
    def body(at_ref, out_ref):
        at_ref[0], out_ref[...] = 0, 1

    spec = tl.BlockSpec(None, lambda at: (at[0], 0))
    with pytest.warns(tpusim.PortabilityWarning, match="out_ref reads at_ref, which the body"):
        tpusim.run(tl.kernel(body, X, num_scalar_prefetch=1, out_specs=spec), np.zeros(1, np.int32))


def test_hbm_that_a_kernel_writes_for_itself():
    def body(x_hbm, out_ref, spare_hbm):
        tl.sync_copy(x_hbm.at[:16], spare_hbm.at[:16])
        tl.sync_copy(x_hbm.at[16:], x_hbm.at[:16])
        tl.sync_copy(spare_hbm.at[:16], x_hbm.at[16:])
        tl.sync_copy(x_hbm, out_ref)

    def program(x):
        scratch = [tl.HBM(x.shape, x.dtype)]
        return tl.kernel(body, x, in_specs=[IN_HBM], scratch_shapes=scratch)(x), x + 0.5

    x = X.copy()
    swapped, unchanged = assert_engines_agree(program, x).output
    np.testing.assert_array_equal(swapped, np.roll(X, 16, axis=0))
    np.testing.assert_array_equal(unchanged, X + 0.5)
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("engine", ["fast", "stepped"])
def test_a_kernel_may_have_no_outputs(engine, capsys):
    kernel = tl.kernel(lambda: tl.debug_print("step", tl.program_id(0)), [], grid=2)
    assert tpusim.run(kernel, engine=engine).cycles > 0
    assert capsys.readouterr().out == "step 0\nstep 1\n"


def test_blocks_that_count_elements_overhang_every_edge_on_two_cores():
    def body(out_ref):
        out_ref[...] = 1000 * tl.program_id(0) + tl.iota((16, 256), 1)

    spec = tl.BlockSpec((tl.Element(16), tl.Element(256)), lambda i: (16 * i - 3, -100))
    out, options = tpusim.Shape((27, 150), "int32"), dict(dimension_semantics=["parallel"])
    found = assert_engines_agree(tl.kernel(body, out, grid=2, out_specs=spec, **options), chip="v4")
    expected = 1000 * (np.arange(32)[:, None] // 16) + np.arange(256)
    np.testing.assert_array_equal(found.output, expected[3:30, 100:250])


@pytest.mark.parametrize("by_element", [False, True])
def test_validate_and_the_debugger_follow_revisits_and_written_inputs(by_element):
    def program(*arrays):
        return walk(*arrays, depth=2, by_element=by_element, revisit=True)

    arrays = X, -X, np.array([[0, 1], [0, 2], [3, 1], [3, 3]], np.int32), np.int32(3)
    result = tpusim.run(program, *arrays)
    interpreter = Float64Interpreter(tpusim.compile(program, *arrays)._region, arrays, 1, 1)
    np.testing.assert_array_equal(interpreter.run()[0], result.output)
    for cycle in range(result.cycles // 4, result.cycles, result.cycles // 4):
        debugger = tpusim.debug(program, *arrays).seek(cycle).step(result.cycles)
        np.testing.assert_array_equal(debugger.result.output, result.output)
