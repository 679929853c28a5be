"""Overrides for the primitives whose int32 rule is wrong for uint32.

The machine holds a uint32 as the int32 with the same bits. Each override takes, as `signed`, the
rule function that it replaces.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from jax import lax
from jax.core import ShapedArray

from tpusim.importers.jaxpr.translator import RuleFunction, without_parameters
from tpusim.importers.jaxpr.values import format_for, is_empty, is_uint32
from tpusim.ir.builder import active
from tpusim.ir.source_locations import warn
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.float_bits import MAGNITUDE, SIGN
from tpusim.trace.tracer import Array


def _in_signed_order(*operands: Array, signed: RuleFunction, **keywords: Any) -> object:
    """With its top bit flipped, a uint32 compares as an int32 does."""
    results = signed(*_flip_top_bits(operands, keywords["avals_in"]), **keywords)
    if isinstance(results, list | tuple):
        return _flip_top_bits(results, keywords["avals_in"])
    return _flip_top_bits([results], [keywords["out"]])[0]


def _flip_top_bits(arrays: Sequence[Array], avals: Sequence[ShapedArray]) -> list[Array]:
    pairs = zip_longest(arrays, avals)
    return [x ^ SIGN if is_uint32(aval) and not is_empty(x) else x for x, aval in pairs]


def _multiplicative(*operands: Array, signed: RuleFunction, **keywords: Any) -> object:
    """An integer result wraps as int32's does. For a float result, convert the operands first."""
    if format_for(keywords["out"]).is_float and not is_empty(operands[0]):
        if "precision" in keywords and not any(x.type.format.is_float for x in operands):
            keywords["precision"] = keywords["precision"] or lax.Precision.HIGHEST
        pairs = zip(operands, keywords["avals_in"], strict=True)
        operands = tuple(_to_float(x) if is_uint32(aval) else x for x, aval in pairs)
    return signed(*operands, **keywords)


def _to_float(x: Array) -> Array:
    return (x >> 16 & 0xFFFF).astype(np.float32) * 65536 + (x & 0xFFFF)


def _divide(x: Array, y: Array) -> Array:
    """Half of `x` fits a signed division, and twice that quotient is at most one too small."""
    guess = where(y < 0, 0, (x >> 1 & MAGNITUDE) // y << 1)
    return where(y == 0, -1, guess + ((x - guess * y) ^ SIGN >= y ^ SIGN))


def _debug_print(*operands: Array, signed: RuleFunction, **keywords: object) -> None:
    warn("this prints a uint32 as the int32 with the same bits", active().pinned[-1])
    signed(*operands, **keywords)


_COMPARING = (
    "lt le gt ge lt_to le_to eq_to max min clamp reduce_max reduce_min argmax argmin cummax cummin "
    "reduce_window_max reduce_window_min scatter-max scatter-min sort top_k"
)
OVERRIDES: dict[str, RuleFunction] = {
    **dict.fromkeys(_COMPARING.split(), _in_signed_order),
    **dict.fromkeys(("mul", "pow", "dot_general", "conv_general_dilated"), _multiplicative),
    "div": without_parameters(_divide),
    "rem": without_parameters(lambda x, y: x - _divide(x, y) * y),
    "sign": without_parameters(lambda x: x != 0),
    "convert_element_type": lambda x, out, **_: _to_float(x) if format_for(out).is_float else x,
    "debug_print": _debug_print,
}
