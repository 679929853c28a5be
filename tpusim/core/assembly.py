"""Prints instructions and bundles."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tpusim.core import isa
from tpusim.numerics.alu import FUNCTIONS
from tpusim.numerics.formats import FORMATS

_TEMPLATES = {
    isa.SCALAR: "{function} {operands}",
    isa.DMA_START: "dma.start w{imm}{core} if {s}",
    isa.DMA_WAIT: "dma.wait w{imm} if {s}",
    isa.SIGNAL: "signal{across} w{imm} {operands}",
    isa.WAIT: "wait w{imm} {operands}",
    isa.PRINT: "print",
    isa.SCALAR_LOAD: "scalar.load w{imm}",
    isa.SCALAR_STORE: "scalar.store w{imm} {operands}",
    isa.CHECK: "check w{imm}",
    isa.TRANSPOSE: "transpose [{address}] lane {lane}",
    isa.SHUFFLE: "shuffle p{imm} {operands}",
    isa.PERMUTE: "permute p{imm} {operands}",
    isa.EUP: "eup.{function} {operands}",
    isa.REDUCE: "reduce.{function} {operands}",
    isa.BRANCH: "branch piece {imm} {sense} {s}",
    isa.LOAD: "load.{format} [{address}]",
    isa.STORE: "store.{format} [{address}] {operands}",
    isa.SPLAT: "splat {s}",
    isa.IOTA: "iota {imm}",
    isa.VECTOR: "{function} {operands}",
    isa.UNPACK: "unpack.{format} {operands}.{at}",
    isa.PACK: "pack.{format}{rounds} {operands}",
    isa.WEIGHTS: "mxu{unit}.weights.{format}{transposed} [{imm},{at}] {operands}",
    isa.ROWS: "mxu{unit}.rows.{format}{switch} {operands}",
    isa.POP: "mxu{unit}.pop",
}
# With `b`, these take their picks from that vreg.
_GATHERS = {
    op: f"{isa.OPCODES[op]}.gather {{operands}} from {{at}}" for op in (isa.SHUFFLE, isa.PERMUTE)
}


def instruction_text(record: tuple[int, ...]) -> str:
    fields: dict[str, Any] = dict(zip(isa.FIELDS, record, strict=True))
    op, flags, imm, s = (fields[name] for name in ("op", "flags", "imm", "s"))
    bank = "s" if op < isa.LOAD else "v"
    if isa.SCALAR < op < isa.LOAD:
        fields["c"] = isa.NONE  # the count of steps, which only a fault reads
    peer = "chip" if flags & isa.ACROSS else "core"
    fields.update(
        operands=", ".join(f"{bank}{fields[name]}" for name in "abc" if fields[name] != isa.NONE),
        function=FUNCTIONS[imm] if "{function}" in _TEMPLATES[op] else None,
        format="spill" if flags & isa.SPILL else FORMATS[fields["format"]],
        address=imm if s == isa.NONE else f"s{s}+{imm}",
        core="" if fields["a"] == isa.NONE else f" to {peer} s{fields['a']}",
        across=".chip" if flags & isa.ACROSS else "",
        s=f"s{s}",
        sense="unless" if flags & isa.UNLESS else "if",
        rounds=".round" if imm else "",
        transposed=".transposed" if flags & isa.TRANSPOSED else "",
        switch=".switch" if flags & isa.SWITCH else "",
    )
    result = "" if fields["dst"] == isa.NONE else f"{bank}{fields['dst']} = "
    template = _GATHERS[op] if op in _GATHERS and fields["b"] != isa.NONE else _TEMPLATES[op]
    return result + template.format(**fields)


def bundle_lines(code: isa.Code) -> Iterator[str]:
    """A line for each cycle in which something issues."""
    for cycle, bundle in groupby(code.tolist(), key=lambda record: record[-1]):
        yield f"{cycle:6}: " + " ; ".join(map(instruction_text, bundle))
