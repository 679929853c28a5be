"""Which inputs keep their values when a program is only timed."""

import math

from tpusim.numerics.formats import BOOL, INT16, INT32, UINT8, UINT16, UINT32, Format

MAX_INDICES = 1 << 22


def holds_indices(fmt: Format) -> bool:
    """Whether it is a format of lengths, offsets and masks, and not one of quantised data."""
    return fmt in (INT32, UINT32, INT16, UINT16, UINT8, BOOL)


def may_affect_timing(shape: tuple[int, ...], fmt: Format) -> bool:
    """Whether an input looks like what branches and addresses depend on: indices, lengths, masks,
    or a single number. It goes by type alone, so it can be asked before a file is read."""
    return math.prod(shape) <= (MAX_INDICES if holds_indices(fmt) else 1)
