"""The rules of operators that make a tensor from numbers: constants, ranges and random draws."""

import math
import zlib

import numpy as np
from torch import fx

from tpusim.importers.pytorch.elementwise_rules import number_in
from tpusim.importers.pytorch.rules import rules, wide
from tpusim.importers.xla.bit_ops import shift_right_logical
from tpusim.importers.xla.sort_network import by_keys, sort
from tpusim.ir.builder import active
from tpusim.ir.source_locations import warn
from tpusim.ir.types import Shape
from tpusim.numerics.formats import F32
from tpusim.trace import hlo
from tpusim.trace.data_movement import broadcast_to, reshape
from tpusim.trace.numpy.arithmetic import where
from tpusim.trace.numpy.special import erf_inv
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, ArrayLike

_MIXING = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))  # MurmurHash3's finaliser


def _filled(_: object, value: Array | float, *, out: Shape) -> ArrayLike:
    return number_in(out.format, value)


def _arange(start: float, _: float, step: float, *, out: Shape) -> Array:
    places = hlo.iota(out.shape, 0)
    return (places.astype(F32) if out.format.is_float else places) * step + start


def _random_bits(shape: tuple[int, ...], node: fx.Node) -> Array:
    """A hash of each element's place, and of the node's."""
    is_dropout = "dropout" in node.name or "attention" in node.name
    fix = "; to leave dropout out, call .eval() on the module" * is_dropout
    problem = f"the random numbers here are not PyTorch's, and are the same in every run{fix}"
    warn(problem, active().pinned[-1])
    size = math.prod(shape)
    bits = reshape(hlo.iota((size,), 0), shape) + (zlib.crc32(node.name.encode()) >> 1)
    for shift, factor in _MIXING:
        mixed = bits ^ shift_right_logical(bits, broadcast_to(shift, shape))
        bits = mixed * int(np.uint32(factor).view(np.int32))
    return bits


def rand(*, out: Shape, node: fx.Node) -> Array:
    """Above 0, and below 1 in the result's format."""
    digits = min(np.finfo(np.float32).nmant, out.format.bits - 9)
    return ((_random_bits(out.shape, node) & (1 << digits) - 1).astype(F32) + 0.5) / (1 << digits)


def randn(*, out: Shape, node: fx.Node) -> Array:
    return erf_inv(2 * rand(out=Shape(out.shape, F32), node=node) - 1) * math.sqrt(2)


def randperm(*, out: Shape, node: fx.Node) -> Array:
    return sort([_random_bits(out.shape, node), hlo.iota(out.shape, 0)], 0, by_keys(1))[1]


def _randint(low: int, high: int, *, out: Shape, node: fx.Node) -> Array:
    return as_array((_random_bits(out.shape, node) & 0x7FFFFFFF) % (high - low) + low)


def _happens(chance: ArrayLike, *, out: Shape, node: fx.Node) -> Array:
    return rand(out=Shape(out.shape, F32), node=node) < chance


def native_dropout(x: Array, p: float, train: bool, *, out: Shape, node: fx.Node) -> list[Array]:
    if train is False:
        return [x, as_array(True)]
    is_kept = _happens(1 - p, out=out, node=node)
    return [where(is_kept, wide(x) * (1 / (1 - p) if p < 1 else 0), 0), is_kept]


RULES = rules(
    rand,
    randn,
    randperm,
    native_dropout,
    rand_like=rand,
    randn_like=randn,
    randint__low=_randint,
    randint__default=lambda high, *, out, node: _randint(0, high, out=out, node=node),
    bernoulli__p=lambda _, p, *, out, node: _happens(p, out=out, node=node),
    bernoulli__default=_happens,
    **dict.fromkeys(("empty", "empty_strided", "empty_like", "empty_permuted"), lambda: 0),
    **dict.fromkeys(("full", "full_like", "fill__Scalar"), _filled),
    scalar_tensor=lambda value, *, out: number_in(out.format, value),
    arange__start_step=_arange,
)
