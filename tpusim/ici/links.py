"""The links of a slice during one run. Like a chip's DMA queues, they outlive each kernel."""

from collections.abc import Mapping

import numpy as np

from tpusim.ici.logical_mesh import device_chips
from tpusim.ici.topology import Slice


class Links:
    def __init__(self, slice_: Slice, mesh: Mapping[str, int]) -> None:
        self.slice, self.mesh = slice_, mesh
        self.chips = device_chips(slice_, mesh)  # of each device, in the mesh's order
        self.free = np.zeros(slice_.chips * slice_.ports, np.int64)  # each link's first free cycle
        self.kernel_bytes = np.zeros_like(self.free)  # that each has carried for kernels
