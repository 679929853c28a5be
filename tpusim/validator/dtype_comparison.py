"""`compare_dtypes`: one program on the same arrays, in each of several formats."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tpusim.errors import Error
from tpusim.ir.types import Shape
from tpusim.numerics.formats import Format, format_of
from tpusim.report import numerics
from tpusim.runtime.compiled import compile_for
from tpusim.runtime.options import Options, check_options
from tpusim.trace.arguments import admit_arguments, flat_program, flatten
from tpusim.validator.error_bounds import Array
from tpusim.validator.quantization import SCALINGS, noise, quantise, scale_for
from tpusim.validator.references import check_shapes, plain_results
from tpusim.validator.ulps import for_json
from tpusim.validator.validate import own_reference, require_values, take_census

_LINEAR_WITHIN = 1e-5  # relative: a reference may round to float32 itself


@dataclass(frozen=True)
class Row:
    """One format. If it cannot be compared, `problem` says why and the figures are `None`."""

    dtype: str
    scaled: bool
    problem: str | None = None
    max_abs_error: float | None = None
    rms_relative_error: float | None = None
    snr_db: float | None = None
    overflows: int | None = None
    underflows: int | None = None
    nans: int | None = None
    cycles: int | None = None


@dataclass(frozen=True, repr=False)
class Comparison:
    chip: str
    rows: dict[str, Row]  # by names such as "bf16" and "e4m3 scaled"

    def to_dict(self) -> dict[str, Any]:
        """For strict JSON: an infinite figure is `None`."""
        rows = [{k: for_json(x) for k, x in asdict(row).items()} for row in self.rows.values()]
        return {"chip": self.chip, "rows": rows}

    def __repr__(self) -> str:
        return numerics.comparison_text(self.to_dict())

    def _repr_html_(self) -> str:
        return numerics.comparison_html(self.to_dict())


def compare_dtypes(
    fn: Callable[..., Any],
    *args: Any,
    dtypes: Sequence[Any] = ("bf16", "e4m3", "e5m2", "int8"),
    reference: Callable[..., Any] | None = None,
    **run_options: Any,
) -> Comparison:
    """Run `fn` with its float inputs in each format, against `reference(*args)` in float64.

    FP8 runs both as it is and scaled, and int8 only scaled: each input is divided by one number so
    that it fills the format's range, and the result is multiplied back.
    """
    formats = _formats(dtypes)
    reference = reference and flat_program(reference, args, order_of=fn)[0]
    fn, args = flat_program(fn, args)
    study = _Study(fn, args, reference, check_options(**run_options))
    problems = {fmt: study.refusal(fmt) for fmt in formats}
    if all(problems.values()) and not any(map(study.chip_refuses, formats)):
        compile_for(fn, study.admitted, study.options)  # the fault may not be the formats'
    rows = {}
    for fmt, problem in problems.items():
        for scaled in SCALINGS[fmt]:
            row = Row(fmt.name, scaled, problem) if problem else study.row(fmt, scaled)
            rows[fmt.name + " scaled" * scaled] = row
    return Comparison(study.options.chip.name, rows)


def _formats(dtypes: Any) -> list[Format]:
    formats = list(map(format_of, dtypes if isinstance(dtypes, list | tuple) else [dtypes]))
    if not formats or not all(fmt in SCALINGS for fmt in formats):
        raise Error(f"cannot compare dtypes {dtypes!r}; list some of {list(SCALINGS)}")
    return formats


class _Study:
    def __init__(
        self, fn: Any, args: tuple[Any, ...], reference: Any | None, options: Options
    ) -> None:
        self.fn, self.options, self.admitted = fn, options, admit_arguments(args)
        require_values(self.admitted)
        self.reference = reference or own_reference(fn, self.admitted, options)
        self.floats = {
            position: np.asarray(arg).astype(np.float64)
            for position, arg in enumerate(args)
            if format_of(self.admitted[position].dtype).is_float
        }
        if not self.floats:
            raise Error("there is no float input to put in other formats; pass the float arrays")

    def refusal(self, fmt: Format) -> str | None:
        shapes = {position: Shape(x.shape, fmt) for position, x in self.floats.items()}
        try:
            compile_for(self.fn, self._arguments(shapes), self.options)
        except Error as error:
            return self.chip_refuses(fmt) or str(error)
        return None

    def chip_refuses(self, fmt: Format) -> str | None:
        try:
            self.options.chip.operand_format(fmt)
        except Error as error:
            return str(error).partition(";")[0]
        return None

    def row(self, fmt: Format, scaled: bool) -> Row:
        scales = {i: scale_for(x, fmt) if scaled else 1.0 for i, x in self.floats.items()}
        values = {i: x / scales[i] for i, x in self.floats.items()}
        scale, truth = math.prod(scales.values()), self._truth
        if scaled and noise(self._exact(values), truth, scale).rms_relative_error > _LINEAR_WITHIN:
            problem = "the program is not linear in each input, so scaling cannot be undone"
            return Row(fmt.name, scaled, problem)
        try:
            args = self._arguments({i: quantise(x, fmt) for i, x in values.items()})
        except Error as error:
            return Row(fmt.name, scaled, str(error))
        compiled = compile_for(self.fn, args, self.options)
        tallies, result = take_census(compiled, args, self._arguments(values), self.options)
        check_shapes(outputs := flatten(self.fn, result.output)[0], truth)
        figures: dict[str, Any] = {kind: tally.count for kind, tally in tallies.items()}
        figures |= noise(outputs, truth, scale)._asdict()
        return Row(fmt.name, scaled, **figures, cycles=result.cycles)

    @cached_property
    def _truth(self) -> list[Array]:
        return self._exact(self.floats)

    def _exact(self, floats: dict[int, Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            copies = [x.copy() for x in self._arguments(floats)]  # it may work in place
            return [x.value for x in plain_results(self.reference, copies)]

    def _arguments(self, floats: dict[int, Any]) -> list[Any]:
        return [floats.get(position, arg) for position, arg in enumerate(self.admitted)]
