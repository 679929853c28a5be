"""`compare_dtypes`: one program on the same arrays, in each of several formats."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tpusim.errors import Error
from tpusim.ir.types import Shape
from tpusim.numerics.casts import cast
from tpusim.numerics.formats import BOOL, FORMATS, Format, HostArray, format_of
from tpusim.report import numerics
from tpusim.runtime.compiled import compile_for
from tpusim.runtime.options import Options, check_options
from tpusim.trace.arguments import Program, admit_arguments, flat_program, flatten
from tpusim.validator.error_metrics import difference, for_json
from tpusim.validator.floats import float_info
from tpusim.validator.references import Reference, check_shapes, plain_results
from tpusim.validator.validate import default_reference, require_values, take_census

# Whether each format is tried as it is, scaled, or both.
_SCALINGS = {
    fmt: [False] * fmt.is_float + [True] * (fmt.bits <= 8 or not fmt.is_float)
    for fmt in FORMATS
    if fmt is not BOOL and (fmt.is_float or fmt.bits < 32)
}
_LINEARITY = 1e-5  # a relative tolerance: a reference may round to float32 itself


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
    fn: Program,
    *args: Any,
    dtypes: Sequence[DTypeLike | Format] = ("bf16", "e4m3", "e5m2", "int8"),
    reference: Reference | None = None,
    **run_options: Any,
) -> Comparison:
    """Run `fn` with its float inputs in each format, against `reference(*args)` in float64.

    FP8 and FP4 run both as they are and scaled, and integers only scaled: each input is divided by
    one number so that it fills the format's range, and the result is multiplied back.
    """
    formats = _formats(dtypes)
    reference = reference and flat_program(reference, args, order_of=fn)[0]
    fn, args = flat_program(fn, args)
    experiment = _Experiment(fn, args, reference, check_options(**run_options))
    problems = {fmt: experiment.refusal(fmt) for fmt in formats}
    if all(problems.values()) and not any(map(experiment.chip_refuses, formats)):
        compile_for(fn, experiment.admitted, experiment.options)  # raises any other fault
    rows = {}
    for fmt, problem in problems.items():
        for scaled in _SCALINGS[fmt]:
            row = Row(fmt.name, scaled, problem) if problem else experiment.row(fmt, scaled)
            rows[fmt.name + " scaled" * scaled] = row
    return Comparison(experiment.options.chip.name, rows)


def _formats(dtypes: object) -> list[Format]:
    formats = list(map(format_of, dtypes if isinstance(dtypes, list | tuple) else [dtypes]))
    if not formats or not all(fmt in _SCALINGS for fmt in formats):
        raise Error(f"cannot compare dtypes {dtypes!r}; list some of {list(_SCALINGS)}")
    return formats


class _Experiment:
    """One program and its inputs. It gives a `Row` for each format."""

    def __init__(
        self, fn: Program, args: Sequence[HostArray], reference: Reference | None, options: Options
    ) -> None:
        self.fn, self.options, self.admitted = fn, options, admit_arguments(args)
        require_values(self.admitted)
        self.reference = reference or default_reference(fn, self.admitted, options)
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
        scales = {i: _scale_for(x, fmt) if scaled else 1.0 for i, x in self.floats.items()}
        values = {i: x / scales[i] for i, x in self.floats.items()}
        scale, truth = math.prod(scales.values()), self._truth
        if scaled and _errors(self._exact(values), truth, scale).rms_relative_error > _LINEARITY:
            problem = "the program is not linear in each input, so scaling cannot be undone"
            return Row(fmt.name, scaled, problem)
        try:
            args = self._arguments({i: _quantize(x, fmt) for i, x in values.items()})
        except Error as error:
            return Row(fmt.name, scaled, str(error))
        compiled = compile_for(self.fn, args, self.options)
        tallies, result = take_census(compiled, args, self._arguments(values), self.options)
        check_shapes(outputs := flatten(self.fn, result.output)[0], truth)
        counts = {kind: tally.count for kind, tally in tallies.items()}
        errors = _errors(outputs, truth, scale)
        return Row(fmt.name, scaled, None, *errors, **counts, cycles=result.cycles)

    @cached_property
    def _truth(self) -> list[HostArray]:
        return self._exact(self.floats)

    def _exact(self, floats: dict[int, HostArray]) -> list[HostArray]:
        with np.errstate(all="ignore"):
            copies = [x.copy() for x in self._arguments(floats)]  # it may work in place
            return [x.value for x in plain_results(self.reference, copies)]

    def _arguments(self, floats: Mapping[int, HostArray | Shape]) -> list[Any]:
        return [floats.get(position, arg) for position, arg in enumerate(self.admitted)]


class _Errors(NamedTuple):
    max_abs_error: float
    rms_relative_error: float  # the RMS of the errors over the RMS of the true values
    snr_db: float


def _scale_for(values: HostArray, fmt: Format) -> float:
    """The divisor that takes the largest finite magnitude to the largest value of `fmt`."""
    largest = float(float_info(fmt).max) if fmt.is_float else fmt.maximum
    return float(np.abs(values).max(where=np.isfinite(values), initial=0)) / largest or 1.0


def _quantize(values: HostArray, fmt: Format) -> HostArray:
    if fmt.is_float:
        return cast(values, fmt)
    if not np.isfinite(values).all():
        raise Error(f"an input holds inf or NaN, which {fmt} cannot")
    if not fmt.is_signed and (values < 0).any():
        raise Error(f"an input holds negative numbers, which {fmt} cannot")
    return cast(np.rint(values), fmt)


def _errors(found: Sequence[HostArray], true: Sequence[HostArray], scale: float = 1.0) -> _Errors:
    """The errors of `found * scale` over all outputs. A stray inf or NaN is an infinite error."""
    x, y = (np.concatenate([z.ravel() for z in zs], dtype=np.float64) for zs in (found, true))
    with np.errstate(all="ignore"):
        x *= scale
        errors = np.abs(difference(x, y))
        if not math.isfinite(largest := float(errors.max())):
            return _Errors(math.inf, math.inf, -math.inf)
        ratio = np.linalg.norm(errors) / np.linalg.norm(y[np.isfinite(y)]) if largest else 0.0
        return _Errors(largest, float(ratio), float(-20 * np.log10(ratio)) + 0.0)
