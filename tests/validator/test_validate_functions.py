"""A graph is checked against the function that it came from, and each op against its error."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tpusim
from tests.graphs import normal
from tpusim import nn
from tpusim.numerics import alu
from tpusim.trace.promotion import elementwise
from tpusim.trace.rule_table import RULES
from tpusim.validator.numpy_bounds import UFUNC_ULPS

X, W = normal(32, 200), normal(200, 200) / 14


def mlp(x, w, tanh=np.tanh):
    for _ in range(4):
        x = tanh(x @ w).astype(x.dtype)
    return x


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_fault_in_a_rule_of_the_tracer_fails(monkeypatch, dtype):
    args = [tpusim.cast(x, dtype) for x in (X, W)]
    assert tpusim.validate(mlp, *args).end_to_end == "the function, run by NumPy, agrees"
    monkeypatch.setitem(RULES, "tanh", lambda x: elementwise("tanh", x * 1.001))
    check = tpusim.validate(mlp, *args)
    assert not check.ok
    assert "differs from the function, run by NumPy" in " ".join(str(check).split())


@pytest.mark.parametrize(("dtype", "factor"), [("f32", 1.001), ("bf16", 1.01)])
def test_a_fault_in_a_rule_of_the_importer_fails(monkeypatch, dtype, factor):
    jnp = pytest.importorskip("jax.numpy")
    program = tpusim.from_jax(lambda x, w: mlp(x, w, jnp.tanh))
    from tpusim.importers.jaxpr.rule_table import RULES

    args = [tpusim.cast(x, dtype) for x in (X, W)]
    check = tpusim.validate(program, *args)
    assert (check.ok, check.end_to_end) == (True, "the function, run by JAX, agrees")
    wrong = RULES["tanh"]._replace(function=lambda x, **_: np.tanh(x) * factor)
    monkeypatch.setitem(RULES, "tanh", wrong)
    assert not tpusim.validate(program, *args).ok


def test_a_cast_that_the_function_does_not_have_fails(monkeypatch):
    assert tpusim.validate(lambda x: np.tanh(x.astype(bfloat16)).astype(np.float32) * 2, X).ok
    monkeypatch.setitem(
        RULES, "tanh", lambda x: elementwise("tanh", x.astype(bfloat16)).astype(x.dtype)
    )
    assert "rounds more coarsely" in tpusim.validate(lambda x: np.tanh(x) * 2, X).problem


def test_constants_that_jax_has_rounded_pass_and_one_per_cent_does_not():
    jax = pytest.importorskip("jax")

    def reference(x):
        return nn.gelu(x.astype(np.float32)) * 0.3

    def check(scale):
        program = tpusim.from_jax(lambda x: jax.nn.gelu(x) * 0.3 * scale)
        return tpusim.validate(program, X.astype(bfloat16), reference=reference)

    assert check(1).ok and not check(1.01).ok


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_a_function_that_treats_numpys_arrays_apart_fails(dtype):
    def decay(x):
        return x * 0.99 if isinstance(x, np.ndarray) else x + 0

    x = X.astype(dtype)
    assert "differs from the function" in tpusim.validate(decay, x).problem
    assert tpusim.validate(lambda x: x * 0.99, x, reference=decay).ok


def test_the_function_gets_copies():
    def clear(x):
        x[0] = 0
        return x * 2

    x = X.copy()
    assert tpusim.validate(clear, x).ok
    np.testing.assert_array_equal(x, X)


@pytest.mark.filterwarnings("ignore")
def test_an_index_that_numpy_refuses_fails():
    check = tpusim.validate(lambda x, ids: x[ids], X, np.int32([1, 32]))
    assert not check.ok
    assert "raised IndexError: index 32 is out of bounds" in check.problem


def test_a_function_that_only_the_tracer_can_run_is_said_not_to_be_compared(tmp_path):
    check = tpusim.validate(lambda x: x * len(x.type.shape), X)
    assert check.ok
    assert check.end_to_end.startswith("not compared: the function, run by NumPy, raised Attrib")
    (tmp_path / "f.graph").write_text(tpusim.compile(np.tanh, X).graph)
    assert "not compared" in str(tpusim.validate(tpusim.load(tmp_path / "f.graph"), X))


CASTS = ("copy", "to_int", "to_uint32")
FLOAT_FUNCTIONS = [x for x in alu.FUNCTIONS if x.on_floats and x.name not in CASTS]


@pytest.mark.parametrize("entry", FLOAT_FUNCTIONS, ids=repr)
def test_each_function_of_the_alu_has_its_own_error(entry):
    function = getattr(nn, entry.name, None) or getattr(np, entry.name)
    check = tpusim.validate(function, *[10 * abs(X[:2]), X[2:4]][: entry.arity])
    assert UFUNC_ULPS[entry.name] == entry.ulps
    assert check.ok and check.max_ulp <= entry.ulps and not check.unchecked
    # The bound is that error, and so neither zero nor wide.
    assert check.bound_used > 0.2 if entry.ulps else check.bound_used == 0


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(
    ("program", "reference"),
    [
        (lambda x: np.sin(10 * x), None),
        (lambda x: np.sin(10 * x), lambda x: np.sin(10 * x)),
        (lambda x: np.cos(1000.1 * x), lambda x: np.cos(1000.1 * np.asarray(x))),
        (lambda x: x * (1 / 3), lambda x: x / 3),
        (lambda x: x * (0.5 + 0.5 * np.tanh(x / 2)), lambda x: x / (1 + np.exp(-x))),
    ],
)
def test_right_formulas_pass(program, reference, dtype):
    assert tpusim.validate(program, (3 * X).astype(dtype), reference=reference).ok


def test_an_unstable_formula_fails_though_it_is_right_in_float64():
    def variance(x):
        return (x * x).mean(1) - x.mean(1) ** 2

    assert tpusim.validate(variance, X + 1, reference=lambda x: x.var(1)).ok
    check = tpusim.validate(variance, X + 1000, reference=lambda x: x.var(1))
    assert "loses more than rounding should" in check.problem


def test_elements_with_no_bound_do_not_pass_for_that():
    def reference(x):
        return 1 / (x * 3 - 1)

    x = np.float32([1 / 3, 0.5])
    assert not tpusim.validate(lambda x: (x > 0.4) * 2.0, x, reference=reference).ok


def test_the_verdict_says_what_to_expect_of_silicon():
    def program(x):
        return np.tanh(x) / abs(x) ** x

    check = tpusim.validate(program, X)
    assert check.silicon_ulps == {"f32.power": None, "f32.reciprocal": 198, "f32.tanh": 1365.5}
    assert "f32.tanh 1,365.5" in str(check)
    assert "not known for f32.power" in " ".join(str(check).split())
    assert tpusim.validate(program, X, chip="v6e").silicon_ulps["f32.tanh"] == 1.5
    assert "silicon" not in str(tpusim.validate(np.negative, X))


def test_outputs_that_are_all_nan_are_called_so():
    text = " ".join(str(tpusim.validate(lambda x: x * 3 + np.nan, X)).split())
    assert "every element is NaN or infinite" in text and "largest error" not in text
