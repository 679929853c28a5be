"""Where in VMEM a window's rows are, as far as that is known before the kernel runs."""

from tpusim.ir import Value, Window
from tpusim.memory.layout import LANES


def fixed_offset(window: Window) -> int:
    """The elements that the window's constant starts skip."""
    pairs = zip(window.starts, window.seen.strides, strict=True)
    return sum((start.constant or 0) * stride for start, stride in pairs)


def skipped_lanes(window: Window) -> int:
    """How far past a multiple of 128 lanes it starts. A traced start must add whole vregs."""
    return fixed_offset(window) % window.buffer.type.shape[-1] % LANES


def moving_starts(window: Window) -> tuple[list[tuple[Value, int]], list[tuple[Value, int]]]:
    """The traced starts that step by rows of the buffer, and the rest, which step by elements."""
    columns, last = window.buffer.type.shape[-1], len(window.starts) - 1
    by_rows, by_elements = [], []
    for axis, (start, stride) in enumerate(zip(window.starts, window.seen.strides, strict=True)):
        if start.constant is None and axis < last and stride % columns == 0:
            by_rows.append((start, stride // columns))
        elif start.constant is None:
            by_elements.append((start, stride))
    return by_rows, by_elements
