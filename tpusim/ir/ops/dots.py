"""The ops that run on the MXUs."""

import math
from dataclasses import field

import numpy as np

from tpusim.errors import Error
from tpusim.ir.graph import Op
from tpusim.ir.ops.data_movement import pad
from tpusim.ir.ops.reductions import tap_slices, window_places
from tpusim.ir.traits import Trait
from tpusim.ir.types import Axes, Ints, Padding, Shape, Widths
from tpusim.numerics.formats import BOOL, F32, INT32, UINT32, Format, HostArray

LOW_PASS = "low pass"  # the scope of a dot of f32 operands' low terms

_IN_A_GRAPH = frozenset({Trait.GRAPH_ONLY, Trait.ROUNDS, Trait.IGNORES_ZERO_SIGN})
_EXACT_DEPTH = 2 ** (53 - 2 * 16)


class Contraction(Op):
    """Sums products of its two operands' elements."""

    arity = 2

    @property
    def depth(self) -> int:
        """How many products are in each sum."""
        return math.prod(self.operands[1].type.shape[:-1])

    @property
    def flops(self) -> int:
        return 2 * self.result.type.size * self.depth

    @property
    def is_low_pass(self) -> bool:
        """Whether it only adds digits to another's result, and so is no useful work."""
        return self.source is not None and self.source.scope.endswith(LOW_PASS)

    @property
    def accumulator_format(self) -> Format:
        a, b = (x.type.format for x in self.operands[:2])
        for fmt in (a, b):
            if fmt in (INT32, UINT32, BOOL):
                raise Error(f"the MXU takes no {fmt} operands; cast them to int8, bf16 or f32")
        return F32 if a.is_float or b.is_float else INT32


class Dot(Contraction):
    """Of two matrices, in a kernel."""

    opcode = "dot"
    traits = frozenset({Trait.KERNEL_ONLY, Trait.IGNORES_ZERO_SIGN})

    def result_types(self) -> list[Shape]:
        a, b = self.operand_types
        if a.ndim != 2 or b.ndim != 2:
            raise Error(f"a dot in a kernel takes two matrices, not {a} and {b}")
        if a.shape[1] != b.shape[0]:
            raise Error(f"cannot multiply {a} by {b}: {a.shape[1]} columns meet {b.shape[0]} rows")
        return [Shape((a.shape[0], b.shape[1]), self.accumulator_format)]

    def evaluate(self, *operands: HostArray) -> HostArray:
        a, b = operands
        return a @ b


class DotGeneral(Contraction):
    """The result has the batch axes, then the first operand's others, then the second's."""

    opcode = "dot_general"
    traits = _IN_A_GRAPH
    contracting: tuple[Ints, Ints]
    batch: tuple[Ints, Ints]

    @property
    def depth(self) -> int:
        return math.prod(self.operands[1].type.shape[axis] for axis in self.contracting[1])

    def free_axes(self, side: int) -> list[int]:
        """Those of an operand that are neither batched nor contracted."""
        taken = self.batch[side] + self.contracting[side]
        return [axis for axis in range(self.operands[side].type.ndim) if axis not in taken]

    def result_types(self) -> list[Shape]:
        types, batch, contracting = self.operand_types, self.batch, self.contracting
        paired = []
        for side, kind in enumerate(types):
            axes = batch[side] + contracting[side]
            if len(set(axes) & set(range(kind.ndim))) < len(axes):
                raise Error(f"a dot cannot pair the axes {axes} of {kind}")
            paired.append([[kind.shape[axis] for axis in x[side]] for x in (batch, contracting)])
        if paired[0] != paired[1]:
            raise Error(
                f"cannot multiply {types[0]} by {types[1]}: axes {batch[0] + contracting[0]} of "
                f"the first must be as long as axes {batch[1] + contracting[1]} of the second"
            )
        free = [types[side].shape[axis] for side in (0, 1) for axis in self.free_axes(side)]
        return [Shape(paired[0][0] + free, self.accumulator_format)]

    def evaluate(self, *operands: HostArray) -> HostArray:
        stacks, free = [], []
        for x, lead, inner in zip(operands, self.batch, self.contracting, strict=True):
            others = [axis for axis in range(x.ndim) if axis not in (*lead, *inner)]
            sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (lead, others, inner)]
            stacks.append(x.transpose(*lead, *others, *inner).reshape(sizes))
            free += [x.shape[axis] for axis in others]
        product = matmul(stacks[0], stacks[1].mT)
        return product.reshape([operands[0].shape[axis] for axis in self.batch[0]] + free)


class Convolution(Contraction):
    """Of images [batch, *space, in] with filters [*space, in / groups, out]."""

    opcode = "convolution"
    traits = _IN_A_GRAPH
    strides: Ints
    padding: Padding
    dilations: Ints
    groups: int
    # Where zeros were put between the pixels, how many taps meet the others.
    useful_taps: int | None = field(default=None, metadata={"range": (1, 2**64)})

    def result_types(self) -> list[Shape]:
        (x, w), groups = self.operand_types, self.groups
        suits = x.ndim == w.ndim >= 3 and groups >= 1
        if not suits or x.shape[-1] != w.shape[-2] * groups or w.shape[-1] % groups:
            raise Error(
                "a convolution takes shapes (batch, *space, in) and (*space, in / groups, out), "
                f"not {x.shape} and {w.shape} with groups={groups}"
            )
        space = window_places(
            self.opcode, x.shape[1:-1], w.shape[:-2], self.strides, self.padding, self.dilations
        )
        return [Shape((x.shape[0], *space, w.shape[-1]), self.accumulator_format)]

    def evaluate(self, *operands: HostArray) -> HostArray:
        x, w = operands
        return convolution(x, w, self.strides, self.padding, self.dilations, self.groups)


def matmul(a: HostArray, b: HostArray) -> HostArray:
    """NumPy is slow on integers. The MXU's have at most 16 bits, so float64 holds their sums."""
    are_integers = all(type(x) is np.ndarray and x.dtype == np.int32 for x in (a, b))
    if not are_integers or a.shape[-1] > _EXACT_DEPTH:
        return a @ b
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(np.int32)


def convolution(
    x: HostArray, w: HostArray, strides: Axes, padding: Widths, dilations: Axes, groups: int = 1
) -> HostArray:
    x = pad(x, 0, [(0, 0), *padding, (0, 0)])
    boxes = tap_slices(x.shape, (1, *w.shape[:-2], 1), (1, *strides, 1), (1, *dilations, 1))
    patches = np.stack([x[box] for box in boxes], -2)
    parts = zip(np.split(patches, groups, -1), np.split(w, groups, -1), strict=True)
    products = [np.tensordot(a, b.reshape(-1, *b.shape[-2:]), 2) for a, b in parts]
    return np.concatenate(products, -1)
