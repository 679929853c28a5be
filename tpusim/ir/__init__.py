"""The intermediate representation: types, ops and graphs; their builder, verifier and text."""

from tpusim.ir.graph import (
    Buffer,
    IndexingSource,
    Kernel,
    Op,
    Operand,
    Region,
    Source,
    Space,
    Value,
    View,
    Window,
)
from tpusim.ir.traits import Trait
from tpusim.ir.types import Shape

__all__ = [
    "Buffer",
    "IndexingSource",
    "Kernel",
    "Op",
    "Operand",
    "Region",
    "Shape",
    "Source",
    "Space",
    "Trait",
    "Value",
    "View",
    "Window",
]
