"""Poison: what memory holds before it is written, and a block holds past its array's edge.

A byte beside each element says where its poison came from. Poison spreads to every result that
depends on it, the higher code winning, and matters only when it reaches an address, a branch or
the program's result. A load *tags* the poison that it meets with its *site*: a buffer and a line.

Poison that was in HBM when a kernel started is *inherited*. Its codes are the run's, not the
kernel's, and it is never tagged. It has real bits under it, and as the kernel's own poison always
wins over it, so has everything that carries such a code.

The padding of an array's last tiles in HBM is like that too. It holds zeros, since kernels that run
on TPUs count on its being finite.
"""

from tpusim.jit import inlined

POISON_WORD = -1  # all ones: a NaN in every float format

UNWRITTEN, PADDING = 1, 2  # codes before a load has tagged them; 0 is clean
TILE_PADDING = 3
FIRST_INHERITED, FIRST_TAGGED = 4, 33
UNKNOWN = 255  # a value that a run for timing alone has not computed
MAX_SITES = 110


def is_inherited(code: int) -> bool:
    return FIRST_INHERITED <= code < FIRST_TAGGED


@inlined
def has_real_bits(code: int) -> bool:
    return (code >= TILE_PADDING) & (code < FIRST_TAGGED)


@inlined
def past_the_edge(is_manual: bool) -> tuple[int, int]:
    """The word and the code that a DMA reads there. A kernel's own stay within the last tile."""
    return (0, TILE_PADDING) if is_manual else (POISON_WORD, PADDING)


def site_tag(site: int) -> int:
    """What a load adds to an untagged code."""
    return FIRST_TAGGED - UNWRITTEN + 2 * min(site, MAX_SITES)


def untagged(code: int) -> tuple[int | None, bool]:
    """The site that tagged a code, if any did, and whether the poison is padding."""
    return (code - FIRST_TAGGED) // 2 if code >= FIRST_TAGGED else None, code % 2 == 0
