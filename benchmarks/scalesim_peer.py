"""Run SCALE-Sim, in its own environment. Its buffers are large and it writes no traces.

    scalesim_peer.py SIZE    prints the seconds of a SIZE³ GEMM on 128×128, weight-stationary
    scalesim_peer.py JSON    prints `simulate(**JSON)` as JSON

Imports, reading the inputs and a small first run are left out of the time.
"""

import json
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ARRAY_SIZE = 128
CONFIG = """
[general]
run_name = gemm

[architecture_presets]
ArrayHeight = {rows}
ArrayWidth = {cols}
Dataflow = {dataflow}
IfmapSramSzkB = 6144
FilterSramSzkB = 6144
OfmapSramSzkB = 2048
IfmapOffset = 0
FilterOffset = 10000000
OfmapOffset = 20000000
ReadRequestBuffer = 32
WriteRequestBuffer = 32

[layout]
IfmapCustomLayout = False
IfmapSRAMBankBandwidth = 10
IfmapSRAMBankNum = 10
IfmapSRAMBankPort = 2
FilterCustomLayout = False
FilterSRAMBankBandwidth = 10
FilterSRAMBankNum = 10
FilterSRAMBankPort = 2

[sparsity]
SparsitySupport = False

[run_presets]
InterfaceBandwidth = CALC
UseRamulatorTrace = False
"""


def simulate(
    topology: str,
    is_gemm: bool = False,
    rows: int = ARRAY_SIZE,
    cols: int = ARRAY_SIZE,
    dataflow: str = "ws",
    max_seconds: float | None = None,
) -> tuple[float, list[int], bool]:
    """The seconds, the stall-free cycles of each layer that ended, and whether they all did."""
    from scalesim.scale_sim import scalesim

    config = CONFIG.format(rows=rows, cols=cols, dataflow=dataflow)
    inputs = {"config": config, "topology": topology, "layout": "Layer,\n"}
    with tempfile.TemporaryDirectory() as folder:
        for name, text in inputs.items():
            Path(folder, name).write_text(text)
        paths = {name: str(Path(folder, name)) for name in inputs}
        simulator = scalesim(save_disk_space=True, verbose=False, input_type_gemm=is_gemm, **paths)
        start, finished = time.perf_counter(), False
        with suppress(TimeoutError):
            if max_seconds:
                signal.signal(signal.SIGALRM, _stop)
                signal.setitimer(signal.ITIMER_REAL, max_seconds)
            simulator.run_scale(folder)
            if max_seconds:
                signal.setitimer(signal.ITIMER_REAL, 0)
            finished = True
        seconds = time.perf_counter() - start
    layers = simulator.runner.single_layer_sim_object_list
    reports = [layer.get_compute_report_items() for layer in layers if layer.runs_ready]
    return seconds, [int(total - stalls) for _, total, stalls, *_ in reports], finished


def _stop(*_: object) -> None:
    raise TimeoutError


def gemm_seconds(size: int) -> float:
    seconds, (cycles,), _ = simulate(f"Layer,M,N,K,\ngemm,{size},{size},{size},\n", is_gemm=True)
    if cycles < size**3 / ARRAY_SIZE**2:
        raise AssertionError(f"SCALE-Sim counts {cycles} cycles, too few for the whole GEMM")
    return seconds


if __name__ == "__main__":
    gemm_seconds(16)
    request = json.loads(sys.argv[1])
    print(json.dumps(gemm_seconds(request) if isinstance(request, int) else simulate(**request)))
