"""Each attribute is read, known to be a hint, or refused, and no type is changed silently."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tpusim.importers.stablehlo import attribute_names, mlir_bindings, rule_table

X = np.float32([[3, 1, 2], [4, 6, 5]])
EXPORTED = (Path(__file__).parent / "samples" / "two_platforms.jaxexport").read_bytes()


def module(operation, takes="2x3xf32", gives="tensor<3x2xf32>", results="%y"):
    return f"""func.func @main(%x: tensor<{takes}>) -> ({gives}) {{
      {results} = {operation}
      return {results} : {gives}
    }}"""


def transposing(attributes):
    types = "(tensor<2x3xf32>) -> tensor<3x2xf32>"
    return module(f"stablehlo.transpose %x, dims = [1, 0] {{{attributes}}} : {types}")


@pytest.mark.parametrize(
    "hint",
    [
        'result_layout = dense<[0, 1]> : tensor<2xindex>, xla_shape = "f32[3,2]{0,1}"',
        'mhlo.sharding = "{replicated}", mhlo.frontend_attributes = {_xla_compute_type = "host"}',
        "sdy.sharding_rule = #sdy.op_sharding_rule<([i, j])->([j, i]) {i=2, j=3}>",
        "vendor.scale = dense<1.0> : tensor<2xf64>, _xla_hint = unit",
    ],
)
def test_a_hint_loads_whatever_its_type(loaded, evaluator, hint):
    assert np.array_equal(evaluator(loaded(transposing(hint)), X)[0], X.T)


def test_an_unknown_attribute_is_refused_with_its_line(loaded):
    with pytest.raises(tpusim.Error, match=r"model.mlir:2: the attribute 'conjugate' of transpose"):
        loaded(transposing("conjugate = true"))


def test_every_attribute_that_a_supported_operation_defines_is_known():
    defined = {
        name: re.findall(r'attributes\["(\w+)"\]', inspect.getsource(op.__init__))
        for dialect in (mlir_bindings.stablehlo, mlir_bindings.chlo)
        for title, op in vars(dialect).items()
        if title.endswith("Op")
        and (name := op.OPERATION_NAME.removeprefix("stablehlo.")) in rule_table.RULES
    }
    assert "window_reversal" in defined["convolution"]
    for name, attributes in defined.items():
        attribute_names.names_to_read(name, attributes)


def test_the_manual_lists_the_supported_operations():
    page = (Path(__file__).parents[3] / "docs" / "importing.md").read_text("utf-8")
    table = page.partition("### Operations")[2].partition("\n## ")[0]
    listed = set(re.findall(r"`(\S+\w)`", table))
    assert listed == {name.removeprefix("chlo.") for name in rule_table.RULES}


@pytest.mark.parametrize(("largest", "values"), [("true", [3, 2]), ("false", [1, 2])])
def test_top_k_may_ask_for_the_least(loaded, evaluator, largest, values):
    gives = "tensor<2x2xf32>, tensor<2x2xi32>"
    call = f"""stablehlo.custom_call @mhlo.topk(%x)
        {{mhlo.attributes = {{k = 2, largest = {largest}}}}} : (tensor<2x3xf32>) -> ({gives})"""
    found, places = evaluator(loaded(module(call, gives=gives, results="%y, %at")), X)
    assert found[0].tolist() == X[0, places[0]].tolist() == values


@pytest.mark.parametrize("value", ["(1.0, 2.0)", "[(1.0, 2.0), (0.0, 1.0)]"])
def test_a_complex_constant_is_named_with_its_line(loaded, value):
    text = module(
        "stablehlo.real %c : (tensor<2xcomplex<f32>>) -> tensor<2xf32>", gives="tensor<2xf32>"
    )
    constant = f"%c = stablehlo.constant dense<{value}> : tensor<2xcomplex<f32>>"
    with pytest.raises(tpusim.Error, match=r"model.mlir:2: the type complex<f32> is not supported"):
        loaded(text.replace("\n", f"\n{constant}\n", 1))


@pytest.mark.filterwarnings("error")
def test_i64_warns_where_it_may_outgrow_32_bits(loaded):
    def of_i64(name):
        return module(f"stablehlo.{name} %x, %x : tensor<2xi64>", "2xi64", "tensor<2xi64>")

    loaded(of_i64("maximum"))
    with pytest.warns(UserWarning, match=r"model.mlir:2: this computes in i64.*cast to i32"):
        loaded(of_i64("multiply"))
    with pytest.warns(UserWarning, match="this computes in i64"):  # −2³¹ has no opposite in i32
        loaded(module("stablehlo.negate %x : tensor<2xi64>", "2xi64", "tensor<2xi64>"))


def test_a_file_of_jax_export_takes_its_functions_arguments(loaded, evaluator):
    """The sample is `f(x, unused, w)`, for cpu and tpu: `-(x @ w)` on a TPU, else `abs(x @ w)`."""
    program = loaded(EXPORTED)
    assert str(program.input_types) == "(f32[4,8], bf16[3], f32[8,2])"
    arrays = [np.ones(kind.shape, kind.dtype) for kind in program.input_types]
    assert np.array_equal(evaluator(program, *arrays)[0], np.full((4, 2), -8))


def test_a_truncated_file_of_jax_export_is_refused(loaded):
    with pytest.raises(tpusim.Error, match=r"model.mlir: cannot read it as a file of jax.export"):
        loaded(EXPORTED[:-300])
