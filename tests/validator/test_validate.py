"""`tpusim.validate` from end to end: real bugs fail it, and its counts name where they arise."""

import json
import linecache
import math
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import tpusim
from tpusim import Error, Shape, kernels
from tpusim import lang as tl
from tpusim.validator.error_metrics import distribution

f32 = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, f32)


def counts(verdict):
    return verdict.overflows.count, verdict.underflows.count, verdict.nans.count


def by_blocks(function, x, **options):
    """Validate `function` on each block of 8 rows."""

    def body(x_ref, out_ref):
        out_ref[...] = function(x_ref[...]).astype(f32)

    spec = tl.BlockSpec((8, 128), lambda i: (i, 0))
    grid = dict(grid=(tl.cdiv(len(x), 8),), dimension_semantics=["parallel"])
    kernel = tl.kernel(body, Shape(x.shape, f32), in_specs=[spec], out_specs=spec, **grid)
    return tpusim.validate(kernel, x, reference=function, **options)


def dot_kernel(dropped=-1, swapped=(0, 0)):
    def body(a_ref, b_ref, out_ref):
        a = np.where(tl.iota((16, 1024), 1) == dropped, 0, a_ref[...])
        out_ref[...] = (a @ b_ref[...]).astype(f32)
        first, second = (slice(row, row + 1) for row in swapped)
        out_ref[first], out_ref[second] = out_ref[second], out_ref[first]

    return tl.kernel(body, Shape((16, 128), f32))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "e4m3", "int8"])
def test_a_dropped_term_and_swapped_rows_fail(dtype):
    a, b = (tpusim.cast(20 * x, dtype) for x in (normal(16, 1024), normal(1024, 128, seed=1)))
    check = partial(tpusim.validate, reference=np.matmul)
    assert check(dot_kernel(), a, b).ok
    assert not check(dot_kernel(dropped=777), a, b).ok
    swapped = check(dot_kernel(swapped=(3, 4)), a, b)
    assert not swapped.ok
    assert swapped.worst_index[0] in (3, 4)


def test_the_histogram_holds_each_error_in_its_bin():
    x = np.ones((8, 128), f32)
    ulps = np.zeros(x.size, np.int32)
    ulps[:200], ulps[200:220], ulps[220:222] = 1, 3, 1024
    wrong = (x.view(np.int32) + ulps.reshape(x.shape)).view(f32)
    wrong[7, 7] = np.nan

    def body(x_ref, wrong_ref, out_ref):
        out_ref[...] = wrong_ref[...]

    found = tpusim.validate(tl.kernel(body, x), x, wrong, reference=lambda x, _: x).ulps
    assert found.histogram == {0: 801, 1: 200, 4: 20, 1024: 2, math.inf: 1}
    assert found.percentiles == {50: 0, 90: 1, 99: 3, 99.9: 1024, 100: math.inf}


@pytest.mark.parametrize("size", [1, 7, 1001])
def test_percentiles_are_numpys(size):
    ulps = np.abs(normal(size)).astype(np.float64)
    for percent, value in distribution(ulps.copy()).percentiles.items():
        assert value == np.percentile(ulps, percent, method="inverted_cdf")


@pytest.mark.parametrize("chip", ["v5e", "v4"])
def test_each_kind_is_counted_once_where_it_arises(chip):
    def function(x):
        grown = np.exp(x)
        ratio = grown / (grown + 1)
        return ratio * 2

    x = np.ones((30, 128), f32)  # the last block has poison
    x[9, :3], x[25, 0], x[17, :5] = 100, 100, -200
    verdict = by_blocks(function, x, chip=chip)
    assert counts(verdict) == (4, 5, 4)
    for tally, op, code, step in (
        (verdict.overflows, "exp", "grown =", 1),
        (verdict.underflows, "exp", "grown =", 2),
        (verdict.nans, "divide", "ratio =", 1),
    ):
        name, line = tally.first.source.split(":")
        assert (tally.first.op, tally.first.grid_step, name) == (op, (step,), "test_validate.py")
        assert code in linecache.getline(__file__, int(line))


def add_sum_of_maxima(x):
    return x + (x.max(1, keepdims=True) + 0 * x).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("function", "value", "expected", "op"),
    [
        (lambda x: x.astype(float8_e4m3fn), 500, (1, 0, 1), "cast to e4m3"),
        (lambda x: x.astype(bfloat16), 1e-40, (0, 1, 0), "cast to bf16"),
        (lambda x: x.astype(np.int8), 200, (1, 0, 0), "cast to int8"),
        (lambda x: x.astype(np.int32), 3e9, (1, 0, 0), "cast to int"),
        (lambda x: x.astype(np.int32) * 65536, 65536, (1, 0, 0), "multiply"),
        (lambda x: x * x, 1e-30, (0, 1, 0), "multiply"),
        (lambda x: x * x, 0, (0, 0, 0), None),
        (lambda x: 1 / x, 0, (1, 0, 0), "divide"),
        (np.sqrt, -1, (0, 0, 1), "sqrt"),
        (add_sum_of_maxima, 1e37, (1, 0, 0), "sum"),
        (lambda x: np.exp(x + np.where(x > 1, -np.inf, 0)), 2, (0, 0, 0), None),
        (lambda x: np.exp(np.where(x > 1, -1e30, x)), 2, (0, 0, 0), None),
    ],
)
def test_what_counts(function, value, expected, op):
    x = np.ones((8, 128), f32)
    x[2, 3] = value
    verdict = by_blocks(function, x)
    assert counts(verdict) == expected
    first = verdict.overflows.first or verdict.underflows.first or verdict.nans.first
    assert (first and first.op) == op


def test_poison_is_not_counted():
    verdict = by_blocks(lambda x: x.astype(np.int32) * 2**30 * 4, np.ones((9, 128), f32))
    assert counts(verdict) == (9 * 128, 0, 0)


@pytest.mark.parametrize("precision", ["default", "high", "highest"])
def test_dots_count_their_results_and_not_their_low_terms(precision):
    a, b = 1 + np.abs(normal(8, 128)), 1 + np.abs(normal(128, 128, seed=1))
    check = partial(tpusim.validate, kernels.matmul, precision=precision)
    for scale, expected in ((1e20, (1024, 0, 0)), (1e-25, (0, 1024, 0))):
        verdict = check(a * f32(scale), b * f32(scale))
        assert counts(verdict) == expected
        assert (verdict.overflows.first or verdict.underflows.first).op == "dot"
    a[0, 0] = np.inf
    assert counts(check(a, b)) == (1, 0, 0)


def test_masked_ragged_attention_is_clean():
    q, k, v = (normal(1, 1, 150, 32, seed=seed) for seed in range(3))
    verdict = tpusim.validate(partial(kernels.flash_attention, causal=True, bk=128), q, k, v)
    assert counts(verdict) == (0, 0, 0)


def test_cores_that_signal_are_followed():
    a, b = np.ones((256, 128), bfloat16), np.ones((128, 128), bfloat16)
    a[200, 0], b[0, :7] = 1e30, 1e30
    verdict = tpusim.validate(kernels.cmem_pipeline, a, b, np.ones_like(b), chip="v4")
    assert counts(verdict) == (7, 0, 0)


def test_inputs_and_their_casts_are_named():
    a, b = np.ones((8, 128)), np.ones((128, 128))
    a[0, :2], b[0, :3], b[1, 0] = np.nan, 1000, 1e-9
    narrow = [tpusim.cast(x, "e4m3") for x in (a, b)]
    verdict = tpusim.validate(kernels.matmul, *narrow, originals=(a, b))
    a[...] = narrow[0][...] = 0  # the counts are those of the arrays as they were
    assert counts(verdict) == (3, 1, 5)
    assert verdict.nans.first.op == "input 1, as it was given"
    assert verdict.overflows.first.op == "the cast of input 2 to e4m3"
    with pytest.raises(Error, match="one array for each input"):
        tpusim.validate(kernels.matmul, *narrow, originals=(a,))


def test_counting_prints_nothing_and_reports_escape_names(capsys):
    def body(x_ref, out_ref):
        tl.debug_print("hello")
        out_ref[...] = np.exp(x_ref[...])

    x = np.full((8, 128), 100, f32)
    verdict = tpusim.validate(tl.kernel(body, x, name="<b>"), x, reference=np.exp)
    assert json.loads(json.dumps(verdict.to_dict(), allow_nan=False))["overflows"]["count"] == 1024
    assert capsys.readouterr().out == "hello\n"
    assert "1,024; the first is from exp at test_validate.py" in str(verdict)
    assert "&lt;b&gt;" in verdict._repr_html_()
    assert "<b>" not in verdict._repr_html_()
