"""`run_topology`: the layers of a SCALE-Sim topology, on a bare array or on a whole chip."""

import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tpusim.chips import ChipLike
from tpusim.errors import Error, prefixing_errors
from tpusim.importers.scalesim import is_config
from tpusim.importers.scalesim.config import Config, read_config
from tpusim.importers.scalesim.layer_shapes import ConvAxis, Layer
from tpusim.importers.scalesim.topology_file import read_topology
from tpusim.ir.types import Shape
from tpusim.kernels import conv2d, matmul
from tpusim.mxu import SystolicArray
from tpusim.mxu.cycle_counts import count_matmuls
from tpusim.numerics.formats import format_of
from tpusim.report.scalesim import topology_report
from tpusim.runtime.options import check_options
from tpusim.runtime.result import FORMAT
from tpusim.runtime.run import run
from tpusim.trace.tracer import DTypeLike


@dataclass(frozen=True, kw_only=True)
class LayerRun:
    """A row of the file, which is one or more matmuls (M × K)(K × N)."""

    name: str
    line: int
    kind: str  # "conv", "depthwise" or "gemm"
    m: int
    n: int
    k: int
    products: int  # the number of matmuls
    flops: int
    cycles: int
    utilization: float
    # On a bare array:
    tiles: int | None = None
    mapping_efficiency: float | None = None
    drain_cycles: int | None = None
    scalesim_cycles: int | None = None
    # On a whole chip:
    seconds: float | None = None
    hbm_bytes: int | None = None
    bound: str | None = None


@dataclass(frozen=True, eq=False)
class TopologyResult:
    """The layers, run one after another. It prints as the report."""

    layers: tuple[LayerRun, ...] = field(repr=False)
    notes: tuple[str, ...]  # what the files hold that was ignored
    _setup: dict[str, object] = field(repr=False)

    @property
    def cycles(self) -> int:
        return sum(layer.cycles for layer in self.layers)

    @property
    def utilization(self) -> float:
        return sum(layer.utilization * layer.cycles for layer in self.layers) / self.cycles

    def to_dict(self) -> dict[str, Any]:
        """Everything, ready for JSON. A figure that the machine does not have is left out."""
        layers = [
            {name: value for name, value in asdict(layer).items() if value is not None}
            for layer in self.layers
        ]
        summed = ("flops", "tiles", "drain_cycles", "scalesim_cycles", "seconds", "hbm_bytes")
        return {
            "format": FORMAT,
            **self._setup,
            "cycles": self.cycles,
            "utilization": self.utilization,
            **{name: sum(each[name] for each in layers) for name in summed if name in layers[0]},
            "notes": list(self.notes),
            "layers": layers,
        }

    def __str__(self) -> str:
        return topology_report(self.to_dict())


def run_topology(
    path: str | os.PathLike[str],
    *,
    chip: ChipLike | SystolicArray = "v5e",
    dtype: DTypeLike | None = None,
    **run_options: Any,
) -> TopologyResult:
    """Time each layer of a SCALE-Sim topology file.

    If `chip` is a SCALE-Sim `.cfg` file or a `SystolicArray`, the layers run on that bare array.
    On any other chip each is a program, with operands of `dtype` (bf16 by default) and the
    options of `run`.
    """
    if not isinstance(path, str | os.PathLike):
        raise Error(f"the topology is {path!r}; give the path of a CSV file")
    layers, notes = read_topology(Path(path))
    if isinstance(chip, SystolicArray) or is_config(chip):
        for name in (*["dtype"] * (dtype is not None), *run_options):
            raise Error(f"a bare array has no {name}; leave it out, or use a chip such as v5e")
        label, config = _bare_array(chip)
        setup = {"chip": label, "rows": config.rows, "cols": config.cols}
        setup |= {"dataflow": config.dataflow}
        runs, notes = _on_array(layers, config), notes + config.notes
    else:
        options = check_options(chip, **run_options)
        if options.slice:
            raise Error("a SCALE-Sim topology's layers run on one chip; leave out topology=")
        operands = format_of("bf16" if dtype is None else dtype)
        setup = {"chip": options.chip.name, "accuracy": options.chip.accuracy}
        setup |= {"clock_hz": options.chip.clock_hz, "cores": options.cores, "dtype": operands.name}
        setup |= {"engine": options.engine, "precision": options.precision}
        runs = _on_chip(path, layers, operands.dtype, {"chip": options.chip, **run_options})
    return TopologyResult(tuple(runs), tuple(notes), {"topology": Path(path).name, **setup})


def _bare_array(chip: Any) -> tuple[str, Config]:
    if not isinstance(chip, SystolicArray):
        return Path(chip).name, read_config(chip)
    if chip.overlap:
        raise Error("a topology's tiles do not overlap; give the SystolicArray overlap=False")
    return "a bare array", Config(chip.rows, chip.cols, chip.dataflow, [])


def _on_array(layers: list[Layer], config: Config) -> list[LayerRun]:
    rows, cols, dataflow, _ = config
    counts = count_matmuls(rows, cols, dataflow, [layer.shape for layer in layers])
    return [
        _layer_run(
            layer,
            cycles=layer.matmuls * count.cycles,
            utilization=math.prod(layer.shape) / (rows * cols * count.cycles),
            tiles=layer.matmuls * count.tiles,
            mapping_efficiency=count.mapping_efficiency,
            drain_cycles=layer.matmuls * count.drain_cycles,
            # SCALE-Sim charges nothing for a drain, and gives the index of the last cycle.
            scalesim_cycles=layer.matmuls * (count.cycles - count.drain_cycles - 1),
        )
        for layer, count in zip(layers, counts, strict=True)
    ]


def _on_chip(
    path: str | os.PathLike[str], layers: list[Layer], dtype: DTypeLike, options: dict[str, Any]
) -> list[LayerRun]:
    figures: dict[Layer, dict[str, Any]] = {}
    runs = []
    for layer in layers:
        work = replace(layer, name="", line=0)  # layers of one shape are simulated once
        if work not in figures:
            with prefixing_errors(f"{path}, line {layer.line} ({layer.name[:40]!r})"):
                figures[work] = _timed(layer, dtype, options)
        runs.append(_layer_run(layer, **figures[work]))
    return runs


def _timed(layer: Layer, dtype: DTypeLike, options: dict[str, Any]) -> dict[str, Any]:
    program, *shapes = _program(layer)
    result = run(program, *(Shape(shape, dtype) for shape in shapes), **options)
    return {
        "cycles": layer.matmuls * result.cycles,
        "seconds": layer.matmuls * result.seconds,
        "hbm_bytes": layer.matmuls * (result.traffic["hbm_read"] + result.traffic["hbm_write"]),
        "utilization": result.utilization,
        "bound": result.bound,
    }


def _program(layer: Layer) -> tuple[Callable[..., object], tuple[int, ...], tuple[int, ...]]:
    """The function that computes one of a layer's matmuls, and the shapes of its operands."""
    down, across, channels = layer.down, layer.across, layer.channels // layer.matmuls
    # Files write a matmul as a filter that is as wide as its input.
    if across.outputs == 1:
        across, channels = ConvAxis(1, 1, down.stride), channels * across.taps
        if down.outputs == 1:
            down, channels = ConvAxis(1, 1, down.stride), channels * down.taps
    m, n, k = layer.shape
    if k == channels and m == down.span * across.span:  # each pixel is a row of the matrix
        return matmul, (m, k), (k, n)
    if down.stride != across.stride:
        raise Error("on a whole chip the two strides must be equal; use a SCALE-Sim config")
    convolve = partial(conv2d, stride=down.stride, padding="valid")
    return convolve, (1, down.span, across.span, channels), (down.taps, across.taps, channels, n)


def _layer_run(layer: Layer, **figures: Any) -> LayerRun:
    m, n, k = layer.shape
    figures |= dict(m=m, n=n, k=k, products=layer.matmuls, flops=2 * m * n * k * layer.matmuls)
    return LayerRun(name=layer.name, line=layer.line, kind=layer.kind, **figures)
