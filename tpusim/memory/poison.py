"""Poison: what memory holds before it is written, and a block holds past its array's edge.

Poison has fixed bits, and a byte beside each element says where it came from. It spreads to every
result that depends on it, the higher code winning, and is a fault only when it reaches an output,
an address or a branch. A load *tags* the poison that it meets with its *site*: a buffer and a line.
"""

POISON_WORD = -1  # all ones: a NaN in every float format

UNWRITTEN, PADDING = 1, 2  # codes before a load has tagged them; 0 is clean
UNKNOWN = 255  # a value that a run for timing alone has not computed
MAX_SITES = 125


def site_tag(site: int) -> int:
    """What a load adds to an untagged code."""
    return 2 + 2 * min(site, MAX_SITES)


def untagged(code: int) -> tuple[int | None, bool]:
    """The site that tagged a code, if any did, and whether the poison is padding."""
    return (code - 3) // 2 if code > PADDING else None, code % 2 == 0
