"""What a chip does in a step: programs, whose time comes from the emulator, and collectives."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

import tpusim
from tpusim.chips import Chip
from tpusim.errors import prefixing_errors
from tpusim.ir.types import Shape
from tpusim.memory.layout import ceil_div
from tpusim.numerics.formats import BF16, F32, INT32, Format
from tpusim.pod.planner import vector_programs
from tpusim.trace.arguments import Program

Settings = tuple[tuple[str, object], ...]  # keywords, in a form that can be hashed

# Weights and gradients are updated in flat buckets, of one of these many rows.
BUCKET_ROWS = (64, 1024, 16_384)
BUCKET_COLUMNS = 1024


class Work(NamedTuple):
    name: str
    program: Program
    shapes: tuple[Shape, ...]
    settings: Settings = ()
    off_critical_path: bool = False  # the next op does not need its result


class Communication(NamedTuple):
    op: str
    nbytes: int
    axes: tuple[str, ...]


def work(name: str, program: Program, *shapes: Shape, **settings: object) -> Work:
    return Work(name, program, shapes, tuple(settings.items()))


def bf16(*shape: int) -> Shape:
    return Shape(shape, BF16)


def size_bytes(*shapes: Shape) -> int:
    return sum(shape.format.nbytes(shape.size) for shape in shapes)


def seconds(item: Work, chip: Chip) -> float:
    with prefixing_errors(f"{item.name} of {list(item.shapes)} cannot run"):
        return _emulated(item.program, item.shapes, item.settings, chip)


def accumulating_seconds(weights: int, chip: Chip) -> float:
    return _in_buckets(vector_programs.accumulate, (BF16, BF16), weights, chip)


def updating_seconds(weights: int, chip: Chip) -> float:
    return _in_buckets(vector_programs.adamw, (F32, F32, F32, BF16), weights, chip)


def _in_buckets(program: Program, formats: tuple[Format, ...], weights: int, chip: Chip) -> float:
    total, left = 0.0, ceil_div(weights, BUCKET_COLUMNS * BUCKET_ROWS[0]) * BUCKET_ROWS[0]
    for rows in reversed(BUCKET_ROWS):
        count, left = divmod(left, rows)
        shapes = [Shape((rows, BUCKET_COLUMNS), fmt) for fmt in formats]
        total += count and count * seconds(work(program.__name__, program, *shapes), chip)
    return total


@lru_cache(maxsize=4096)
def _emulated(program: Program, shapes: tuple[Shape, ...], settings: Settings, chip: Chip) -> float:
    """A vector of integers picks rows of the first input, so it gets seeded values."""
    random = np.random.default_rng(0)
    args = [
        random.integers(shapes[0].shape[0], size=x.shape) if (x.format, x.ndim) == (INT32, 1) else x
        for x in shapes
    ]
    return tpusim.run(partial(program, **dict(settings)), *args, chip=chip).seconds
