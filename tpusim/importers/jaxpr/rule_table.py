"""Importing this fills the tables of rules."""

from tpusim.importers.jaxpr import (
    control_flow,
    copies,
    data_movement,
    dots,
    elementwise,
    pallas_call,
    prng,
    reductions,
    refs,
    unsigned,
)

__all__ = [
    "control_flow",
    "copies",
    "data_movement",
    "dots",
    "elementwise",
    "pallas_call",
    "prng",
    "reductions",
    "refs",
    "unsigned",
]
