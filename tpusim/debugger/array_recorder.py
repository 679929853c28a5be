"""`record_array`: steps a systolic array and keeps its registers, to draw or to save as waves."""

import base64
import html
import io
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from tpusim.debugger.debug import Debugger
from tpusim.errors import Error
from tpusim.io.outputs import atomic_write
from tpusim.mxu import SystolicArray
from tpusim.mxu.history import History
from tpusim.mxu.probe import Registers
from tpusim.numerics.integers import is_integer

MAX_CYCLES, MAX_PE_CYCLES = 1 << 14, 1 << 23

_DEFAULT_SIDE = 32  # PEs
_LEAST_DEFAULT_CYCLES = 128  # of a kernel's MXU


class Recording(History):
    def save_vcd(self, path: str | os.PathLike[str]) -> None:
        from tpusim.report.waveform import write_vcd

        with atomic_write(Path(path), [".vcd"]) as raw, io.TextIOWrapper(raw, "ascii") as stream:
            write_vcd(stream, self)

    def save_animation(self, path: str | os.PathLike[str]) -> None:
        with atomic_write(Path(path), [".gif"]) as stream:
            stream.write(self._gif())

    def __repr__(self) -> str:
        cycles = f"cycles {self.cycles[0]} to {self.cycles[-1]}"
        return f"<Recording of {self.title}: {len(self.rows)}x{len(self.cols)} PEs, {cycles}>"

    def _repr_html_(self) -> str:
        data = base64.b64encode(self._gif()).decode()
        return f'<img alt="{html.escape(repr(self))}" src="data:image/gif;base64,{data}">'

    def _gif(self) -> bytes:
        from tpusim.report.wavefront import animation

        return animation(self)


def record_array(
    source: SystolicArray | Debugger,
    cycles: int | range | None = None,
    *,
    rows: range | None = None,
    cols: range | None = None,
    mxu: int = 0,
) -> Recording:
    """Step a started `SystolicArray`, or a `Debugger` to watch MXU number `mxu` of its core.

    `cycles` is a range, or a count from where `source` stands. By default a bare array runs to its
    end, and a debugger covers the next cycles in which the MXU works. `rows` and `cols` choose the
    PEs; by default they are up to 32 of each, evenly spread.
    """
    if not isinstance(source, SystolicArray | Debugger):
        raise Error(
            f"cannot record a {type(source).__name__}; pass a started SystolicArray, or the "
            "debugger that tpusim.debug gives"
        )
    count = len(source.mxu) if isinstance(source, Debugger) else 1
    if not isinstance(mxu, int | np.integer) or not 0 <= mxu < count:
        raise Error(f"there is no MXU {mxu!r} at work here; there are {count}, counted from 0")
    height, width = _registers(source, mxu).weights.shape
    rows, cols = _window("rows", rows, height), _window("cols", cols, width)
    most = min(MAX_CYCLES, MAX_PE_CYCLES // (len(rows) * len(cols)))
    too_long = Error(
        f"a recording of {len(rows)}x{len(cols)} PEs holds at most {most:,} cycles; choose fewer "
        "with cycles=, or fewer PEs with rows= and cols="
    )

    if cycles is None and isinstance(source, Debugger):
        _seek_work(source, mxu, height)
        cycles = min(max(2 * (height + width), _LEAST_DEFAULT_CYCLES), most)
    wanted = _cycles(most + 1 if cycles is None else cycles, source.cycle)
    if cycles is not None and wanted.stop - wanted.start > most:
        raise too_long
    _go_to(source, wanted.start)
    window = ..., slice(rows.start, rows.stop, rows.step), slice(cols.start, cols.stop, cols.step)
    frames = [
        {name: plane[window].copy() for name, plane in vars(registers).items()}
        for registers in islice(_stepping(source, mxu), len(wanted))
    ]
    if len(frames) > most:
        raise too_long

    lanes = max(1, *(int(x["valid"].sum(axis=0).max()) for x in frames))  # they fill from the first
    planes = {
        name: np.stack([x[name][:lanes] if plane.ndim == 3 else x[name] for x in frames])
        for name, plane in frames[0].items()
    }
    if isinstance(source, Debugger):
        title = f"MXU {mxu} of core {source.core}, {height}x{width}"
    else:
        title = f"{height}x{width} array, dataflow {source.dataflow}"
    return Recording(title, wanted[: len(frames)], rows, cols, **planes)


def _window(name: str, given: object, size: int) -> range:
    if given is None:
        return range(0, size, -(-size // _DEFAULT_SIDE))
    if isinstance(given, range) and given and given.step > 0 and 0 <= given[0] <= given[-1] < size:
        return given
    raise Error(f"{name} is {given!r}; give a rising range within range({size})")


def _cycles(given: object, now: int) -> range:
    cycles = range(now, now + int(given)) if is_integer(given) else given
    if not (isinstance(cycles, range) and cycles and cycles.step == 1 and cycles.start >= 0):
        raise Error(f"cycles is {given!r}; give a count of 1 or more, or range(first, stop)")
    return cycles


def _go_to(source: SystolicArray | Debugger, cycle: int) -> None:
    if isinstance(source, Debugger):
        source.seek(cycle)
    elif cycle < source.cycle:
        raise Error(f"the array is at cycle {source.cycle}, past {cycle}; start it again")
    else:
        source.step(cycle - source.cycle)
    if source.cycle < cycle:
        raise Error(f"the run ends at cycle {source.cycle}, before {cycle}; choose earlier cycles")


def _stepping(source: SystolicArray | Debugger, mxu: int) -> Iterator[Registers]:
    while isinstance(source, SystolicArray) or source.mxu:  # a later kernel may not use this core
        yield _registers(source, mxu)
        if source.done:
            return
        _go_to(source, source.cycle + 1)


def _registers(source: SystolicArray | Debugger, mxu: int) -> Registers:
    if isinstance(source, Debugger):
        return source.mxu[mxu]
    # The mesh knows only what comes from the left and the top; the array knows which is which.
    return replace(
        source._registers(), weights=source.weights, activations=source.activations[np.newaxis]
    )


def _seek_work(debugger: Debugger, mxu: int, stride: int) -> None:
    """A row takes longer than `stride` cycles to cross the mesh, so none slips by."""

    def works() -> bool:
        return any(unit.valid.any() or unit.shadow.any() for unit in debugger.mxu[mxu : mxu + 1])

    start = idle = debugger.cycle
    while not works():
        if debugger.done:
            debugger.seek(start)
            raise Error(f"MXU {mxu} does no work from cycle {start} on; record a kernel with a dot")
        idle = debugger.cycle
        debugger.seek(idle + stride)
    debugger.seek(idle)
    while not works():
        debugger.seek(debugger.cycle + 1)
