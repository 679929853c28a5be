"""Which formats a chip's MXUs take, on which side and how fast, and what stands in for the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from tpusim.errors import Error
from tpusim.numerics import formats
from tpusim.numerics.formats import BF16, HOLDS_EXACTLY, INT8, UINT8, Format, format_of

MAIN_DTYPES = ("bf16", "e4m3", "e5m2", "int8")
DTYPES = (*MAIN_DTYPES, "e4m3b11", "e2m1", "uint8", "int4", "uint4")
# How an entry of `dtypes` says that a format is taken as it is, and at what multiple of the rate.
SPEEDUPS = {"native": 1, "double": 2, "quadruple": 4, "octuple": 8}
SUPPORTS = (*SPEEDUPS, "widened", "refused")

_IN_BF16_TERMS = (formats.F32, formats.F16)
IN_DIGITS = (UINT8, formats.INT16, formats.UINT16)  # unless the MXU has a format that holds one


@dataclass(frozen=True)
class MxuFormats:
    """The figures of a `Chip` that bear on its operands. The left one's rows stream through."""

    chip: str
    dtypes: Mapping[str, str]
    integer_rows: bool
    widens_rows: bool

    def speedup(self, fmt: Format) -> int:
        """0 for a format that the MXU does not take as it is."""
        return SPEEDUPS.get(self._support(fmt), 0)

    def multiplies(self, left: Format, right: Format) -> bool:
        left, right = (BF16 if fmt is formats.F32 else fmt for fmt in (left, right))
        if not (self.speedup(left) and self.speedup(right)):
            return False
        if left.is_float and right.is_float:
            return self.widens_rows or left.bits >= right.bits
        if not self.integer_rows:
            return left.is_float
        return not (left.is_float or right.is_float) and left.bits == right.bits

    def chosen(self, left: Format, right: Format) -> tuple[Format, Format]:
        """The formats in which to multiply a program's operands, unless the chip refuses them."""
        floats = [fmt for fmt in (left, right) if fmt.is_float]
        refused = [fmt for fmt in floats or (left, right) if self._is_refused(fmt)]
        if len(refused) >= (1 if floats else 2):  # an integer may follow the other operand
            raise Error(self._refusal(refused[0]))
        return self.cheapest(left, right)

    @lru_cache(maxsize=256)  # noqa: B019  (it keeps only a few small values alive)
    def cheapest(self, left: Format, right: Format) -> tuple[Format, Format]:
        """Of the MXU's pairs that hold these: one with the fewest casts, and then the fastest."""
        pairs = product(self._holders(left), self._holders(right))
        taken = [(a, b) for a, b in pairs if a is b or self.multiplies(a, b)]
        if not taken:
            raise Error(self._refusal(right if self.speedup(left) else left))
        return max(taken, key=lambda x: ((x[0] is left) + (x[1] is right), self.rate(*x)))

    def rate(self, left: Format, right: Format) -> int:
        """As a multiple of the MXU's own, for formats that it takes."""
        return min(self.speedup(left), self.speedup(right))

    def _holders(self, fmt: Format) -> list[Format]:
        """The MXU's formats that hold every value of `fmt`, or else of its terms or digits."""
        part = BF16 if fmt in _IN_BF16_TERMS else UINT8 if fmt in IN_DIGITS else fmt
        direct = [x for x in map(format_of, DTYPES) if self.speedup(x)]
        holders = [x for x in direct if x is part or part in HOLDS_EXACTLY.get(x, ())]
        if not holders and fmt in IN_DIGITS:
            return self._holders(INT8)
        return sorted(holders, key=lambda holder: holder.is_float)

    def _support(self, fmt: Format) -> str:
        return self.dtypes.get(fmt.name, "refused")

    def _is_refused(self, fmt: Format) -> bool:
        return self.dtypes.get(_entry(fmt), "refused") == "refused"

    def _refusal(self, fmt: Format) -> str:
        taken = [name for name in ("f32", *MAIN_DTYPES) if not self._is_refused(format_of(name))]
        taken += [x for x in DTYPES if x not in MAIN_DTYPES and self.speedup(format_of(x))]
        fix = "cast the operand" if len(taken) > 1 else f"cast the operand to {taken[0]}"
        if _entry(fmt) in DTYPES:
            support = "widened" if "bf16" in taken else "native"
            fix += f', or use a chip with dtypes={{"{_entry(fmt)}": "{support}"}}'
        return f"the MXU of {self.chip} takes no {fmt} operands, only {', '.join(taken)}; {fix}"


def _entry(fmt: Format) -> str:
    """The entry of `dtypes` that governs a format."""
    return (BF16 if fmt in _IN_BF16_TERMS else UINT8 if fmt in IN_DIGITS else fmt).name
