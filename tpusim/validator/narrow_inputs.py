"""Compares formats by casting a program's float inputs, with at most one scale for each."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir.types import Shape
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import Format, HostArray, format_of
from tpusim.runtime.compiled import compile_for
from tpusim.runtime.options import Options
from tpusim.trace.arguments import Program, admit_arguments, flatten
from tpusim.validator.floats import float_info
from tpusim.validator.format_rows import Row, chip_refusal, errors, top1_agreement
from tpusim.validator.references import Reference, check_shapes, plain_results
from tpusim.validator.validate import take_census

_LINEARITY = 1e-5  # a relative tolerance: a reference may round to float32 itself


class NarrowInputs:
    """One program and its inputs. It gives a `Row` for each format."""

    def __init__(
        self, fn: Program, args: Sequence[HostArray], reference: Reference, options: Options
    ) -> None:
        self.fn, self.reference, self.options = fn, reference, options
        self.admitted = admit_arguments(args)
        self.floats = {
            position: np.asarray(arg)
            for position, arg in enumerate(args)
            if format_of(self.admitted[position].dtype).is_float
        }
        self._refusals: dict[Format, str | None] = {}

    def refusal(self, fmt: Format) -> str | None:
        if fmt not in self._refusals:
            shapes = {position: Shape(x.shape, fmt) for position, x in self.floats.items()}
            try:
                compile_for(self.fn, self._arguments(shapes), self.options)
                self._refusals[fmt] = None
            except Error as error:
                self._refusals[fmt] = chip_refusal(self.options.chip, fmt) or str(error)
        return self._refusals[fmt]

    def row(self, fmt: Format, scaled: bool) -> Row:
        if problem := self.refusal(fmt):
            return Row(fmt.name, scaled, problem)
        scales = {i: _scale_for(x, fmt) for i, x in self.floats.items()} if scaled else {}
        values = self.floats | {i: self.floats[i].astype(np.float64) / x for i, x in scales.items()}
        scale, truth = math.prod(scales.values()), self.truth
        if scaled and errors(self._exact(values), truth, scale).rms_relative_error > _LINEARITY:
            problem = "the program is not linear in each input, so scaling cannot be undone"
            return Row(fmt.name, scaled, problem)
        try:
            args = self._arguments({i: _quantize(x, fmt) for i, x in values.items()})
        except Error as error:
            return Row(fmt.name, scaled, str(error))
        compiled = compile_for(self.fn, args, self.options)
        # Integers that wrap, as in drawing random bits, are no fault of a float format.
        originals, counts_wraps = self._arguments(values), not fmt.is_float
        tallies, result = take_census(compiled, args, originals, self.options, counts_wraps)
        check_shapes(outputs := flatten(self.fn, result.output)[0], truth)
        found, agreement = errors(outputs, truth, scale), top1_agreement(outputs, truth)
        row = Row(fmt.name, scaled, None, *found, cycles=result.cycles, top1_agreement=agreement)
        return row.with_counts({kind: tally.count for kind, tally in tallies.items()})

    @cached_property
    def truth(self) -> list[HostArray]:
        return self._exact(self.floats)

    def _exact(self, floats: dict[int, HostArray]) -> list[HostArray]:
        copies = [
            x.astype(np.float64 if at in floats else x.dtype)
            for at, x in enumerate(self._arguments(floats))
        ]
        with np.errstate(all="ignore"):  # the reference gets copies, since it may work in place
            return [x.value for x in plain_results(self.reference, copies)]

    def _arguments(self, floats: Mapping[int, HostArray | Shape]) -> list[Any]:
        return [floats.get(position, arg) for position, arg in enumerate(self.admitted)]


def _scale_for(values: HostArray, fmt: Format) -> float:
    """The divisor that takes the largest finite magnitude to the largest value of `fmt`."""
    largest, wide = (
        float(float_info(fmt).max) if fmt.is_float else fmt.maximum,
        np.abs(values, dtype=np.float64),
    )
    return float(wide.max(where=np.isfinite(wide), initial=0)) / largest or 1.0


def _quantize(values: HostArray, fmt: Format) -> HostArray:
    if fmt.is_float:
        return cast(values, fmt)
    if not np.isfinite(values).all():
        raise Error(f"an input holds inf or NaN, which {fmt} cannot")
    if not fmt.is_signed and (values < 0).any():
        raise Error(f"an input holds negative numbers, which {fmt} cannot")
    return cast(np.rint(values), fmt)
