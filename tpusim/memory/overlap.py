"""Whether two windows share any bits."""

from tpusim.jit import inlined, jitable
from tpusim.memory.layout import MAX_RANK
from tpusim.memory.windows import LAST, Origin, Window, first_element, row_count, row_start, size


@inlined
def overlap(window: Window, origin: Origin, other: Window, other_origin: Origin) -> bool:
    if window.buffer != other.buffer:
        return False
    if window.view_number != other.view_number:
        if window.bits < other.bits:
            return _views_overlap(other, other_origin, window, origin)
        return _views_overlap(window, origin, other, other_origin)
    meet = True
    for axis in range(window.first_axis, MAX_RANK):
        meet &= -size(other_origin, axis) < other_origin[axis] - origin[axis] < size(origin, axis)
    return meet


@inlined
def _lines(window: Window, origin: Origin) -> tuple[int, int]:
    """The first line that a window touches and the one past its last, in bits down a column."""
    last = first = first_element(window, origin)
    for axis in range(window.first_axis, MAX_RANK):
        last += (size(origin, axis) - 1) * window.strides[axis]
    return first // window.columns * window.bits, (last // window.columns + 1) * window.bits


@jitable
def _views_overlap(wide: Window, origin: Origin, narrow: Window, narrow_origin: Origin) -> bool:
    (top, bottom), (other_top, other_bottom) = _lines(wide, origin), _lines(narrow, narrow_origin)
    if bottom <= other_top or other_bottom <= top:
        return False
    parts, width = wide.bits // narrow.bits, size(origin, LAST)
    first = first_element(narrow, narrow_origin)
    for row in range(row_count(wide, origin)):
        start = row_start(wide, origin, row)
        line, column = divmod(start + origin[LAST], wide.columns)
        for part in range(parts if start >= 0 else 0):
            # How far this row's end is past the start of the last narrow row that begins by then.
            past = (line * parts + part) * wide.columns + column + width - 1 - first
            for axis in range(narrow.first_axis, LAST if past > 0 else 0):
                stride = narrow.strides[axis]
                past -= min(size(narrow_origin, axis) - 1, past // stride) * stride
            if 0 <= past < width + size(narrow_origin, LAST) - 1:
                return True
    return False
