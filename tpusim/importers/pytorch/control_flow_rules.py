"""The rules of `torch.cond` and `while_loop`, and of Python's arithmetic on a tensor's item."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from tpusim.importers.pytorch.rules import rules
from tpusim.numerics.formats import F32, INT32
from tpusim.trace import control_flow
from tpusim.trace.data_movement import reshape
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike

Body = Callable[..., Sequence[Array]]


def cond(flag: ArrayLike, if_true: Body, if_false: Body, operands: Sequence[Array]) -> object:
    sides = (lambda side=side: list(side(*operands)) for side in (if_true, if_false))
    return control_flow.cond(reshape(flag, ()), *sides)


def while_loop(
    condition: Callable[..., Array], body: Body, carried: Sequence[Array], others: Sequence[Array]
) -> object:
    return control_flow.while_loop(
        lambda carry: reshape(condition(*carry, *others), ()),
        lambda carry: list(body(*carry, *others)),
        list(map(as_array, carried)),
    )


def _on_numbers(function: Callable[..., object]) -> Callable[..., object]:
    return lambda *operands: function(*operands)


_OPERATORS = "add sub mul truediv floordiv mod neg pow eq ne lt le gt ge and_ or_"
RULES = rules(_local_scalar_dense=lambda x: reshape(x, ()))
WITHOUT_SCHEMA = rules(
    cond,
    while_loop,
    **{name: _on_numbers(getattr(operator, name)) for name in _OPERATORS.split()},
    sym_max=_on_numbers(np.maximum),
    sym_min=_on_numbers(np.minimum),
    sym_not=_on_numbers(np.logical_not),
    sym_ite=_on_numbers(np.where),
    sym_float=lambda x: x.astype(F32),
    trunc=lambda x: x.astype(INT32),
)
