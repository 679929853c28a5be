"""Arithmetic on uint32, which the machine holds as the int32 with the same bits.

These are the primitives for which int32's rule would be wrong.
"""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from jax import lax

from tpusim.importers.jaxpr.elementwise import plain
from tpusim.importers.jaxpr.interpreter import UNSIGNED_RULES, rule_for
from tpusim.importers.jaxpr.values import format_for, is_empty, is_unsigned
from tpusim.ir.builder import active
from tpusim.ir.source_locations import warn
from tpusim.trace.numpy.float_bits import MAGNITUDE, SIGN
from tpusim.trace.tracer import Array


def _in_signed_order(name: str, *operands: Any, given: Any, out: Any, **parameters: Any) -> Any:
    """With its top bit flipped, a uint32 sorts as an int32 does."""
    made = rule_for(name)(*_flipped(operands, given), given=given, out=out, **parameters)
    return _flipped(made, given) if isinstance(made, list | tuple) else _flipped([made], [out])[0]


def _flipped(arrays: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    pairs = zip_longest(arrays, types)
    return [x ^ SIGN if is_unsigned(kind) and not is_empty(x) else x for x, kind in pairs]


def _product(name: str, *operands: Any, given: Any, out: Any, **parameters: Any) -> Any:
    """One of integers wraps as int32's does. For one of floats, the operands are converted."""
    if format_for(out.dtype).is_float and not is_empty(operands[0]):
        if "precision" in parameters and not any(x.type.format.is_float for x in operands):
            parameters["precision"] = parameters["precision"] or lax.Precision.HIGHEST
        pairs = zip(operands, given, strict=True)
        operands = tuple(_to_float(x) if is_unsigned(kind) else x for x, kind in pairs)
    return rule_for(name)(*operands, given=given, out=out, **parameters)


def _to_float(x: Array) -> Any:
    return (x >> 16 & 0xFFFF).astype(np.float32) * 65536 + (x & 0xFFFF)


def _divide(x: Array, y: Array) -> Any:
    """Half of `x` has no sign, and doubling its quotient falls short by one at most."""
    guess = np.where(y < 0, 0, (x >> 1 & MAGNITUDE) // y << 1)
    return np.where(y == 0, -1, guess + ((x - guess * y) ^ SIGN >= y ^ SIGN))


def _debug_print(*operands: Any, **parameters: Any) -> Any:
    warn("this prints a uint32 as the int32 with the same bits", active().pinned[-1])
    return rule_for("debug_print")(*operands, **parameters)


_ORDERED = (
    "lt le gt ge lt_to le_to eq_to max min clamp reduce_max reduce_min argmax argmin cummax cummin "
    "reduce_window_max reduce_window_min scatter-max scatter-min sort top_k"
)
_PRODUCTS = "mul pow dot_general conv_general_dilated"
UNSIGNED_RULES.update(
    {name: partial(_in_signed_order, name) for name in _ORDERED.split()},
    **{name: partial(_product, name) for name in _PRODUCTS.split()},
    div=plain(_divide),
    rem=plain(lambda x, y: x - _divide(x, y) * y),
    sign=plain(lambda x: x != 0),
    convert_element_type=lambda x, out, **_: _to_float(x) if format_for(out.dtype).is_float else x,
    debug_print=_debug_print,
)
