"""The debugger's views of a core: its bundle, its vregs and its buffers. All are copies."""

import linecache
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tpusim.core import isa
from tpusim.core.assembly import instruction_text
from tpusim.core.units import SLOTS, units_of
from tpusim.debugger.dma_state import endpoints, in_flight, on_one_chip
from tpusim.debugger.stepper import Stepper
from tpusim.engines.stepped.machine import Machine
from tpusim.engines.stepped.tile_arrays import show_poison, unpack_tiles
from tpusim.errors import Error, suggest
from tpusim.ir import Buffer, Space, ops
from tpusim.ir.view_elements import stored_elements
from tpusim.memory.windows import RELEASES
from tpusim.numerics import alu
from tpusim.numerics.formats import FORMATS, INT32, Format, HostArray, format_of

Contents = tuple[HostArray, NDArray[np.bool_]]  # values, and which of them are poison


@dataclass(frozen=True)
class Instruction:
    text: str
    unit: str  # the kind of slot that it takes
    file: str
    line: int
    code: str  # the text of that line
    scope: str


@dataclass(frozen=True, eq=False)
class Vreg:
    values: HostArray  # [row, lane]: 8 rows, or 16, 32 or 64 of a packed format
    poison: NDArray[np.bool_]
    ready: int  # the cycle in which the values land
    writer: Instruction


class UnknownBuffer(Error, KeyError):
    __str__ = Error.__str__  # a KeyError would quote its message


class Memory(Mapping[str, HostArray]):
    """A memory's buffers, by the names of the body's refs. Poison reads as all ones: NaN, or −1."""

    def __init__(self, space: Space, contents: Mapping[str, Callable[[], Contents]]) -> None:
        self._space, self._readers = space, contents

    def __getitem__(self, name: str) -> HostArray:
        return self._read(name)[0]

    def poison(self, name: str) -> NDArray[np.bool_]:
        """Which elements are unwritten, padding, computed from either, or owned by a DMA."""
        return self._read(name)[1]

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def __repr__(self) -> str:
        return f"<{self._space.name}: {', '.join(self) or 'no buffers'}>"

    def _read(self, name: str) -> Contents:
        for known in (name, f"{name}_ref"):
            if known in self._readers:
                return self._readers[known]()
        hint = suggest(str(name), self)
        raise UnknownBuffer(f"{self._space.name} has no buffer {name!r}; {hint}")


def bundle(machine: Machine, core: int) -> tuple[Instruction, ...]:
    state, program = machine.cores[core], machine.program
    if state["basic_block"] == len(program.basic_blocks):
        return ()
    rest = program.code[state["pc"] : program.basic_blocks["end"][state["basic_block"]]]
    return tuple(_instruction(machine, ins) for ins in rest[rest["cycle"] == state["tick"]])


def vregs(machine: Machine, core: int) -> dict[int, Vreg]:
    memories, state, found = machine.memories, machine.cores[core], {}
    ready = memories.rows_ready[core, memories.first_vreg :, 0]
    if not ready.any():
        return {}
    first = machine.program.basic_blocks["first"][state["basic_block"]]
    issued = machine.program.code[first : state["pc"]]
    issued = isa.take(issued, np.flatnonzero(issued["op"] >= isa.LOAD))
    for number in np.flatnonzero(ready).tolist():
        place = np.flatnonzero(issued["dst"] == number)[-1]
        fmt = _format_written(machine, issued[: place + 1])
        values, codes = unpack_tiles(memories.tiles[core, memories.first_vreg + number], fmt)
        contents = _poisoned(values, codes != 0)
        found[number] = Vreg(*contents, int(ready[number]), _instruction(machine, issued[place]))
    return found


def buffers_in(machine: Machine, space: Space) -> list[Buffer]:
    symbols = machine.program.symbols
    return [b for b in symbols.buffers if b.space is space and b.role != "temporary"]


def read_buffer(stepper: Stepper, core: int, buffer: Buffer) -> Contents:
    machine = stepper.machine
    values, codes = machine.read_buffer(core, buffer)
    poison = codes != 0
    for owner, dma in in_flight(machine):
        if owner == core or (buffer.space is Space.CMEM and on_one_chip(machine, owner, core)):
            releases = machine.control.windows["flags"][dma["window"]] & RELEASES
            for end, box in endpoints(machine, dma)[0 if releases else 1 :]:
                if end.buffer is buffer and end.view:
                    poison.flat[stored_elements(end, box)[0]] = True
                elif end.buffer is buffer:
                    poison[box] = True
    for operand, (staged, counter) in machine.program.staged.items():
        if staged is buffer:
            slot, shape = stepper.sregs[core, counter] % operand.depth, operand.block.type.shape
            values, poison = values[slot].reshape(shape), poison[slot].reshape(shape)
    return _poisoned(values, poison)


def _poisoned(values: HostArray, poison: NDArray[np.bool_]) -> Contents:
    show_poison(values, format_of(values.dtype), poison)
    return values, poison


def _instruction(machine: Machine, ins: isa.Instruction) -> Instruction:
    file, line, scope = machine.program.symbols.ops[ins["source"]].source or ("", 0, "")
    unit = SLOTS[units_of(machine.program.chip).slot[ins["op"]]]
    code = linecache.getline(file, line).strip()
    text = instruction_text(tuple(int(ins[name]) for name in isa.FIELDS))
    return Instruction(text, unit, file, line, code, scope)


def _format_written(machine: Machine, issued: isa.Code) -> Format:
    """The format of what the last of these instructions wrote. A vreg itself has none."""
    ins = issued[-1]
    if ins["op"] == isa.LOAD and ins["flags"] & isa.SPILL:
        store = np.flatnonzero((issued["op"] == isa.STORE) & (issued["imm"] == ins["imm"]))[-1]
        place = np.flatnonzero(issued["dst"][:store] == issued["a"][store])[-1]
        return _format_written(machine, issued[: place + 1])
    fmt: Format = FORMATS[ins["format"]]
    if ins["op"] in (isa.LOAD, isa.PACK) and fmt.packing > 1:
        return fmt
    op = machine.program.symbols.ops[ins["source"]]
    values = (*op.results, *op.operands)
    if ins["op"] in (isa.LOAD, isa.UNPACK, isa.POP):
        return fmt.wide
    selects = ins["op"] == isa.VECTOR and ins["imm"] == alu.SELECT
    moves = selects or ins["op"] in (isa.SHUFFLE, isa.PERMUTE)
    if isinstance(op, ops.DynamicGather | ops.Rotate) and not moves:  # it works out the indices
        return INT32
    if isinstance(op, ops.BitcastRows):
        values = op.operands
    return values[0].type.format.wide if values else INT32
