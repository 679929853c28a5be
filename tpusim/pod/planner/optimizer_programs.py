"""What a step does with its gradients: it adds up the microbatches', and updates the weights."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from tpusim import nn
from tpusim.chips import Chip
from tpusim.ir import Region, Shape
from tpusim.ir.builder import recording
from tpusim.nn.array_kinds import like, widened
from tpusim.numerics.formats import BF16, F32, Format
from tpusim.pod.planner import segment_samples
from tpusim.pod.planner.layer_tracer import part
from tpusim.trace.promotion import as_value
from tpusim.trace.tracer import Array, DuckArray

# By the format of the weights: the bytes of Adam's two moments, and of a weight's f32 copy.
STATE_BYTES = {"f32": 12, "bf16": 4}

_COLUMNS, _FEWEST_ROWS = 1024, 64

Program = Callable[..., Sequence[DuckArray]]


def accumulating_seconds(weights: int, chip: Chip) -> float:
    return _flat_seconds(_accumulate, (BF16, BF16), weights, chip)


def updating_seconds(weights: int, dtype: str, chip: Chip) -> float:
    state = F32 if dtype == "f32" else BF16
    return _flat_seconds(_adamw, (state, state, state, BF16), weights, chip)


def _accumulate(total: Array, gradient: Array) -> list[DuckArray]:
    return [total + gradient]


def _adamw(weights: Array, mean: Array, variance: Array, gradient: Array) -> list[DuckArray]:
    """The new weights and moments, and the weights again in bf16 if they are wider."""
    w, m, v, g = map(widened, (weights, mean, variance, gradient))
    m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g * g
    w = w - 1e-4 * (m * nn.rsqrt(v + 1e-16) + 0.1 * w)
    copies = [like(gradient, w)] * (weights.dtype != gradient.dtype)
    return [*(like(weights, x) for x in (w, m, v)), *copies]


def _flat_seconds(program: Program, formats: tuple[Format, ...], weights: int, chip: Chip) -> float:
    """In proportion to the time of flat buffers whose size is the next power of two."""
    rows = max(1 << (weights // _COLUMNS).bit_length(), _FEWEST_ROWS)
    share = max(weights / (rows * _COLUMNS), 1 / 2)
    return share * segment_samples.seconds(_traced(program, formats, rows), chip)


@lru_cache(maxsize=128)
def _traced(program: Program, formats: tuple[Format, ...], rows: int) -> Region:
    types = [Shape((rows, _COLUMNS), fmt) for fmt in formats]
    with recording(types, in_kernel=False) as region, part("optimizer"):
        region.results = tuple(map(as_value, program(*map(Array, region.parameters))))
    return region
