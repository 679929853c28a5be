"""Dots in the machine's order pass the check, and real bugs fail it."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

from tests.oracles import exact_dot
from tpusim.errors import Error
from tpusim.numerics.casts import cast
from tpusim.validator.dot_bounds import PRECISIONS, MxuModel
from tpusim.validator.verdict import check_outputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

f32 = np.float32
# Pairs of terms, 0 for the highest, in the order in which the machine adds their dots.
TERMS = {
    "default": [(0, 0)],
    "high": [(1, 0), (0, 1), (0, 0)],
    "highest": [(1, 1), (0, 2), (2, 0), (0, 1), (1, 0), (0, 0)],
}


def split(x):
    rest, terms = cast(x, f32), []
    for _ in range(3):
        terms.append(cast(cast(rest, bfloat16), f32))
        rest = np.where(np.isfinite(terms[-1]), rest - terms[-1], f32(0))
    return terms


def machine(a, b, precision="default", pass_rows=128):
    left, right = split(a), split(b)
    total = f32(0)
    for i, j in TERMS[precision]:
        x, y = left[i], right[j]
        if i or j:  # an infinity counts once, in the high terms
            x, y = (np.where(np.isfinite(term), term, f32(0)) for term in (x, y))
        total = total + exact_dot(x, y, pass_rows)
    return total


def check(output, *args, reference=np.matmul, precision="default", originals=None, **model):
    outputs = output if isinstance(output, tuple) else [output]
    mxu = MxuModel(**{"pass_rows": 128, "precision": PRECISIONS[precision]} | model)
    return check_outputs(outputs, reference, args, mxu, originals=originals)


def operands(dtype=f32, m=3, k=300, n=2):
    rng = np.random.default_rng(0)
    if dtype is np.int8:
        return rng.integers(-128, 128, (m, k), dtype), rng.integers(-128, 128, (k, n), dtype)
    return cast(rng.normal(size=(m, k)), dtype), cast(rng.normal(size=(k, n)), dtype)


@pytest.fixture(scope="module")
def long_dot():
    a, b = operands(bfloat16, k=1024)
    return a, b, machine(a, b)


@pytest.mark.parametrize("pass_rows", [8, 256])
@pytest.mark.parametrize(
    ("left", "right", "precision"),
    [
        *((dtype, dtype, "default") for dtype in (bfloat16, float8_e4m3fn, float8_e5m2)),
        *((f32, f32, precision) for precision in TERMS),
        (f32, bfloat16, "high"),
        (bfloat16, np.int8, "default"),
    ],
)
def test_the_machines_order_passes(left, right, precision, pass_rows):
    a, b = operands(left)[0], operands(right)[1]
    output = machine(a, b, precision, pass_rows)
    verdict = check(output, a, b, precision=precision, pass_rows=pass_rows)
    assert verdict.ok and verdict.unchecked == 0


@pytest.mark.parametrize("precision", TERMS)
@pytest.mark.parametrize("scale", [1e-38, 1e-22, 1, 1e18])
def test_cancellation_passes_at_any_scale(scale, precision):
    a, b = operands(k=40)
    a, b = np.hstack([a, a]) * f32(scale), np.vstack([b, -b]) * f32(max(scale, 1e-22))
    verdict = check(machine(a, b, precision), a, b, precision=precision)
    assert verdict.ok and verdict.unchecked == 0


ANY_FLOAT = (
    st.floats(width=32) | st.floats(-4, 4, width=32) | st.sampled_from([2.0**64, -(2.0**63)])
)


@settings(max_examples=400)
@given(
    arrays(f32, (2, 5), elements=ANY_FLOAT),
    arrays(f32, (5, 2), elements=ANY_FLOAT),
    st.sampled_from([f32, bfloat16, float8_e4m3fn, float8_e5m2]),
    st.sampled_from([f32, bfloat16, float8_e4m3fn, float8_e5m2]),
    st.sampled_from(list(TERMS)),
)
def test_any_values_are_within_their_bounds(a, b, dtype, out_dtype, precision):
    a, b = a.astype(dtype), b.astype(dtype)  # keeps bf16 subnormals
    output = cast(machine(a, b, precision, pass_rows=2), out_dtype)
    assert check(output, a, b, precision=precision, pass_rows=2).bound_used <= 1


def test_the_worst_case_nearly_uses_up_the_bound():
    a = np.array([[1] + [2.0**-24] * 127], bfloat16)  # every addition is a tie, and rounds down
    b = np.ones((128, 1), bfloat16)
    assert 0.9 < check(machine(a, b), a, b).bound_used <= 1


def test_the_bound_follows_the_depth_and_not_the_length():
    a, b = np.ones((1, 4096), bfloat16), np.ones((4096, 1), bfloat16)
    assert check(f32([[4096 * (1 + 190 * 2.0**-24)]]), a, b).ok
    assert not check(f32([[4096 * (1 + 200 * 2.0**-24)]]), a, b).ok


def test_a_dropped_term_fails(long_dot):
    a, b, output = long_dot
    assert check(output, a, b).ok
    output = output.copy()
    output[2, 1] = machine(a[2:, :-1], b[:-1, 1:])[0, 0]
    verdict = check(output, a, b)
    assert not verdict.ok and verdict.worst_index == (2, 1)
    assert verdict.max_abs_error == pytest.approx(abs(float(a[2, -1]) * float(b[-1, 1])), rel=1e-3)


def test_swapped_rows_fail(long_dot):
    a, b, output = long_dot
    assert not check(output[[1, 0, 2]], a, b).ok


def test_accumulating_in_bf16_fails(long_dot):
    a, b, _ = long_dot
    total = np.zeros((3, 2), bfloat16)
    for k in range(0, 1024, 128):
        total += (f32(a[:, k : k + 128]) @ f32(b[k : k + 128])).astype(bfloat16)
    assert not check(f32(total), a, b).ok
    assert not check(total, a, b).ok


def test_a_truncated_output_fails(long_dot):
    a, b, output = long_dot
    assert check(cast(output, bfloat16), a, b).max_ulp < 0.51
    assert not check((output.view(np.uint32) >> 16).astype(np.uint16).view(bfloat16), a, b).ok


@pytest.mark.parametrize(("ran", "checked_as"), [("default", "highest"), ("highest", "default")])
def test_the_wrong_precision_fails(ran, checked_as):
    a, b = operands()
    assert not check(machine(a, b, ran), a, b, precision=checked_as).ok


@pytest.mark.parametrize("stray", [np.nan, np.inf, -np.inf])
def test_a_stray_special_value_fails(long_dot, stray):
    a, b, output = long_dot
    output = output.copy()
    output[1, 0] = stray
    verdict = check(output, a, b)
    assert (verdict.ok, verdict.worst_index, verdict.max_abs_error) == (False, (1, 0), math.inf)
    assert json.loads(json.dumps(verdict.to_dict(), allow_nan=False))["max_abs_error"] is None


@pytest.mark.parametrize(
    ("row", "right", "wrongs"),
    [
        ([np.inf, 1], np.inf, [-np.inf, np.nan, 3e38]),
        ([np.inf, -np.inf], np.nan, [np.inf, 0]),
        ([np.nan, 1], np.nan, [np.inf, 1]),
        ([-3e38, -3e38], -np.inf, [np.inf, np.nan, -3.4e38]),
    ],
)
def test_special_values_must_match(row, right, wrongs):
    a, b = f32([row]), f32([[1], [1]])
    assert check(f32([[right]]), a, b).ok
    assert not any(check(f32([[wrong]]), a, b).ok for wrong in wrongs)


def test_a_partial_sum_that_overflows_has_no_bound_and_does_not_pass():
    a, b = f32([[3e38, 3e38, -3e38], [1, 2, 3]]), np.ones((3, 1), f32)
    output = machine(a, b)
    verdict = check(output, a, b)
    assert np.isinf(output[0, 0]) and not verdict.ok and verdict.unchecked == 1
    assert check(f32([[0], [6]]), a, b).unchecked == 1
    assert check(f32([[bfloat16(3e38)], [6]]), a, b).ok


def test_e4m3_overflows_to_nan_only_past_its_range():
    nan, one = np.full((1, 1), np.nan, float8_e4m3fn), f32([[1]])
    assert check(nan, f32([[480]]), one).ok
    assert not check(nan, f32([[448]]), one).ok


ODD_REFERENCES = {
    "float64": lambda a, b: a.astype(np.float64) @ b.astype(np.float64),
    "asarray": lambda a, b: np.asarray(a, np.float64) @ np.asarray(b, np.float64),
    "half tracked": lambda a, b: np.asarray(a, np.float64) @ b,
    "scalar type": lambda a, b: np.float32(a) @ np.float32(b),
    "keyword": lambda a, b: np.matmul(a, b, dtype=np.float64),
    "no rule": lambda a, b: np.linalg.multi_dot([a, b]),
    "lists": lambda a, b: np.array(a.tolist()) @ np.array(b.tolist()),
    "loops": lambda a, b: np.array([[float(row @ column) for column in b.T] for row in a]),
    "in place": lambda a, b: np.matmul(a, b, out=np.zeros((3, 2))),
}


@pytest.mark.parametrize("dtype", [f32, bfloat16, np.int8])
@pytest.mark.parametrize("name", ODD_REFERENCES)
def test_odd_references_still_tell_right_from_wrong(name, dtype):
    a, b = operands(dtype, k=150)
    output = np.int32(a) @ np.int32(b) if dtype is np.int8 else machine(a, b)
    options = {"reference": ODD_REFERENCES[name], "dot_inputs": (0, 1), "dot_length": 150}
    assert check(output, a, b, **options).ok
    output[0, 1] += 1 if dtype is np.int8 else 0.01
    assert not check(output, a, b, **options).ok


def test_a_constant_reference():
    a, b = np.ones((2, 4), f32), np.ones((4, 2), f32)
    assert check(a @ b, a, b, reference=lambda a, b: np.full((2, 2), 4)).ok
    assert not check(a @ b, a, b, reference=lambda a, b: np.zeros((2, 2))).ok


@pytest.mark.parametrize("wide", [np.int8, np.int64, np.float64])
def test_integers_are_exact(wide):
    a, b = np.full((2, 5000), 127, np.int8), np.full((5000, 2), -127, np.int8)
    output = np.full((2, 2), -127 * 127 * 5000, np.int32)

    def reference(a, b):
        return a.astype(wide) @ b.astype(wide)

    assert check(output, a, b, reference=reference).bound_used == 0
    output[1, 0] += 1
    verdict = check(output, a, b, reference=reference)
    assert (verdict.ok, verdict.worst_index, verdict.max_ulp) == (False, (1, 0), 1)


def test_integers_wrap():
    a, b = np.int32([[2**31 - 1, 2**31 - 3]]), np.int32([[2**31 - 5], [7]])
    assert check(a @ b, a, b).ok
    assert not check(a @ b + 1, a, b).ok
    a, b = operands(np.int8)
    assert check((np.int32(a) @ np.int32(b)).astype(np.int8), a, b).ok


def test_rounding_error_is_reported_apart():
    originals = np.array([[1 + 2.0**-10 + 2.0**-40]]), np.array([[2.0]])
    a, b = map(f32, originals)
    verdict = check(f32([[2]]), a, b)
    assert (verdict.max_abs_error, verdict.rounding_error) == (0, 2.0**-9)
    assert check(f32([[2]]), a, b, originals=originals).rounding_error == 2.0**-9 + 2.0**-39
    assert check(a @ b, a, b, precision="high").rounding_error == 0


def test_the_reference_runs_once_when_nothing_rounds(long_dot):
    a, b, output = long_dot
    calls = []
    check(output, a, b, reference=lambda a, b: calls.append(1) or a @ b, originals=(a.copy(), b))
    assert calls == [1]


def test_the_worst_of_several_large_outputs_is_found():
    x = np.ones((300, 200), f32)
    wrong = x.copy()
    wrong[299, 7] += 2.0**-22
    verdict = check((x > 0, wrong), x, reference=lambda x: (x > 0, x))
    assert (verdict.worst_output, verdict.worst_index, verdict.max_ulp) == (1, (299, 7), 2)
    assert not verdict.ok


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda a, b: (a @ b).T, r"shape \(2, 3\) in the reference and \(3, 2\)"),
        (lambda a, b: (a @ b, a), r"2 output\(s\) and the program 1"),
        (lambda a, b: b @ b, "the reference raised ValueError"),
        (lambda a: a, "the reference raised TypeError"),
        (lambda a, b: None, "the reference returned NoneType"),
    ],
)
def test_a_bad_reference_is_a_clear_error(reference, message):
    with pytest.raises(Error, match=message):
        check(np.zeros((3, 2), f32), *operands(), reference=reference)


def test_the_high_terms_may_overflow_alone():
    a = f32([[2.0**64 * (1 - 2.0**-10)]])
    output = machine(a, a, "high")
    assert np.isinf(output[0, 0]) and check(output, a, a, precision="high").unchecked == 1
