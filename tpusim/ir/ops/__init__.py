"""One definition for each op: its operands, attributes, type rule, reference semantics and traits.

A layer that needs more of an op, such as its tiles, keeps a table that is keyed by the definition.
A function that is named after an op computes it on plain arrays, and takes the arguments of its
namesake in `tpusim.trace.hlo`.
"""
# ruff: noqa: F403

from tpusim.ir.graph import Op
from tpusim.ir.ops.collectives import *
from tpusim.ir.ops.constants import *
from tpusim.ir.ops.control_flow import *
from tpusim.ir.ops.convolution_forms import *
from tpusim.ir.ops.data_movement import *
from tpusim.ir.ops.dots import *
from tpusim.ir.ops.elementwise import *
from tpusim.ir.ops.embeddings import *
from tpusim.ir.ops.indexing import *
from tpusim.ir.ops.layouts import *
from tpusim.ir.ops.machine import *
from tpusim.ir.ops.offline import *
from tpusim.ir.ops.ragged_dots import *
from tpusim.ir.ops.reductions import *
from tpusim.ir.ops.windows import *
from tpusim.ir.traits import Trait

DEFINITIONS: dict[str, type[Op]] = {
    x.opcode: x
    for x in list(globals().values())
    if isinstance(x, type) and issubclass(x, Op) and "opcode" in vars(x)
}


def having(trait: Trait) -> list[type[Op]]:
    return [definition for definition in DEFINITIONS.values() if definition.has(trait)]
