"""Kernels from the whole language mean the same in float64 as on the machine."""

import numpy as np
from hypothesis import given, settings

import tpusim
from tests.random_kernels import kernels
from tpusim.validator.arithmetic_models import RoundedArithmetic
from tpusim.validator.differential import NARROW
from tpusim.validator.float64_interpreter import Float64Interpreter


@settings(max_examples=15)
@given(kernels())
def test_a_kernel_on_small_integers_gives_the_machines_values(case):
    drawn, chip = case
    kernel = drawn.kernel()
    region = tpusim.compile(kernel, *drawn.arrays, chip=chip)._region
    interpreter = Float64Interpreter(region, drawn.arrays, chip.cores, max_iterations=1000)
    outputs = tpusim.run(kernel, *drawn.arrays, chip=chip).output
    for ours, theirs in zip(interpreter.run(RoundedArithmetic(None, NARROW)), outputs, strict=True):
        np.testing.assert_array_equal(ours, theirs.astype(np.float64))
