import pytest

import tpusim
from tests.graphs import normal
from tpusim import nn
from tpusim.ir import meanings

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
    right = meanings.MEANINGS[name]
    monkeypatch.setitem(meanings.MEANINGS, name, lambda *xs, **named: right(*xs, **named) * 1.001)
    check = tpusim.validate(model, X, W)
    assert not check.ok
    assert check.worst_op.startswith(f"{name} at test_validate_graphs.py:")


def test_formats_are_compared_against_the_graph():
    rows = tpusim.compare_dtypes(lambda x, w: x @ w, X, W, dtypes=["bf16", "int8"]).rows
    assert rows["bf16"].snr_db > rows["int8 scaled"].snr_db > 30
