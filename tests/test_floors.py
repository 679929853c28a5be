"""The sweep over every op is complete, and its floors are what the shapes give."""

import numpy as np
import pytest

import tpusim
from benchmarks.floors import measure
from benchmarks.floors.cases import Case, bf16, f32
from tpusim.ir import Trait, ops
from tpusim.trace.context import Target
from tpusim.trace.graph_tracer import trace

pytest.importorskip("jax")

# These hold other ops, or cost nothing. Physical ops are the compiler's own.
NO_WORK = {ops.Call, ops.Fusion, ops.Empty, ops.Expect, ops.Weight, ops.Prepared}
NO_WORK |= {ops.AxisIndex, *ops.Collective.__subclasses__()}  # on one chip


@pytest.mark.slow
def test_the_sweep_has_every_op_of_a_graph():
    from benchmarks.floors.programs import cases

    missing = set(ops.DEFINITIONS.values()) - NO_WORK
    missing -= {*ops.having(Trait.KERNEL_ONLY), *ops.having(Trait.PHYSICAL)}
    for case in cases():
        graph = trace(case.program, case.shapes, Target(tpusim.chip("v5e"), 1)).region
        missing -= set(map(type, graph.walk()))
    assert not missing


def test_a_floor_is_the_longer_of_the_traffic_and_the_flops():
    v5e, square = tpusim.chip("v5e"), bf16(2048, 2048)
    ragged = Case("", np.add, (f32(999, 3),) * 2, in_numpy=True).row()
    assert ragged.peer == pytest.approx(3 * 4 * 999 * 3 / v5e.hbm_bandwidth)
    product = Case("", np.matmul, (square, square), in_numpy=True).row()
    assert product.peer == pytest.approx(2 * 2048**3 / v5e.peak_flops())
    assert "mxu, 1 kernel," in product.name


def test_the_worst_is_first():
    ratios = [row.ours / row.peer for row in measure(only="^(exp|less|outer product),")]
    assert len(ratios) == 3
    assert ratios == sorted(ratios, reverse=True)
    assert ratios[0] > ratios[-1] > 1


def test_dropout_is_one_kernel_that_only_the_vector_unit_limits():
    from benchmarks.floors.programs import random_numbers

    (case,) = (x for x in random_numbers() if x.name == "dropout")
    result = case.run()
    assert (len(result.kernels), result.bound) == (1, "vector")
    assert result.seconds < 6 * 2 * 2 * case.shapes[1].size / result.chip.hbm_bandwidth
