"""Which inputs keep their values when a program is only timed."""

import math

from tpusim.numerics.formats import BOOL, INT32, Format

MAX_INDICES = 1 << 22


def may_affect_timing(shape: tuple[int, ...], fmt: Format) -> bool:
    """Whether an input looks like what branches and addresses depend on: indices, lengths, masks,
    or a single number. It goes by type alone, so it can be asked before a file is read."""
    return math.prod(shape) <= (MAX_INDICES if fmt in (INT32, BOOL) else 1)
