"""The profile accounts for every cycle, and charges each to the line that caused it."""

import json
import pickle

import numpy as np
import pytest

import tpusim
from tests.debugger.test_seek import relay
from tpusim import kernels
from tpusim import lang as tl

X = np.random.default_rng(0).standard_normal((256, 256), np.float32)


def line_with(profile, words):
    (line,) = (line for line in profile.lines if words in line.text)
    return line


def layer(x):
    def body(x_ref, o_ref):
        block = x_ref[...]
        with tl.named_scope("layer"):
            product = block @ block
            with tl.named_scope("activation"):
                raised = np.exp(product)
        o_ref[...] = raised

        @tl.when(tl.program_id(0) > 5)
        def _():
            o_ref[...] = block + 7

    read = tl.BlockSpec((128, 128), lambda i: (i, 0))
    written = tl.BlockSpec((128, 128), lambda i: (i, 0))
    specs = dict(in_specs=[read], out_specs=written, dimension_semantics=["parallel"])
    return tl.kernel(body, tpusim.Shape((256, 128), "f32"), grid=2, **specs)(x)


def centre(x):
    def body(x_ref, o_ref):
        doubled = x_ref[...] * 2
        o_ref[...] = doubled - doubled.sum()

    return tl.kernel(body, x)(x)


def two_kernels(x):
    return centre(layer(x))


def square(x):
    return kernels.matmul(x, x, bm=64, bk=128, bn=128)


@pytest.mark.parametrize("program", [layer, relay, centre, two_kernels, square])
def test_every_cycle_has_one_line_however_the_program_is_run(program):
    result = tpusim.run(program, X, chip="v4")
    profile = result.profile
    assert sum(line.cycles + line.stalls for line in profile.lines) == result.cycles
    assert profile.cycles == result.cycles
    for cause, cycles in result.breakdown.items():
        assert sum(line.breakdown[cause] for line in profile.lines) == cycles
    for slot in profile.lines[0].slots:
        assert sum(line.slot_use[slot] for line in profile.lines) <= 1
    assert profile == tpusim.run(program, X, chip="v4", engine="stepped").profile
    assert profile == tpusim.run(program, tpusim.Shape(X.shape, X.dtype), chip="v4").profile


def test_lines_pay_for_their_own_work():
    result = tpusim.run(layer, X)
    profile, chip = result.profile, result.chip
    product, raised = line_with(profile, "block @ block"), line_with(profile, "np.exp")
    for cause in ("mxu", "mxu_latency"):
        assert product.breakdown[cause] == result.breakdown[cause] > 0
    assert raised.slots["eup"] == 2 * 16  # steps, and vregs in a block
    assert raised.slot_use["eup"] == pytest.approx(32 * chip.eup_cycles / result.cycles)
    assert raised.cycles == raised.breakdown["vector"] > 0
    assert line_with(profile, "o_ref[...] = raised").slots["store"] == 32
    assert line_with(profile, "read = ").stalls > 0
    assert line_with(profile, "written = ").stalls > 0
    assert not any("block + 7" in line.text for line in profile.lines)  # it never runs
    assert [line.number for line in profile.lines] == sorted(line.number for line in profile.lines)
    assert {line.file for line in profile.lines} == {__file__}


def test_the_profile_is_that_of_the_last_core_to_finish():
    result = tpusim.run(relay, X, chip="v4")
    wait = line_with(result.profile, "semaphore_wait")
    assert wait.stalls == result.breakdown["sync_wait"] > 0
    assert not any("semaphore_signal" in line.text for line in result.profile.lines)


def test_spills_belong_to_the_line_that_made_the_value():
    profile = tpusim.run(centre, X, chip=tpusim.chip("v5e", vregs=16)).profile
    doubled = line_with(profile, "doubled = ")
    assert doubled.spills == sum(text.count(".spill") for text in doubled.bundles)
    assert doubled.spills >= 2 * (64 - 16)  # 64 vregs are live at the sum
    assert not any(line.spills for line in tpusim.run(centre, X[:8]).profile.lines)


def test_scopes_include_those_inside_them():
    result = tpusim.run(layer, X)
    scopes = result.profile.scopes
    product, raised = (line_with(result.profile, words) for words in ("@ block", "np.exp"))
    assert list(scopes) == ["", "layer", "layer/activation"]
    assert scopes["layer/activation"]["cycles"] == raised.cycles
    assert scopes["layer"]["cycles"] == product.cycles + raised.cycles
    assert scopes[""]["cycles"] + scopes[""]["stalls"] + scopes["layer"]["cycles"] == result.cycles


def test_bundles_are_the_lines_part_of_the_assembly():
    bundles = line_with(tpusim.run(layer, X).profile, "np.exp").bundles
    assembly = tpusim.compile(layer, X).assembly
    assert sum(text.count("eup.") for text in bundles) == assembly.count("eup.") == 16
    for text in bundles:
        place, instructions = text.split(": ")
        basic_block, cycle = place.split(", ")
        listed = assembly.split(f"{basic_block},")[1].split(f" {cycle}: ")[1].splitlines()[0]
        assert set(instructions.split(" ; ")) <= set(listed.split(" ; "))


def test_a_result_pickles_and_its_profile_needs_no_compiler_graph():
    result = tpusim.run(layer, X)
    before = pickle.dumps(result)
    assert pickle.loads(before).profile == result.profile
    assert b"tpusim.compiler" not in pickle.dumps(result.profile)
    after = pickle.loads(pickle.dumps(result)).profile
    assert list(after.lines[1].bundles) == list(result.profile.lines[1].bundles)


def test_it_prints_and_converts_to_json():
    profile = tpusim.run(layer, X).profile
    assert json.loads(json.dumps(profile.to_dict())) == profile.to_dict()
    product = line_with(profile, "@ block")
    assert profile.to_dict()["lines"][profile.lines.index(product)]["cycles"] == product.cycles
    (row,) = (row for row in str(profile).splitlines() if "[layer] product = " in row)
    assert row.split()[:3:2] == [product.location, f"{product.cycles:,}"]
