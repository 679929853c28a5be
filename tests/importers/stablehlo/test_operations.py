"""Operations, and forms of them, that JAX seldom or never writes."""

import jax
import numpy as np
import pytest

from tests.importers.jax_reference import run_by_jax
from tpusim.errors import CheckFailed, Error

X = np.float32([[1, -2, 3], [4, 5, -6]])


def main(parameters, results, body):
    return f"func.func @main({parameters}) -> ({results}) {{\n{body}\n}}"


def test_tuples_and_a_token_that_passes_through_a_loop(loaded, runner):
    text = """
    !pair = tuple<tensor<i32>, tensor<2x3xf32>>
    func.func @main(%pair: !pair, %token: !stablehlo.token) -> (!pair, !stablehlo.token) {
      %one = stablehlo.constant dense<1> : tensor<i32>
      %count = stablehlo.get_tuple_element %pair[0] : (!pair) -> tensor<i32>
      %first = stablehlo.get_tuple_element %pair[1] : (!pair) -> tensor<2x3xf32>
      %r:3 = stablehlo.while(%n = %count, %x = %first, %t = %token)
        : tensor<i32>, tensor<2x3xf32>, !stablehlo.token cond {
        %more = stablehlo.compare GE, %n, %one : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %more : tensor<i1>
      } do {
        %fewer = stablehlo.subtract %n, %one : tensor<i32>
        %twice = stablehlo.add %x, %x : tensor<2x3xf32>
        %later = stablehlo.after_all %t : !stablehlo.token
        stablehlo.return %fewer, %twice, %later : tensor<i32>, tensor<2x3xf32>, !stablehlo.token
      }
      %last = stablehlo.tuple %r#0, %r#1 : !pair
      return %last, %r#2 : !pair, !stablehlo.token
    }"""
    count, x = runner(loaded(text), np.int32(3), X)
    assert count == 0
    np.testing.assert_array_equal(x, 8 * X)


@pytest.mark.parametrize("flag", [False, True])
def test_if_and_map(meets_the_specification, flag):
    body = """
    %y = "stablehlo.if"(%flag) ({
      %m = "stablehlo.map"(%x, %x) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %half = stablehlo.constant dense<0.5> : tensor<f32>
        %c = stablehlo.multiply %a, %half : tensor<f32>
        %d = stablehlo.maximum %c, %b : tensor<f32>
        stablehlo.return %d : tensor<f32>
      }) {dimensions = array<i64: 0, 1>} : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
      stablehlo.return %m : tensor<2x3xf32>
    }, { stablehlo.return %x : tensor<2x3xf32> }) : (tensor<i1>) -> tensor<2x3xf32>
    return %y : tensor<2x3xf32>"""
    text = main("%flag: tensor<i1>, %x: tensor<2x3xf32>", "tensor<2x3xf32>", body)
    meets_the_specification(text, np.array(flag), X)


@pytest.mark.parametrize(
    ("op", "dtype", "element"),
    [
        *((op, bool, "i1") for op in ("add", "multiply", "maximum", "minimum", "xor")),
        ("power", np.int32, "i32"),
        ("power", np.int8, "i8"),
    ],
)
def test_pairs_of_bools_and_integers(meets_the_specification, op, dtype, element):
    kind = f"tensor<7x7x{element}>"
    body = f"%z = stablehlo.{op} %x, %y : {kind}\nreturn %z : {kind}"
    values = np.array([-3, -2, -1, 0, 1, 2, 45]).astype(dtype)
    meets_the_specification(
        main(f"%x: {kind}, %y: {kind}", kind, body), *np.meshgrid(values, values)
    )


def test_a_reduction_may_be_wider_than_its_operand(loaded, runner):
    body = """
    %zero = stablehlo.constant dense<0> : tensor<i8>
    %y = "stablehlo.reduce"(%x, %zero) ({ ^bb0(%a: tensor<i32>, %b: tensor<i32>):
      %c = stablehlo.add %a, %b : tensor<i32>
      stablehlo.return %c : tensor<i32>
    }) {dimensions = array<i64: 0>} : (tensor<3xi8>, tensor<i8>) -> tensor<i32>
    return %y : tensor<i32>"""
    assert runner(loaded(main("%x: tensor<3xi8>", "tensor<i32>", body)), np.int8([99] * 3)) == [297]


def test_a_reducer_meets_its_operands_in_order(meets_the_specification):
    """It keeps the first that is not zero."""
    body = """
    %zero = stablehlo.constant dense<0> : tensor<i32>
    %y = "stablehlo.reduce"(%x, %zero) ({ ^bb0(%a: tensor<i32>, %b: tensor<i32>):
      %found = stablehlo.convert %a : (tensor<i32>) -> tensor<i1>
      %c = stablehlo.select %found, %a, %b : tensor<i1>, tensor<i32>
      stablehlo.return %c : tensor<i32>
    }) {dimensions = array<i64: 1>} : (tensor<7x7xi32>, tensor<i32>) -> tensor<7xi32>
    return %y : tensor<7xi32>"""
    x = np.triu(np.arange(1, 50, dtype=np.int32).reshape(7, 7))
    meets_the_specification(main("%x: tensor<7x7xi32>", "tensor<7xi32>", body), x)


def test_batch_normalisation_and_its_gradient(loaded, runner):
    body = """
    %y:3 = "stablehlo.batch_norm_training"(%x, %s, %s) {epsilon = 0.5 : f32, feature_index = 1}
      : (!x, !f, !f) -> (!x, !f, !f)
    %g:3 = "stablehlo.batch_norm_grad"(%x, %s, %y#1, %y#2, %x)
      {epsilon = 0.5 : f32, feature_index = 1}
      : (!x, !f, !f, !f, !x) -> (!x, !f, !f)
    return %y#0, %g#0, %g#1, %g#2 : !x, !x, !f, !f"""
    text = "!x = tensor<2x3xf32>\n!f = tensor<3xf32>\n" + main(
        "%x: !x, %s: !f", "!x, !x, !f, !f", body
    )

    def reference(x, scale):
        y, pull = jax.vjp(
            lambda x, s, b: (x - x.mean(0)) / (x.var(0) + 0.5) ** 0.5 * s + b, x, scale, scale
        )
        return y, pull(x)

    expected = run_by_jax(reference, X, X[0])
    for ours, theirs in zip(runner(loaded(text), X, X[0]), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_weights_in_a_resource_and_indices_of_64_bits(loaded, runner):
    body = """
    %w = stablehlo.constant dense_resource<weights> : tensor<2x3xf32>
    %i = stablehlo.constant dense<1> : tensor<i64>
    %y = stablehlo.dynamic_slice %w, %i, %i, sizes = [1, 2]
      : (tensor<2x3xf32>, tensor<i64>, tensor<i64>) -> tensor<1x2xf32>
    return %y : tensor<1x2xf32>"""
    blob = f'{{-# dialect_resources: {{builtin: {{weights: "0x04000000{X.tobytes().hex()}"}}}} #-}}'
    assert runner(loaded(main("", "tensor<1x2xf32>", body) + blob))[0].tolist() == [[5, -6]]


@pytest.mark.parametrize(
    ("check", "within", "beyond"),
    [
        ("expect_eq", "1.0", "0x3F800001"),
        ("expect_close", "0x3F800003", "0x3F800004"),
        ("expect_almost_eq", "1.0009", "1.0011"),
    ],
)
def test_each_check_on_both_sides_of_its_edge(loaded, runner, check, within, beyond):
    def checking(value):
        body = f"""%due = stablehlo.constant dense<[2.0, {value}]> : tensor<2xf32>
        %y = stablehlo.abs %x : tensor<2xf32>
        stablehlo.custom_call @check.{check}(%y, %due) : (tensor<2xf32>, tensor<2xf32>) -> ()
        return %y : tensor<2xf32>"""
        return runner(loaded(main("%x: tensor<2xf32>", "tensor<2xf32>", body)), np.float32([2, -1]))

    assert checking(within)[0].tolist() == [2, 1]
    with pytest.raises(CheckFailed, match=r"^model.mlir:4: .* at \[1\]"):
        checking(beyond)


def test_a_region_of_scalars_takes_only_elementwise_operations(loaded, evaluator):
    body = """%y = "stablehlo.map"(%x) ({ ^bb0(%a: tensor<f32>):
      %b = stablehlo.dot_general %a, %a, contracting_dims = [] x []
        : (tensor<f32>, tensor<f32>) -> tensor<f32>
      stablehlo.return %b : tensor<f32>
    }) {dimensions = array<i64: 0>} : (tensor<3xf32>) -> tensor<3xf32>
    return %y : tensor<3xf32>"""
    program = loaded(main("%x: tensor<3xf32>", "tensor<3xf32>", body))
    with pytest.raises(Error, match=r"model.mlir:3: dot_general is not supported in a region"):
        evaluator(program, X[0])
