"""What to quantise, and how."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from numpy.typing import DTypeLike

from tpusim.errors import Error
from tpusim.ir import Op, ops
from tpusim.ir.source_locations import warn
from tpusim.numerics.formats import BF16, E2M1, E4M3, E4M3B11, E5M2, INT4, INT8, Format, format_of
from tpusim.numerics.integers import is_integer
from tpusim.quantizer.operands import stored_block

NARROW = (INT8, INT4, E4M3, E5M2, E4M3B11, E2M1)
_FEW_ROWS = 16


@dataclass(frozen=True)
class Recipe:
    weights: Format | None
    activations: Format | None
    block: int | None = None
    keep: tuple[str, ...] = ()  # names of the layers to leave in bf16
    scaled: bool = True  # or else FP8 and FP4 are plain casts, as 16 bits always are

    def scales(self, fmt: Format | None) -> bool:
        return self.scaled and fmt in NARROW

    def keeps(self, op: Op) -> bool:
        return any(names(pattern, op) for pattern in self.keep)


def checked_recipe(
    weights: DTypeLike | Format | None,
    activations: DTypeLike | Format | None,
    block: int | None,
    keep: str | Iterable[str],
) -> Recipe:
    if block is not None and not (is_integer(block) and block >= 1):
        raise Error(f"block is {block!r}; give how many elements of K share a scale, such as 128")
    if block and weights is not None and (step := stored_block(int(block))) < min(block, _FEW_ROWS):
        warn(
            f"block={block} does not line up with the chip's tiles, so a weight stores a scale for "
            f"every {step} of its rows, which is slow; use a power of two"
        )
    patterns = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise Error(f"keep is {keep!r:.60}; it takes names of layers, as in keep=['lm_head']")
    formats = _narrow("weights", weights), _narrow("activations", activations)
    return Recipe(*formats, block and int(block), tuple(map(str, patterns)))


def _narrow(role: str, dtype: DTypeLike | Format | None) -> Format | None:
    if dtype is None:
        return None
    choices = f"{', '.join(map(str, NARROW))}, bf16, or None to leave them as they are"
    try:
        fmt = format_of(dtype)
    except Error:
        fmt = None
    if fmt not in (*NARROW, BF16):
        raise Error(f"cannot quantise {role} to {dtype!r}; choose one of {choices}")
    return fmt


def layer_of(op: Op) -> str:
    """The name of a product's layer: its scope, or else its source line."""
    return next(iter(_names(op)), op.opcode)


def names(pattern: str, op: Op) -> bool:
    """A plain name takes in the layers inside it. One with wildcards must match a whole name."""
    return any(
        name == pattern
        or name.startswith((f"{pattern}.", f"{pattern}/"))
        or fnmatchcase(name, pattern)
        for name in _names(op) or [op.opcode]
    )


def _names(op: Op) -> Sequence[str]:
    if op.source is None:
        return []
    scope = op.source.scope.removesuffix(ops.LOW_PASS).rstrip("/")
    return [scope] * bool(scope) + [str(op.source)]
