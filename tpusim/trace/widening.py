"""A second trace, in 32 bits, for a program that takes f16 for f32, or uint8 and such for int32.

Every array keeps its own format. But a program may store an f16 in an f32 ref, or put uint8 indices
in SMEM, since tpusim's released versions held these formats in 32 bits. If it cannot be traced as
it is, it is traced with all of them widened, and draws a warning.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from tpusim.errors import Error
from tpusim.ir.source_locations import warn
from tpusim.ir.types import Shape
from tpusim.numerics.formats import F16, F32, INT16, INT32, UINT8, UINT16, UINT32, Format
from tpusim.trace.context import setting

Traced = TypeVar("Traced")

WIDENED = {F16: F32, **dict.fromkeys((UINT8, INT16, UINT16, UINT32), INT32)}


@dataclass
class _Attempt:
    widens: bool
    met: dict[Format, None] = field(default_factory=dict)  # the formats that could be widened


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def held_format(fmt: Format) -> Format:
    """In this trace, that of an input, a captured array, or a kernel's output or scratch."""
    if fmt not in WIDENED or (attempt := _attempt.get()) is None:
        return fmt
    attempt.met[fmt] = None
    return WIDENED[fmt] if attempt.widens else fmt


def held_type(kind: Shape) -> Shape:
    return kind if (fmt := held_format(kind.format)) is kind.format else Shape(kind.shape, fmt)


def widened_if_need_be(trace: Callable[[], Traced]) -> Traced:
    """If both traces fail, the error is the first one's."""
    try:
        with setting(_attempt, first := _Attempt(widens=False)):
            return trace()
    except Exception as problem:  # the user's own assertions too
        if not first.met:
            raise
        try:
            with setting(_attempt, second := _Attempt(widens=True)):
                traced = trace()
        except Exception:
            raise problem from problem.__cause__
        casts = " and ".join(f"{fmt} as {WIDENED[fmt]}" for fmt in second.met)
        reason = problem if isinstance(problem, Error) else repr(problem)
        warn(f"the program runs with {casts}, because in its own dtypes it fails: {reason}")
        return traced
