"""The shadows of a launch's arrays, as the host sees them. `tpusim.engines.hbm` has the layout."""

import mmap
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpusim.engines.faults import MAX_CORES
from tpusim.engines.hbm import CORE_SHIFT, HEADER_BYTES, IS_DIRTY, STEP_SHIFT
from tpusim.engines.shared_state import Control
from tpusim.mxu.unit import Poison

_MAX_ALLOCATED_BYTES = 1 << 16  # `calloc` may clear its pages, so larger shadows are mapped


class Write(NamedTuple):
    """A DMA to HBM."""

    core: int
    remaining: int  # grid steps in the core's span
    op: int


class Shadow:
    """A poison code for each element of an array, flat, and clean to begin with."""

    def __init__(self, elements: int) -> None:
        size = HEADER_BYTES + elements
        if size <= _MAX_ALLOCATED_BYTES:
            self.memory = np.zeros(size, np.uint8)
        else:
            self.memory = np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
        self.header = self.memory[:HEADER_BYTES].view(np.int64)

    @property
    def is_dirty(self) -> bool:
        """Whether it has ever held poison."""
        return bool(self.header[IS_DIRTY])

    @property
    def codes(self) -> Poison:
        return self.memory[HEADER_BYTES:]

    def codes_to_write(self) -> Poison:
        self.header[IS_DIRTY] = 1
        return self.codes

    def first_write(self, code: int) -> Write | None:
        """The first DMA whose worst poison had this code, if there was one."""
        if not (time := int(self.header[code])):
            return None
        rank, rest = divmod(time, 1 << CORE_SHIFT)
        return Write(MAX_CORES - rank, *divmod(rest, 1 << STEP_SHIFT))


@dataclass
class Shadows:
    """What a run needs in order to follow poison through a launch."""

    of_arrays: list[Shadow | None]
    finished: Control | None = None  # as the kernel left it, which tells what was written
