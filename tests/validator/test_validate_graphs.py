import numpy as np
import pytest

import tpusim
from tests.graphs import normal
from tpusim import nn
from tpusim.ir import ops

X, W = normal(32, 200), normal(200, 200) / 14


def model(x, w):
    for _ in range(3):
        x = nn.layer_norm(x + nn.gelu(x @ w))
    return x


def test_a_graph_is_its_own_reference_with_the_rounding_of_operands_apart():
    rough, fine = (tpusim.validate(model, X, W, precision=p) for p in ("default", "highest"))
    assert (rough.ok, fine.ok, rough.unchecked) == (True, True, 0)
    exact = model(X.astype(float), W.astype(float))
    assert fine.max_abs_error == pytest.approx(abs(fine.result.output - exact).max(), abs=1e-6)
    assert fine.rounding_error < 1e-5 < 1e-3 < rough.rounding_error


@pytest.mark.parametrize("name", ["dot_general", "tanh", "reduce"])
def test_one_op_that_is_slightly_off_is_named(monkeypatch, name):
    right = ops.DEFINITIONS[name].evaluate
    monkeypatch.setattr(ops.DEFINITIONS[name], "evaluate", lambda *args: right(*args) * 1.001)
    check = tpusim.validate(model, X, W)
    assert not check.ok
    assert check.worst_op.startswith(f"{name} at test_validate_graphs.py:")


def test_formats_are_compared_against_the_graph():
    rows = tpusim.compare_dtypes(lambda x, w: x @ w, X, W, dtypes=["bf16", "int8"]).rows
    assert rows["bf16"].snr_db > rows["int8 scaled"].snr_db > 30


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_a_narrow_float_that_becomes_an_integer_is_truncated_in_the_reference_too(dtype):
    x = tpusim.cast(np.array([1.5, -2.75, 300]), dtype)
    check = tpusim.validate(lambda x: x.astype(np.int8), x)
    assert check.ok
    assert check.result.output[:2].tolist() == [1, -2]


def test_the_bits_of_an_integer_can_be_read_as_a_float():
    bits = X.view(np.int32)
    check = tpusim.validate(lambda bits: bits.view(np.float32), bits)
    assert (check.ok, check.max_abs_error) == (True, 0)


def test_a_loop_that_only_rounding_ends_is_validated():
    def thirds(step):
        return nn.while_loop(lambda total: total != 1, lambda total: total + step, step * 0)

    check = tpusim.validate(thirds, np.float32(1 / 3))
    assert (check.ok, check.result.output) == (True, 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[np.inf, 1], [np.nan]])
def test_infinities_and_nans_raise_no_warning(values):
    assert tpusim.validate(lambda x: x + 1, np.array(values, np.float32)).rounding_error == 0


@pytest.mark.parametrize("dtype", ["f32", "bf16", "int32"])
def test_any_number_but_zero_is_true_in_the_reference(dtype):
    check = tpusim.validate(lambda x: x.astype(bool), tpusim.cast(np.array([-3, 0, 256]), dtype))
    assert (check.ok, check.result.output.tolist()) == (True, [True, False, True])


def test_a_references_results_are_matched_by_key_at_any_depth():
    def program(x):
        return [x, {"a": x * 2, "b": x + 1}]

    assert tpusim.validate(program, X, reference=lambda x: [x, {"b": x + 1, "a": x * 2}]).ok
    assert not tpusim.validate(program, X, reference=lambda x: [x, {"b": x * 2, "a": x + 1}]).ok
    with pytest.raises(tpusim.Error, match=r"its keys are \['a', 'c'\]"):
        tpusim.validate(program, X, reference=lambda x: [x, {"a": x * 2, "c": x + 1}])


def test_a_reference_is_given_the_dicts_that_jax_sorts():
    pytest.importorskip("jax")

    def gap(pair):
        return {"z": pair["b"] - pair["a"], "c": pair["a"] * 2}

    assert tpusim.validate(tpusim.from_jax(gap), {"b": X, "a": X * 3}, reference=gap).ok


def test_empty_results_are_validated():
    check = tpusim.validate(lambda x: (x[:0], x * 3), X)
    assert check.ok and "passed" in str(tpusim.validate(lambda x: x[:0], X))
    wrong = tpusim.validate(lambda x: (x[:0], x * 3), X, reference=lambda x: (x[:0], x * 3.1))
    assert (wrong.ok, wrong.worst_output) == (False, 1)


def test_a_scatter_in_bf16_may_round_after_each_update():
    table, rows = (tpusim.cast(x, "bf16") for x in (W[:2], X))
    assert tpusim.validate(nn.scatter_add, table, np.arange(32) % 2, rows).ok
