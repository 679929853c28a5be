"""A program that repeats what was measured, and what a roofline needs to know of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

import tpusim
from tpusim import Shape

Fields = Mapping[str, Any]  # a row's cells, by column; `dtype` is always there


@dataclass(frozen=True)
class Replay:
    program: Callable[..., Any]
    inputs: tuple[Any, ...]
    flops: int  # on the MXUs
    least_bytes: int  # each input read once, and the output written once
    given_tiles: bool = False  # whoever chose them raised the VMEM limit where they needed to


PodReplay = Callable[[tpusim.Chip], float]  # gives the seconds


def bf16(*shape: int) -> Shape:
    return Shape(shape, "bf16")


def size_bytes(tree: object) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def compiled_by_xla(function: Callable[..., Any], *inputs: Any, flops: int = 0) -> Replay:
    """A JAX function of trees of shapes, which reads them all."""
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
    moved = size_bytes((types, jax.eval_shape(function, *types)))
    return Replay(tpusim.from_jax(function), inputs, flops, moved)


def named(choices: Mapping[str, Any], name: str, what: str) -> Any:
    if name not in choices:
        raise tpusim.Error(f"the {what} {name!r} is unknown; use {', '.join(choices)}")
    return choices[name]
