"""Reads and writes views of a buffer that is held in float64. A bitcast rounds it first."""

import numpy as np
from numpy.typing import NDArray

from tpusim.ir import Window
from tpusim.ir.types import Box
from tpusim.ir.view_elements import stored_elements
from tpusim.numerics.formats import Format, HostArray
from tpusim.validator.floats import floats_widened


def read_view(memory: HostArray, window: Window, box: Box) -> HostArray:
    stored, seen = window.buffer.type.format, window.type.format
    places, shifts = stored_elements(window, box)
    if stored is seen:
        return np.asarray(memory.flat[places[..., 0]])
    parts = _bits(np.asarray(memory.flat[places]), stored) >> shifts
    return _values((parts << np.arange(0, seen.bits, stored.bits)).sum(axis=-1), seen)


def write_view(memory: HostArray, window: Window, box: Box, values: HostArray) -> None:
    stored, seen = window.buffer.type.format, window.type.format
    places, shifts = stored_elements(window, box)
    values = np.reshape(values, (*places.shape[:-1], 1))
    if stored is seen:
        memory.flat[places] = values
        return
    mask = (1 << min(seen.bits, stored.bits)) - 1
    fields = _bits(values, seen) >> np.arange(0, seen.bits, stored.bits) & mask
    for shift in np.unique(shifts):  # so that no stored element is assigned twice at once
        here = shifts == shift
        kept = _bits(np.asarray(memory.flat[places[here]]), stored) & ~(mask << shift)
        memory.flat[places[here]] = _values(kept | fields[here] << shift, stored)


def _bits(values: HostArray, fmt: Format) -> NDArray[np.int64]:
    return values.astype(fmt.dtype).view(f"u{fmt.itemsize}").astype(np.int64) & (1 << fmt.bits) - 1


def _values(bits: NDArray[np.int64], fmt: Format) -> HostArray:
    return floats_widened((bits & (1 << fmt.bits) - 1).astype(f"u{fmt.itemsize}").view(fmt.dtype))
