"""Files of every kind: those that load, and those that are refused by name and line."""

import contextlib
import io
import re
import sys

import cloudpickle
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir

import tpusim
from tpusim.importers import program_files, stablehlo
from tpusim.importers.program_files import load

TEXT = """// Scales its input, and adds up each row. loc( "é"
#here = loc("model.py":40:1)
module {
  func.func @main(%x: tensor<2x3xf32> loc("x")) -> tensor<2xf32> {
    %scale = stablehlo.constant dense<[1.0, 0.5, -2.0]> : tensor<3xf32> loc(#here)
    %wide = stablehlo.broadcast_in_dim %scale, dims = [1] : (tensor<3xf32>) -> tensor<2x3xf32>
    %y = stablehlo.multiply %x, %wide : tensor<2x3xf32> loc("f(x))"(#here))
    %sum = call @sum(%y) : (tensor<2x3xf32>) -> tensor<2xf32>
    return %sum : tensor<2xf32>
  }
  func.func private @sum(%y: tensor<2x3xf32>) -> tensor<2xf32> {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %sum = stablehlo.reduce(%y init: %zero) applies stablehlo.add across dimensions = [1]
      : (tensor<2x3xf32>, tensor<f32>) -> tensor<2xf32>
    return %sum : tensor<2xf32>
  }
}
"""
X = np.float32([[1, 2, 3], [4, 6, 1]])
SUMS = [-4, 5]


def bytecode():
    with make_ir_context():
        ir.Module.parse(TEXT).operation.write_bytecode(stream := io.BytesIO())
    return stream.getvalue()


def portable_artifact():
    function = jax.jit(lambda x: (x * np.float32([1, 0.5, -2])).sum(1))
    return jax.export.export(function)(X).mlir_module_serialized


def generic_form():
    with make_ir_context():
        return ir.Module.parse(TEXT).operation.get_asm(print_generic_op_form=True)


@pytest.mark.parametrize(
    "content",
    [
        bytecode,
        portable_artifact,
        generic_form,
        lambda: TEXT.replace("\n", "\r\n").encode("utf-16"),
        lambda: TEXT.replace("\n", "\r").encode("utf-8-sig"),
        lambda: TEXT.replace("@main", "@forward").encode("cp1252"),
    ],
)
def test_every_form_reads_alike(loaded, evaluator, content):
    program = loaded(content())
    assert program.input_types == (tpusim.Shape((2, 3), np.float32),)
    assert evaluator(program, X)[0].tolist() == SUMS


def test_a_program_can_go_to_another_process(loaded, evaluator):
    assert evaluator(cloudpickle.loads(cloudpickle.dumps(loaded(TEXT))), X)[0].tolist() == SUMS


def inserting(operation, before="%scale ="):
    return before, f"%z = stablehlo.{operation}\n{before}"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("stablehlo.multiply %x, %wide", "stablehlo.cholesky %x", "7: not valid StableHLO"),
        ("stablehlo.multiply %x, %wide", "stablehlo.times %x", "7: not valid StableHLO: .*times"),
        ("stablehlo.multiply", "chlo.zeta", "7: not valid StableHLO"),
        ("stablehlo.multiply", "arith.mulf", "7: .*arith.mulf"),
        ("call @sum", "stablehlo.custom_call @sum", "8: stablehlo.custom_call @sum is not supp"),
        ("call @sum", '"my.op"', "8: my.op is not supported"),
        ("call @sum", "call @main", "8: @main calls itself"),
        ("call @sum", "call @gone", "8: not valid StableHLO: .*gone"),
        ("f32", "f64", "4: the type f64 is not supported"),
        ("f32", "f64", "4: the type f64 is not supported"),
        (*inserting("iota dim = 0 : tensor<2xui64>", before="    return"), "16: the type ui64 is"),
        (*inserting("iota dim = 0 : tensor<2xcomplex<f32>>"), "5: .*complex"),
        (*inserting("custom_call @unknown() : () -> tensor<ui32>"), "5: .*@unknown is not"),
        (*inserting("constant dense<4294967296> : tensor<i64>"), "5: .*fit"),
        ("dense<[1.0, 0.5, -2.0]>", "dense_resource<__elided__>", "5: the data .* is missing"),
        ("dense<0.0>", "dense<" + "[" * 100_000, "12: brackets nest over 100 deep"),
    ],
    ids=lambda text: text[:30],
)
def test_what_cannot_run_is_named_with_its_line(loaded, old, new, message):
    with pytest.raises(tpusim.Error, match=f"^model.mlir:{message}"):
        loaded(TEXT.replace(old, new))


def calling(levels, calls):
    bodies = [f"call @f{level + 1}() : () -> ()\n" * calls for level in range(levels)] + [""]
    functions = (f"func.func private @f{i}() {{\n{body}return\n}}" for i, body in enumerate(bodies))
    return "\n".join(functions).replace("@f0", "@main")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("// nothing\n", "no public function"),
        (TEXT.replace("@main", "@f").replace("private", ""), "2 public functions"),
        ("func.func @main(%x: tensor<?xf32>) { return }", r"tensor<\?xf32> is not supported"),
        ("func.func private @main()", "0 blocks"),
        (b"\x93NUMPY\1\0", "is not text"),
        (b"ML\xefR\x0d", "cannot read the bytecode"),
        (calling(40, 2), "over 1,000,000 operations"),
        (calling(2000, 1), "nest over 50 deep"),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_a_file_with_no_program_to_run(loaded, content, message):
    with pytest.raises(tpusim.Error, match=message):
        loaded(content)


def test_paths_that_cannot_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(program_files, "MAX_BYTES", 100)
    (tmp_path / "large.mlir").write_text(TEXT, "utf-8")
    for path, message in [
        (tmp_path / "gone.mlir", "check its path"),
        (tmp_path / "large.mlir", "the most is 100 B"),
        (tmp_path, "folder"),
        ("a\0b", "cannot read"),
        (None, "not NoneType"),
    ]:
        with pytest.raises(tpusim.Error, match=message):
            load(path)


def test_without_jax_the_error_says_what_to_install(loaded, monkeypatch):
    loaded(TEXT)
    monkeypatch.setitem(sys.modules, "jaxlib.mlir", None)
    monkeypatch.delitem(sys.modules, "tpusim.importers.stablehlo.mlir_bindings")
    monkeypatch.delattr(stablehlo, "mlir_bindings")
    with pytest.raises(tpusim.Error, match=re.escape("pip install 'jax>=0.10.2'")):
        loaded(TEXT)


def test_inputs_must_be_those_that_the_program_states(loaded):
    for inputs, message in [
        ([], r"takes 1 input \(f32\[2,3\]\), but got 0"),
        ([X.T], r"input 1 of model.mlir is f32\[2,3\], not f32\[3,2\]"),
        ([X.astype(np.int8)], r"not int8\[2,3\]; cast it"),
    ]:
        with pytest.raises(tpusim.Error, match=message):
            tpusim.run(loaded(TEXT), *inputs)
    with pytest.raises(tpusim.Error, match=r"pass it to tpusim\.run"):
        loaded(TEXT)(X)


WORDS = re.findall(r"[\w.%@]+|\s+|.", TEXT)
edits = st.lists(
    st.tuples(st.integers(0, len(WORDS) - 1), st.sampled_from([*WORDS, ""])), max_size=2
)


@settings(max_examples=200)
@given(edits)
def test_edited_text_gives_its_declared_types_or_an_error(loaded, evaluator, changes):
    with contextlib.suppress(tpusim.Error):
        program = loaded("".join((dict(enumerate(WORDS)) | dict(changes)).values()))
        (result,) = evaluator(program, X)
        assert (result.shape, result.dtype) == ((2,), np.float32)


@pytest.mark.parametrize("name", [r'"\FF"', r'"\C3x\A9"', r'"\C3\A9"', r'"\\FF"'])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("@sum", "@NAME"),
        ("%x, %wide :", '%x, %wide {"hint.NAME = 1} :'),
        ("%x, %wide :", "%x, %wide {hint.a = {NAME = 1}} :"),
    ],
)
def test_a_name_may_hold_any_bytes(loaded, evaluator, name, old, new):
    program = loaded(TEXT.replace(old, new.replace("NAME", name).replace('."', ".")))
    assert evaluator(program, X)[0].tolist() == SUMS


@pytest.mark.slow
@settings(max_examples=15)
@given(st.integers(4, 10_000), st.integers(1, 255))
def test_damaged_bytecode_gives_a_program_or_an_error(loaded, evaluator, place, flips):
    data = bytearray(bytecode())
    data[place % len(data)] ^= flips
    with contextlib.suppress(tpusim.Error):
        assert evaluator(loaded(bytes(data)), X)[0].shape == (2,)
