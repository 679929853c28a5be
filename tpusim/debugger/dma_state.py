"""The debugger's view of DMAs in flight, and of what a core waits for."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tpusim.core import isa
from tpusim.engines.ordering_faults import core_name
from tpusim.engines.shared_state import MAX_PENDING, NEVER, WORD, Pending, chip_of, pending_dmas
from tpusim.engines.stepped.machine import Machine
from tpusim.ir import Space, Window, ops
from tpusim.ir.types import Box
from tpusim.memory.windows import FENCE, REMOTE


@dataclass(frozen=True)
class Dma:
    source: str
    target: str
    size_bytes: int  # of the block, its padding included
    started: int
    done: int  # the first cycle in which a wait for it passes
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.source} -> {self.target}"


class Wait(NamedTuple):
    semaphore: str
    amount: int
    entries: list[Pending]  # the DMAs or signals that it will take, as far as they have been issued
    ends: int  # the cycle in which it passes, or NEVER if that is not known yet


def in_flight(machine: Machine) -> list[tuple[int, Pending]]:
    """The DMAs that are not done, with their cores, oldest first."""
    pending = pending_dmas(machine.control)
    moving = [x for x in pending if not machine.control.windows["flags"][x[1]["window"]] & FENCE]
    return [(core, dma) for core, dma in moving if dma["due"] > machine.cycle]


def of_core(machine: Machine, core: int) -> list[Pending]:
    """Those in flight to a core, and from it to other chips."""
    return [
        dma
        for owner, dma in in_flight(machine)
        if core == owner or (core == dma["sender"] and not on_one_chip(machine, core, owner))
    ]


def on_one_chip(machine: Machine, core: int, other: int) -> bool:
    return chip_of(core, machine.control) == chip_of(other, machine.control)


def endpoints(machine: Machine, dma: Pending) -> list[tuple[Window, Box]]:
    """A DMA's source and target, each as a window and an index into its buffer or view."""
    windows = machine.program.symbols.ops[dma["source"]].windows[:2]
    ends = []
    for window, origin in zip(windows, dma["origins"], strict=True):
        box = origin.reshape(2, -1)[:, -len(window.sizes) :].T.tolist()
        ends.append((window, tuple(slice(start, start + size) for start, size in box)))
    return ends


def describe(machine: Machine, dma: Pending) -> Dma:
    op = machine.program.symbols.ops[dma["source"]]
    source, target = (_place(machine, *end) for end in endpoints(machine, dma))
    if isinstance(op, ops.DmaStart) and op.across:
        source += f" of {core_name(machine.launch, dma['sender'])}"
        target += f" of {core_name(machine.launch, dma['receiver'])}"
    elif machine.control.windows["flags"][dma["window"] + 2] & REMOTE:
        source += f" of core {dma['sender'] % machine.control.chip_cores}"
    kind, (file, line, _) = op.windows[0].type, op.source or ("", 0, "")
    started, done = int(dma["started"]), int(dma["due"])
    size = math.prod(edge.stop - edge.start for edge in endpoints(machine, dma)[0][1])
    return Dma(source, target, kind.format.nbytes(size), started, done, file, line)


def wait_instruction(machine: Machine, core: int) -> isa.Instruction | None:
    """The wait that a core issues in this cycle, or None. A wait is alone in its bundle."""
    state, program = machine.cores[core], machine.program
    number, extents = state["basic_block"], program.basic_blocks
    if number == len(extents) or state["pc"] == extents["end"][number]:
        return None
    ins = program.code[int(state["pc"])]
    return ins if ins["op"] in (isa.DMA_WAIT, isa.WAIT) and ins["cycle"] == state["tick"] else None


def stalled_on(machine: Machine, core: int) -> Wait | None:
    """The wait that holds a core up in this cycle."""
    ins, control = wait_instruction(machine, core), machine.control
    words = control.sregs[core, :, WORD]
    if ins is None or (ins["s"] != isa.NONE and not words[ins["s"]]):
        return None
    window = control.windows[ins["imm"]]
    waited = machine.program.symbols.ops[ins["source"]].windows[0]
    buffer, (kind, strides) = waited.buffer, waited.seen
    index = words[window["starts"][window["first_axis"] :]].tolist()
    if not all(0 <= at < size for at, size in zip(index, kind.shape, strict=True)):
        return None  # it faults instead
    semaphore = window["base"] + np.dot(index, strides)
    short = amount = 1 if ins["a"] == isa.NONE else int(words[ins["a"]])
    if window["unit_bytes"]:
        short = amount = int(words[ins["s"]] * window["unit_bytes"])
    entries = []
    for place in range(*control.ends[core, semaphore]):
        if short > 0:
            entry = control.pending[core, semaphore, place % MAX_PENDING]
            entries.append(entry)
            short -= int(entry["amount"])
    ends = NEVER if short > 0 else max((int(entry["due"]) for entry in entries), default=0)
    name = buffer.name + (str(index) if buffer.type.size > 1 else "")
    return Wait(name, amount, entries, ends) if ends > machine.cycle else None


def stall_text(machine: Machine, wait: Wait) -> str:
    if wait.ends < NEVER and wait.entries[0]["window"] >= 0:
        entry = max(wait.entries, key=lambda entry: int(entry["due"]))
        last, op = describe(machine, entry), machine.program.symbols.ops[entry["source"]]
        others = f" and {len(wait.entries) - 1} more" if len(wait.entries) > 1 else ""
        what = f"{last}{others}"
        if isinstance(op, ops.DmaStart) and op.across and op.fence:  # it has no target of its own
            what = f"from {last.source}{others} to leave the chip"
        return f"waits for the DMA {what}, until cycle {last.done}"
    text = f"waits for semaphore {wait.semaphore} to reach {wait.amount}"
    if wait.ends < NEVER:
        return f"{text}, until cycle {wait.ends}"
    sent = sum(int(entry["amount"]) for entry in wait.entries)
    return f"{text}; {sent} signalled so far"


def _place(machine: Machine, window: Window, box: Box) -> str:
    buffer, shape = window.buffer, window.seen.type.shape
    name = f"{buffer.space.name} {buffer.name}" + (f"<{window.view.type}>" if window.view else "")
    if any(buffer is staged for staged, _ in machine.program.staged.values()):
        return f"{name} slot {box[0].start}"
    if buffer.space is Space.HBM or box != tuple(slice(0, size) for size in shape):
        sizes = zip(box, shape, strict=True)
        return f"{name}[{', '.join(f'{at.start}:{min(at.stop, size)}' for at, size in sizes)}]"
    return name
