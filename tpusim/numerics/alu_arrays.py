"""An ALU function on whole host arrays, for an op whose only definition is the ALU's."""

import numpy as np

from tpusim.jit import jit
from tpusim.numerics import alu
from tpusim.numerics.formats import HostArray
from tpusim.numerics.words import Words, address_of


def apply(function: alu.Function, *operands: HostArray) -> Words:
    """The operands are words, of one shape."""
    a, b, c, *_ = [np.array(x, order="C").reshape(-1).view(np.int32) for x in operands] * 3
    _in_place(function.code, a, b, c)
    return a.reshape(np.shape(operands[0]))


@jit
def _in_place(code: int, a: Words, b: Words, c: Words) -> None:
    first = address_of(a, 0)
    alu.evaluate_run(code, first, first, address_of(b, 0), address_of(c, 0), len(a))
