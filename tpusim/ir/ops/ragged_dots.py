"""Dots whose rows fall into consecutive groups, with sizes that are known only at run time."""

from dataclasses import field

import numpy as np

from tpusim.errors import Error
from tpusim.ir.ops.dots import Contraction
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape
from tpusim.numerics.formats import F32, INT32, Format, HostArray


class RaggedContraction(Contraction):
    """Takes two operands and the groups' sizes. Its sums are rounded to `format` once, at the end.

    A negative size counts as 0, and a group ends with the rows.
    """

    arity = 3
    traits = frozenset({Trait.GRAPH_ONLY, Trait.ROUNDS, Trait.IGNORES_ZERO_SIGN, Trait.INDIRECT})
    format: Format

    @property
    def rows(self) -> int:
        return self.operands[0].type.shape[0]

    @property
    def groups(self) -> int:
        return self.operands[2].type.size

    def _result(self, shape: tuple[int, ...], is_scaled: bool = False) -> list[Shape]:
        sizes, sums = self.operands[2].type, self.accumulator_format
        self.require(sizes.ndim == 1 and sizes.format is INT32, "a vector of int32 sizes")
        is_float = is_scaled or sums is F32
        holds = self.format.is_float if is_float else self.format is INT32
        self.require(holds, "a float result, or int32 from integers with no scales")
        return [Shape(shape, self.format)]

    def _spans(self, sizes: HostArray) -> list[slice]:
        ends = np.cumsum([max(size, 0) for size in sizes.tolist()]).clip(max=self.rows).tolist()
        return list(map(slice, [0, *ends], ends))


class RaggedDot(RaggedContraction):
    """Each group of the rows of [m, k] times its own matrix. Rows past the last group give zeros.

    The matrices are [groups, k, n], or [groups, n, k] if they contract along axis 2. Scales of
    [groups, blocks, n] for the matrices may follow, and then scales of [m, blocks] for the rows.
    They multiply the sum over each block of K. The last block may be shorter than the others.
    """

    opcode, variadic = "ragged_dot", True
    contracting: int = field(metadata={"range": (1, 2)})
    block: int | None = field(default=None, metadata={"range": (1, 2**31)})  # or else all of K

    @property
    def depth(self) -> int:
        return self.operands[0].type.shape[1]

    @property
    def blocks(self) -> int:
        return -(-self.depth // (self.block or self.depth))

    def result_types(self) -> list[Shape]:
        x, w, sizes, *scales = self.operand_types
        matrices = f"(groups, {'k, n' if self.contracting == 1 else 'n, k'})"
        suits = (x.ndim, w.ndim) == (2, 3) and x.shape[1] == w.shape[self.contracting]
        if not suits or sizes.shape != w.shape[:1]:
            raise Error(
                f"a ragged dot takes shapes (m, k), {matrices} and (groups,), not {x.shape}, "
                f"{w.shape} and {sizes.shape}"
            )
        m, n = x.shape[0], w.shape[3 - self.contracting]
        wanted = [(self.groups, self.blocks, n), (m, self.blocks)][: len(scales)]
        holds = [s.shape for s in scales] == wanted and all(s.format.is_float for s in scales)
        self.require(holds, f"float scales of the shapes {wanted}")
        self.require(bool(scales) or not self.block, "scales for its blocks")
        return self._result((m, n), is_scaled=bool(scales))

    def evaluate(self, *operands: HostArray) -> HostArray:
        x, w, sizes, *scales = operands
        spans, size = self._spans(sizes), self.block or self.depth
        matrices = w if self.contracting == 1 else w.mT

        def term(group: int, block: int) -> HostArray:
            rows, inner = spans[group], slice(block * size, (block + 1) * size)
            sums: HostArray = x[rows, inner] @ matrices[group, inner]
            if scales:
                sums = sums.astype(scales[0].dtype) * scales[0][group, block]
            return sums * scales[1][rows, block, None] if scales[1:] else sums

        busy = [group for group, span in enumerate(spans) if span.start < span.stop] or [0]
        parts = [sum((term(g, b) for b in range(1, self.blocks)), term(g, 0)) for g in busy]
        return np.pad(np.concatenate(parts), [(0, self.rows - spans[-1].stop), (0, 0)])


class RaggedTransposedDot(RaggedContraction):
    """Of [m, k] and [m, n], gives [groups, k, n]: `a.T @ b` over each group's rows.

    That is the gradient of a ragged dot's matrices.
    """

    opcode = "ragged_transposed_dot"

    @property
    def depth(self) -> int:
        return self.rows

    @property
    def flops(self) -> int:
        return super().flops // self.groups

    def result_types(self) -> list[Shape]:
        a, b, _ = self.operand_types
        self.require(a.ndim == b.ndim == 2 and b.shape[0] == self.rows, "matrices of equal height")
        return self._result((self.groups, a.shape[1], b.shape[1]))

    def evaluate(self, *operands: HostArray) -> HostArray:
        a, b, sizes = operands
        return np.stack([a[span].T @ b[span] for span in self._spans(sizes)])
