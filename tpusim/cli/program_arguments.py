"""Turns the command line of `run`, `step` or `tune` into a program, its arguments and options."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tpusim
from tpusim.chips import Chip, ChipLike, chip
from tpusim.cli.imported_programs import failure, imported_by_trial, parameter_dtype
from tpusim.cli.program_loader import Program, bind, find_program, locating_errors, parse_settings
from tpusim.cli.terminal import FIRST_RUN_NOTE, show_error, status
from tpusim.importers.program_files import LoadedProgram
from tpusim.io.inputs import Input, find_input, named_format, random_ending
from tpusim.ir.types import Shape
from tpusim.numerics.formats import BOOL, Format, HostArray
from tpusim.runtime.options import check_options
from tpusim.runtime.timing_inputs import holds_indices, may_affect_timing
from tpusim.trace.arguments import flat_program, has_own_types
from tpusim.trace.context import SLICE, setting
from tpusim.trace.foreign_programs import FRAMEWORKS
from tpusim.trace.graph_tracer import trace
from tpusim.tuner.sweep_axes import Inputs

_IDS = "0..99"  # few enough for nearly any vocabulary
_MAX_JAX_DEVICES = 256  # each has threads of its own


class Loaded(NamedTuple):
    program: Program
    arguments: list[Shape | HostArray]
    options: dict[str, Any]
    originals: list[HostArray] | None  # before their cast, if there was one and they are kept


@dataclass(frozen=True)
class Job:
    program: str
    inputs: list[str]
    settings: list[str]
    dtype: str | None
    run_options: dict[str, Any]

    def load(self, *, shapes_only: bool = False, keep_originals: bool = False) -> Loaded:
        """The cheap checks come before any data is read."""
        settings = parse_settings(self.settings)
        options = {**self.run_options, "chip": chip(self.run_options["chip"])}
        default = None if self.dtype is None else named_format(self.dtype)
        inputs = [find_input(spec, position, default) for position, spec in enumerate(self.inputs)]
        with self.working("loading"), on_slice(options["chip"], options.get("topology")):
            program = find_program(self.program)
            if isinstance(program, LoadedProgram):
                inputs = self._inputs_typed_by(program, default)
            program = bind(self.program, program, len(inputs), settings)
            if not isinstance(program, LoadedProgram):
                program, inputs = self._imported(program, inputs, default, options["chip"])
            if default is not None and not isinstance(program, LoadedProgram):
                inputs = self._keep_integer_dtypes(inputs, program, options)
            program = _typed_by_files(program, inputs)
            if shapes_only:
                return Loaded(program, list(map(_timing_input, inputs)), options, None)
            loaded = [each.load() for each in inputs]
        for each in loaded:
            if each.warning:
                show_error(f"warning: {each.warning}")
        was_cast = any(each.original.dtype != each.array.dtype for each in loaded)
        originals = [each.original for each in loaded] if keep_originals and was_cast else None
        return Loaded(program, [each.array for each in loaded], options, originals)

    def _inputs_typed_by(self, program: LoadedProgram, default: Format | None) -> list[Input]:
        """Each input takes the format that the program states. With none given, all are random."""
        types = program.input_types
        if default and default not in {kind.format for kind in types}:
            raise tpusim.Error(f"{self.program} states its own dtypes; leave out --dtype")
        if not self.inputs:
            return [_random(kind, position) for position, kind in enumerate(types)]
        program.require_count(len(self.inputs))
        inputs = [find_input(x, at, types[at].format) for at, x in enumerate(self.inputs)]
        inputs = [
            _as_scalar(given) if given.shape == (1,) and not kind.shape else given
            for given, kind in zip(inputs, types, strict=True)
        ]
        program.require_inputs(list(map(_shape, inputs)))
        return inputs

    def _imported(
        self, given: Program, inputs: list[Input], default: Format | None, chip: Chip
    ) -> tuple[Program, list[Input]]:
        """The program with its importer, and the first choice of random inputs that it takes."""
        if not any(x.packages[0] in sys.modules for x in FRAMEWORKS):
            return given, inputs
        own = parameter_dtype(given)
        endings = dict.fromkeys([own or "", "f32", _IDS] if default is None else [""])
        choices = [_with_ending(inputs, "", ending) for ending in endings]
        first_traced = partial(_first_traced, choices, chip)
        program = imported_by_trial(given, partial(_traced, inputs, chip), first_traced)
        if not has_own_types(program):
            return program, inputs
        inputs = choices[0]
        if len({tuple(x.spec for x in choice) for choice in choices}) > 1:
            with suppress(tpusim.Error):  # the run will say what is wrong with the first
                inputs = first_traced(program)
        is_model = own or program is not given
        return program, _with_ending(inputs, "int32", _IDS) if is_model else inputs

    def _keep_integer_dtypes(
        self, cast: list[Input], program: Program, options: dict[str, Any]
    ) -> list[Input]:
        """Files of integers keep their dtype, if that is what the program needs."""
        kept = list(cast)
        for position, spec in enumerate(self.inputs):
            with suppress(tpusim.Error):
                plain = find_input(spec, position)
                if holds_indices(plain.format) and plain.format is not BOOL:
                    kept[position] = plain
        if [each.format for each in kept] != [each.format for each in cast]:
            for inputs in (cast, kept):
                with suppress(tpusim.Error):
                    typed = _typed_by_files(program, inputs)
                    tpusim.compile(typed, *map(_shape, inputs), **options)
                    return inputs
        return cast

    @contextmanager
    def working(self, doing: str) -> Iterator[None]:
        """Around any code of the user's, whose prints must stay out of the report."""
        text = f"{doing} {FIRST_RUN_NOTE}"
        with status(text), locating_errors(self.program), redirect_stdout(sys.stderr):
            yield


@contextmanager
def on_slice(machine: ChipLike, topology: str | None) -> Iterator[None]:
    """For loading a program: it is traced for the slice, and JAX has a device for each chip."""
    slice_ = check_options(machine, topology=topology).slice
    is_unset = "jax" not in sys.modules and "device_count" not in os.environ.get("XLA_FLAGS", "")
    if slice_ and is_unset and slice_.chips <= _MAX_JAX_DEVICES:
        os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(slice_.chips))
    with setting(SLICE, slice_):
        yield


def with_file_dtypes(program: Program, inputs: list[Input]) -> Program:
    """With its importer too, if it needs one."""
    attempt = partial(_traced, inputs, "v5e")
    return _typed_by_files(imported_by_trial(program, attempt, attempt), inputs)


def _with_ending(inputs: list[Input], old: str, new: str) -> list[Input]:
    """The same, with another ending for each random input that has this one."""
    return [
        find_input(f"{x.spec.partition(':')[0]}:{new}", position)
        if new and random_ending(x.spec) == old
        else x
        for position, x in enumerate(inputs)
    ]


def _traced(inputs: list[Input], chip: ChipLike, program: Program) -> None:
    types = list(map(_shape, inputs))
    trace(_typed_by_files(program, inputs), types, check_options(chip).target)


def _first_traced(choices: list[list[Input]], chip: ChipLike, program: Program) -> list[Input]:
    for inputs in choices:
        if failure(partial(_traced, inputs, chip, program)) is None:
            return inputs
    raise tpusim.Error("the program takes none of these inputs")


def _typed_by_files(program: Program, inputs: list[Input]) -> Program:
    """A JAX program sees each file's own dtype, such as float64, as it would see an array's."""
    if not has_own_types(program):
        return program
    dtypes = (x.format.dtype if x.own_dtype is None else x.own_dtype for x in inputs)
    examples = [np.zeros((), dtype) for dtype in dtypes]
    return flat_program(program, examples)[0]


def sweep_inputs(given: list[str], specs: Sequence[str] | None, fmt: Format | None) -> Inputs:
    """Only headers are read, but for arrays that may affect timing."""
    found = find_tuned_inputs(specs or given, fmt)
    return Inputs(list(map(_timing_input, found)), lambda: [x.load().array for x in found])


def find_tuned_inputs(specs: Sequence[str], fmt: Format | None) -> list[Input]:
    """Each is cast to `fmt`, unless it holds indices."""
    found = []
    for position, spec in enumerate(specs):
        try:
            own = find_input(spec, position)
        except tpusim.Error:  # an FP8 file needs to be told its format
            own = find_input(spec, position, fmt)
        found.append(own if holds_indices(own.format) else find_input(spec, position, fmt))
    return found


def _random(kind: Shape, position: int) -> Input:
    given = find_input(f"{'x'.join(map(str, kind.shape or (1,)))}:{kind.format}", position)
    return given if kind.shape else _as_scalar(given)


def _as_scalar(given: Input) -> Input:
    return Input(given.spec, (), given.format, lambda: given.load().original.reshape(()))


def _shape(given: Input) -> Shape:
    return Shape(given.shape, given.format.dtype)


def _timing_input(given: Input) -> Shape | HostArray:
    return given.load().array if may_affect_timing(given.shape, given.format) else _shape(given)
