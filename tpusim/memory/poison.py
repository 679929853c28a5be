"""Poison: what memory holds before it is written, and a block holds past its array's edge.

A byte beside each element says where its poison came from. Poison spreads to every result that
depends on it, the higher code winning, and matters only when it reaches an address, a branch or
the program's result. A load *tags* the poison that it meets with its *site*: a buffer and a line.

Poison that was in HBM when a kernel started is *inherited*. Its codes are the run's, not the
kernel's, and it is never tagged. It has real bits under it, and as the kernel's own poison always
wins over it, so has everything that carries such a code.
"""

from tpusim.jit import inlined

POISON_WORD = -1  # all ones: a NaN in every float format

UNWRITTEN, PADDING = 1, 2  # codes before a load has tagged them; 0 is clean
FIRST_INHERITED, FIRST_TAGGED = 3, 33
UNKNOWN = 255  # a value that a run for timing alone has not computed
MAX_SITES = 110


@inlined
def is_inherited(code: int) -> bool:
    return (code >= FIRST_INHERITED) & (code < FIRST_TAGGED)


def site_tag(site: int) -> int:
    """What a load adds to an untagged code."""
    return FIRST_TAGGED - UNWRITTEN + 2 * min(site, MAX_SITES)


def untagged(code: int) -> tuple[int | None, bool]:
    """The site that tagged a code, if any did, and whether the poison is padding."""
    return (code - FIRST_TAGGED) // 2 if code >= FIRST_TAGGED else None, code % 2 == 0
