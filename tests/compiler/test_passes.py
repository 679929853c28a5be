"""Each pass, from text to text."""

import pytest

from tpusim.compiler.graph import passes
from tpusim.ir.parser import parse_graph
from tpusim.ir.printer import graph_text
from tpusim.ir.verifier import verified

DOT = "batch=[[], []], contracting="
CASES = {
    "constants fold": (
        passes.fold_constants,
        "%x: f32[2]",
        """%a: f32[2] = literal array=[1.0, 2.0]
        %b: f32[2] = multiply %a, %a
        %y: f32[2] = add %x, %b""",
        """%b: f32[2] = literal array=[1.0, 4.0]
        %y: f32[2] = add %x, %b""",
    ),
    "a float sum is left to the machine": (
        passes.fold_constants,
        "%x: f32[1]",
        """%a: f32[2] = literal array=[1.0, 2.0]
        %b: f32[1] = reduce %a, axis=0, function=add
        %y: f32[1] = add %x, %b""",
        None,
    ),
    "integers lose + 0": (
        passes.simplify,
        "%x: int32[8]",
        """%z: int32[8] = broadcast 0
        %a: int32[8] = add %x, %z
        %y: int32[8] = multiply %a, %a""",
        "%y: int32[8] = multiply %x, %x",
    ),
    "floats keep + 0, for the sake of -0": (
        passes.simplify,
        "%x: f32[8]",
        """%z: f32[8] = broadcast 0.0
        %y: f32[8] = add %x, %z""",
        None,
    ),
    "reshapes merge": (
        passes.simplify,
        "%x: f32[4,6]",
        """%a: f32[24] = reshape %x
        %y: f32[3,8] = reshape %a""",
        "%y: f32[3,8] = reshape %x",
    ),
    "slices merge": (
        passes.simplify,
        "%x: f32[32]",
        """%a: f32[8] = slice %x, starts=[4], steps=[2]
        %y: f32[2] = slice %a, starts=[1], steps=[3]""",
        "%y: f32[2] = slice %x, starts=[6], steps=[6]",
    ),
    "what is computed twice is kept once": (
        passes.eliminate_common_subexpressions,
        "%x: f32[8]",
        """%a: f32[8] = exp %x
        %b: f32[8] = exp %x
        %y: f32[8] = add %a, %b""",
        """%a: f32[8] = exp %x
        %y: f32[8] = add %a, %a""",
    ),
    "a transpose becomes a choice of a dot's axes": (
        passes.assign_layouts,
        "%x: f32[8,16], %w: f32[4,16]",
        f"""%t: f32[16,4] = transpose %w, axes=[1, 0]
        %y: f32[8,4] = dot_general %x, %t, {DOT}[[1], [0]]""",
        f"%y: f32[8,4] = dot_general %x, %w, {DOT}[[1], [1]]",
    ),
    "transposes cancel across elementwise ops": (
        passes.assign_layouts,
        "%x: f32[8,16]",
        """%t: f32[16,8] = transpose %x, axes=[1, 0]
        %e: f32[16,8] = exp %t
        %y: f32[8,16] = transpose %e, axes=[1, 0]""",
        "%y: f32[8,16] = exp %x",
    ),
    "a call is put in its place": (
        passes.inline_calls,
        "%x: f32[8]",
        """%y: f32[8] = call %x, name="f"
        body(%a: f32[8]) {
        %b: f32[8] = tanh %a
        return %b
        }""",
        "%y: f32[8] = tanh %x",
    ),
}


def graph(parameters, body):
    return parse_graph(f"tpusim graph 1\nmain({parameters}) {{\n{body}\nreturn %y\n}}\n")


@pytest.mark.parametrize(("run", "parameters", "before", "after"), CASES.values(), ids=CASES)
def test_a_pass_rewrites_its_pattern(run, parameters, before, after):
    verified(rewritten := run(graph(parameters, before)))
    expected = graph(parameters, after or before)
    assert graph_text(passes.eliminate_dead_code(rewritten)) == graph_text(expected)


def test_dead_code_goes_and_checks_stay():
    check = "%c: f32[8] = exp %x\nexpect %c, %x, ulps=0, tolerance=0.0\n%y: f32[8] = tanh %x"
    before = graph("%x: f32[8]", f"%a: f32[8] = log %x\n%b: f32[8] = add %a, %a\n{check}")
    assert graph_text(passes.eliminate_dead_code(before)) == graph_text(graph("%x: f32[8]", check))
