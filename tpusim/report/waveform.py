"""A mesh's history as a Value Change Dump (IEEE 1364), for a viewer such as GTKWave."""

from typing import IO

import numpy as np
from vcd.writer import VCDWriter

from tpusim.mxu.history import History


def write_vcd(stream: IO[str], history: History) -> None:
    """One unit of time is one cycle."""
    planes = {"weight": history.weights, "shadow": history.shadow}
    for lane in range(history.valid.shape[1]):
        suffix = f"_lane{lane}" if lane else ""
        planes[f"valid{suffix}"] = history.valid[:, lane]
        planes[f"activation{suffix}"] = history.activations[:, lane]
        planes[f"partial_sum{suffix}"] = history.partial_sums[:, lane]

    comment = f"{history.title}. One unit of time is one cycle."
    comment = comment.encode("ascii", "replace").decode().replace("$", "?")  # $ starts a keyword
    writer = VCDWriter(stream, "1 ns", "", comment, "tpusim", init_timestamp=history.cycles.start)
    scopes = [("mxu", f"row{k}", f"col{c}") for k in history.rows for c in history.cols]
    signals = []
    for name, plane in planes.items():
        values = plane.reshape(len(plane), -1)
        kind, size = ("wire", 1) if plane.dtype == np.bool_ else ("real", 64)
        firsts = zip(scopes, values[0].tolist(), strict=True)
        signals.append(([writer.register_var(s, name, kind, size, x) for s, x in firsts], values))

    for index, cycle in enumerate(history.cycles[1:], 1):
        for variables, values in signals:
            bits = values.view(f"u{values.itemsize}")  # a NaN that stays is no change
            changed = np.flatnonzero(bits[index] != bits[index - 1])
            for pe, value in zip(changed.tolist(), values[index, changed].tolist(), strict=True):
                writer.change(variables[pe], cycle, value)
    writer.close(history.cycles.stop)
