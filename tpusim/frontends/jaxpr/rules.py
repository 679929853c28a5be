"""Importing this fills the tables of rules."""

from tpusim.frontends.jaxpr import (
    control,
    copies,
    elementwise,
    folding,
    kernels,
    moving,
    products,
    randomness,
    refs,
    unsigned,
)

__all__ = [
    "control",
    "copies",
    "elementwise",
    "folding",
    "kernels",
    "moving",
    "products",
    "randomness",
    "refs",
    "unsigned",
]
