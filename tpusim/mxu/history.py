"""The registers of some of a mesh's PEs, over consecutive cycles."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tpusim.mxu.mesh_state import Floats
from tpusim.numerics.formats import HostArray


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """Each array's first axis follows `cycles`, and its last two follow `rows` and `cols`."""

    title: str
    cycles: range
    rows: range
    cols: range
    weights: Floats
    shadow: HostArray
    activations: Floats  # [cycle, lane, row, col], like the next two
    partial_sums: HostArray
    valid: NDArray[np.bool_]  # where a row is passing
