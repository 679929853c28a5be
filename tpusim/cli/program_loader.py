"""Loads PROGRAM, binds `--set` to it, and gives its errors a line of its file."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from tpusim.errors import CheckFailed, Error, suggest
from tpusim.importers.program_files import LoadedProgram, load

Program = Callable[..., Any]

_LOADABLE = (".mlir", ".mlirbc", ".bc", ".stablehlo", ".graph", ".onnx", ".pt", ".pth", ".pt2")
_ARRAYS = (".npy", ".npz", ".safetensors")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMEABLE = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def find_program(spec: str) -> Program:
    """A library kernel, a file that `load` reads, or a function or a model of a Python file."""
    path, name = _split(spec)
    if path is None and _is_loadable(spec):
        return load(spec)
    if path is None:
        library = import_module("tpusim.kernels")
        programs = {name: getattr(library, name) for name in library.__all__}
        if name not in programs:
            raise Error(f"unknown program {name!r}; {suggest(name, programs)}, or file.py:function")
    else:
        from tpusim.cli.imported_programs import imported_by_type

        module = _import_file(path)
        if name in vars(module) and callable(found := imported_by_type(vars(module)[name])):
            return cast(Program, found)
        own = [
            key for key, x in vars(module).items() if callable(x) and not _is_imported(x, module)
        ]
        problem = f"has no function {name!r}" if name else "needs :FUNCTION after it"
        raise Error(f"{path} {problem}; {suggest(name, own)}")
    program: Program = programs[name]
    return program


def parse_settings(texts: Sequence[str]) -> dict[str, object]:
    settings: dict[str, object] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise Error(f"--set takes NAME=VALUE, such as bm=512, not {text!r}")
        settings[name] = _parse_value(value)
    return settings


def bind(spec: str, program: Program, input_count: int, settings: dict[str, object]) -> Program:
    """`program` with its settings, once they and the number of inputs fit its signature."""
    if isinstance(program, LoadedProgram):
        program.require_count(input_count)
        for name in settings:
            raise Error(f"{spec} has no parameters; leave out --set {name}")
    with suppress(ValueError):  # some functions written in C have no signature
        parameters = list(inspect.signature(program).parameters.values())
        _require_fit(spec, parameters, input_count, settings)
    return partial(program, **settings) if settings else program


@contextmanager
def locating_errors(spec: str) -> Iterator[None]:
    """Turn whatever goes wrong under the user's file into an `Error` that names its line."""
    path, _ = _split(spec)
    try:
        yield
    except (Exception, SystemExit) as error:
        if path is None or isinstance(error, MemoryError):
            raise
        filename = os.path.abspath(path)
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == filename]
        message = " ".join(str(error).split())
        if isinstance(error, SyntaxError) and not lines and error.filename in (filename, None):
            lines, message = [error.lineno or 1], error.msg
        if not lines or (isinstance(error, Error) and f"{path.name}:" in message):
            raise
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {message}"
        kind = CheckFailed if isinstance(error, CheckFailed) else Error
        raise kind(f"{path}:{lines[-1]}: {cause.removesuffix(': ')}") from None


def _is_loadable(spec: str) -> bool:
    """By its suffix or, since no kernel's name has a dot or a slash, by being a file at all."""
    if spec.lower().endswith(_LOADABLE):
        return True
    return not spec.isidentifier() and os.path.isfile(spec) and not spec.lower().endswith(_ARRAYS)


def _split(spec: str) -> tuple[Path | None, str]:
    path, _, name = spec.rpartition(":")
    if spec.lower().endswith(".py"):
        path, name = spec, ""
    if not path.lower().endswith(".py"):
        return None, spec
    return Path(os.path.expanduser(path)), name


def _import_file(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()  # as bytes, `compile` sees to a BOM or a declared encoding
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}; check its path") from None
    if b"\0" in source:
        raise Error(f"{path} is not Python source in UTF-8; save it in that encoding")
    module = sys.modules["__program__"] = ModuleType("__program__")
    module.__file__ = os.path.abspath(path)
    # It may import the files beside it. They come last, so that none hides a library of ours.
    sys.path.append(os.path.dirname(module.__file__))
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


def _is_imported(value: object, module: ModuleType) -> bool:
    is_definition = inspect.isfunction(value) or inspect.isclass(value)
    return is_definition and value.__module__ != module.__name__


def _parse_value(text: str) -> int | float | bool | str:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _require_fit(
    name: str, parameters: list[Parameter], input_count: int, settings: dict[str, object]
) -> None:
    kinds = {each.kind for each in parameters}
    positional = [each for each in parameters if each.kind in _POSITIONAL]
    rest = [each for each in parameters if each not in positional[:input_count]]
    settable = [each.name for each in rest if each.kind in _NAMEABLE]
    unset = [each for each in rest if each.default is each.empty and each.name not in settings]
    too_many = input_count > len(positional) and Parameter.VAR_POSITIONAL not in kinds
    if too_many or any(each.kind in _POSITIONAL for each in unset):
        names = [each.name for each in positional if each.default is each.empty]
        wanted = f"{len(names)} input{'' if len(names) == 1 else 's'} ({', '.join(names)})"
        raise Error(f"{name} takes {wanted.removesuffix(' ()')}, but got {input_count}")
    for setting in settings:
        if any(each.name == setting for each in positional[:input_count]):
            raise Error(f"{setting} is an input of {name}; leave out --set {setting}")
        if setting not in settable and Parameter.VAR_KEYWORD not in kinds:
            raise Error(f"{name} has no parameter {setting!r}; {suggest(setting, settable)}")
    for each in unset:
        if each.kind is Parameter.KEYWORD_ONLY:
            raise Error(f"{name} needs a value for {each.name}; add --set {each.name}=VALUE")
