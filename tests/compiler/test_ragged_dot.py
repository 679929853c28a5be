"""Ragged dots as graph ops: their values, their text, and what they read from HBM."""

import ml_dtypes
import numpy as np
import pytest

import tpusim
from tpusim import Shape
from tpusim.compiler.graph.tiling import ragged_tiles
from tpusim.importers.xla.ragged_dot import ragged_dot
from tpusim.ir import ops
from tpusim.ir.builder import emit
from tpusim.ir.evaluator import evaluate
from tpusim.ir.parser import parse_graph
from tpusim.numerics.formats import BF16, F32
from tpusim.runtime.compiled import forget_compiled
from tpusim.trace.tracer import Array


def whole_numbers(*shape, dtype=ml_dtypes.bfloat16):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def groups_of_rows(sizes, rows):
    groups = np.repeat(np.arange(len(sizes)), np.clip(sizes, 0, rows))[:rows]
    return np.pad(groups, (0, rows - len(groups)), constant_values=-1)[:, None] == range(len(sizes))


def expected(x, w, sizes):
    wide = x.astype(float), w.astype(float)
    return np.einsum("mg,mk,gkn->mn", groups_of_rows(sizes, len(x)), *wide, optimize=True)


def on_both_engines(program, *args, **options):
    fast, stepped = (tpusim.run(program, *args, engine=x, **options) for x in ("fast", "stepped"))
    assert fast.cycles == stepped.cycles and fast.output.tobytes() == stepped.output.tobytes()
    return fast.output


@pytest.fixture
def small_tiles(monkeypatch):
    """So that small arrays take several steps along every axis."""

    def choices(op, chip):
        return [ragged_tiles.Tiles(32, 128, 128, 16 if isinstance(op, ops.RaggedDot) else 32)]

    monkeypatch.setattr(ragged_tiles, "choices", choices)
    forget_compiled()
    yield
    forget_compiled()


SIZES = [[3, 0, 45, 22], [0, 0, 0, 0], [0, 9, -5, 1], [60, 2**31 - 1, 7, 2**31 - 1]]


@pytest.mark.parametrize(("chip", "transposed"), [("v5e", False), ("v4", True)])
def test_each_group_of_rows_meets_its_own_matrix(chip, transposed, small_tiles):
    x, w = whole_numbers(70, 200), whole_numbers(4, 200, 300)

    def program(x, w, sizes):
        return ragged_dot(x, w, sizes, transposed=transposed)

    for sizes in np.int32(SIZES):
        output = on_both_engines(program, x, w.mT.copy() if transposed else w, sizes, chip=chip)
        np.testing.assert_array_equal(output, expected(x, w, sizes))


@pytest.mark.slow
def test_a_transposed_dot_sums_over_each_group(small_tiles):
    a, b = whole_numbers(70, 130), whole_numbers(70, 200)

    def program(*arrays):
        return Array(emit(ops.RaggedTransposedDot(tuple(x.value for x in arrays), format=F32)))

    for sizes in np.int32(SIZES):
        sums = np.einsum(
            "mg,mk,mn->gkn", groups_of_rows(sizes, 70), a.astype(float), b.astype(float)
        )
        np.testing.assert_array_equal(on_both_engines(program, a, b, sizes, chip="v4"), sums)
    assert tpusim.validate(program, a, b, np.int32(SIZES[0])).ok


@pytest.mark.parametrize(
    ("rows", "weights", "block", "axis"),
    [
        (ml_dtypes.bfloat16, np.int8, None, 2),
        (ml_dtypes.bfloat16, ml_dtypes.float4_e2m1fn, 32, 2),
        (np.float32, ml_dtypes.int4, 128, 1),
        (np.int8, np.int8, None, 1),
        (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fn, 64, 2),
    ],
)
def test_narrow_operands_are_scaled_by_block(rows, weights, block, axis, small_tiles):
    x, w = whole_numbers(40, 160, dtype=rows), whole_numbers(3, 160, 136, dtype=weights)
    sizes, blocks = np.int32([19, 0, 18]), np.arange(160) // (block or 160)
    shapes = [(3, blocks[-1] + 1, 136), (40, blocks[-1] + 1)][: 1 + (rows == weights)]
    scales = [2 ** (whole_numbers(*shape, dtype=np.float32) // 3) for shape in shapes]

    def program(*arrays):
        operands = tuple(x.value for x in arrays)
        return Array(emit(ops.RaggedDot(operands, format=F32, contracting=axis, block=block)))

    args = x, w if axis == 1 else w.mT.copy(), sizes, *scales
    scaled = x.astype(float) * (scales[1][:, blocks] if scales[1:] else 1)
    right = expected(scaled, w.astype(float) * scales[0][:, blocks], sizes)
    np.testing.assert_array_equal(on_both_engines(program, *args), right)
    graph = parse_graph(str(tpusim.compile(program, *args).graph))
    np.testing.assert_array_equal(evaluate(graph, args)[0], right)


def test_validation_checks_a_ragged_dot():
    x, w = (np.random.default_rng(0).normal(size=s) for s in ((20, 48), (3, 48, 8)))
    assert tpusim.validate(lambda *a: ragged_dot(*a, BF16), x, w, np.int32([5, 0, 12])).ok


def test_only_the_matrices_of_groups_with_rows_are_read():
    x, w = Shape((4, 1024), "bf16"), Shape((16, 1024, 1024), "bf16")
    one, four = np.bincount([7] * 4, minlength=16), np.bincount([0, 1, 2, 15])
    for sizes, busy in ((one, 1), (four, 4), (Shape(16, "int32"), 4)):
        result = tpusim.run(ragged_dot, x, w, sizes)
        (row,) = result.ops
        assert row.hbm_bytes == pytest.approx(busy * 2 * 1024**2, rel=0.05)
        assert row.flops == 2 * 4 * 1024**2


def test_shapes_that_do_not_meet_are_named():
    with pytest.raises(tpusim.Error, match=r"\(groups, k, n\) and \(groups,\), not \(4, 8\)"):
        tpusim.run(ragged_dot, Shape((4, 8), "bf16"), Shape((2, 9, 8), "bf16"), Shape(2, "int32"))
