"""Which of a buffer's elements a view's are, for tools that hold the buffer as an array."""

import numpy as np
from numpy.typing import NDArray

from tpusim.ir.graph import Window
from tpusim.ir.types import Box


def stored_elements(window: Window, box: Box) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For a box in the window's view: the flat index of each stored element that it has bits of,
    and the lowest of those bits. A last axis is added, over an element's parts."""
    (kind, strides), stored = window.seen, window.buffer.type
    grids = np.ix_(*(np.arange(edge.start, edge.stop) for edge in box))
    elements = sum(grid * stride for grid, stride in zip(grids, strides, strict=True))
    rows, columns = np.divmod(np.asarray(elements)[..., None], stored.shape[-1])
    bits = rows * kind.format.bits + np.arange(0, kind.format.bits, stored.format.bits)
    return bits // stored.format.bits * stored.shape[-1] + columns, bits % stored.format.bits
