"""Each layer that needs more of an op keeps a table. A new op fails here until all have it."""

import pytest

from tpusim.compiler.graph.tiling.tile_rules import TILE_RULES
from tpusim.compiler.vliw.lower import LOWERINGS, ON_BLOCKS
from tpusim.compiler.vliw.symbols import CONTROL_OPCODES
from tpusim.ir import Op, Trait, ops
from tpusim.numerics import alu
from tpusim.spmd.sharding_rules import SHARDING_RULES

ALL = set(ops.DEFINITIONS.values())
IN_GRAPHS = ALL - set(ops.having(Trait.KERNEL_ONLY))
IN_KERNELS = ALL - set(ops.having(Trait.GRAPH_ONLY))
# The host, or an interpreter, carries these out itself.
CONTROL = {op for op in ALL if op.region_titles} | {ops.KernelCall, ops.Expect}
CONTROL |= {op for op in ALL if issubclass(op, ops.Collective)} | {ops.AxisIndex}
GIVEN = {ops.Constant, ops.Literal, ops.Weight, ops.Prepared, ops.Empty}
VIEWS = {ops.ToLayout, ops.FromLayout, ops.CheckedIndex}
PHYSICAL = set(ops.having(Trait.PHYSICAL))
OWN_KERNEL = {*ops.having(Trait.INDIRECT), ops.Lookup, ops.Sgd, ops.Adagrad}
# `legalize` rewrites these as Alu, Widen and MxuPass.
LEGALIZED = {*ops.having(Trait.ELEMENTWISE), ops.Dot}
EVALUATED_IN_KERNELS = {ops.Dot, ops.BitcastRows, ops.DynamicGather, ops.Rotate, ops.Alu}
EVALUATED_IN_KERNELS |= {ops.WeightCast, ops.WeightTranspose}

TABLES = {
    "reference semantics (Op.evaluate)": (
        {op for op in ALL if op.evaluate is not Op.evaluate},
        (IN_GRAPHS - CONTROL) | EVALUATED_IN_KERNELS,
    ),
    "tile_rules.TILE_RULES": (
        set(TILE_RULES),
        IN_GRAPHS - CONTROL - GIVEN - OWN_KERNEL - VIEWS,
    ),
    "sharding_rules.SHARDING_RULES": (
        set(SHARDING_RULES),
        (IN_GRAPHS - CONTROL - GIVEN - PHYSICAL) | {ops.Empty, *ops.Collective.__subclasses__()},
    ),
    "lower.LOWERINGS, lower.ON_BLOCKS or symbols.CONTROL_OPCODES": (
        {*LOWERINGS, *ON_BLOCKS, *CONTROL_OPCODES},
        (IN_KERNELS - CONTROL - GIVEN - LEGALIZED) | {ops.MxuPass},
    ),
}


@pytest.mark.parametrize("table", TABLES)
def test_a_table_has_every_op_that_can_reach_it(table):
    listed, needed = TABLES[table]
    assert not (missing := sorted(op.opcode for op in needed - listed)), f"{table} lacks {missing}"
    assert not (stale := sorted(op.opcode for op in listed - needed)), f"{table} never sees {stale}"


def test_every_function_of_the_alu_is_an_op_or_a_step_of_one():
    names = {entry.name for entry in alu.FUNCTIONS if not entry.name.startswith("to_")}
    steps = {"select", "copy", "logical_or", "encode", "decode", "pack", "pack_bf16", "random"}
    assert names - steps == set(ops.UFUNCS)


@pytest.mark.parametrize("op", ops.having(Trait.ANY_LAYOUT), ids=lambda op: op.opcode)
def test_an_op_that_takes_any_layout_permutes_its_attributes(op):
    if set(op.attribute_names) - {"format"}:
        assert op.transposed is not Op.transposed
    else:
        assert op.has(Trait.ELEMENTWISE)
