"""The public API and the command line, as lines of text.

`python -m tests.released.surface` adds what is new to `surface.txt`, and never takes a line away.
"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import typer

from tpusim.cli.app import app

PINNED = Path(__file__).with_name("surface.txt")
MODULES = ("", ".fleet", ".kernels", ".lang", ".mxu", ".nn", ".pod", ".sparsecore")


def surface():
    for module in (import_module(f"tpusim{name}") for name in MODULES):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    yield from _flags("tpusim", typer.main.get_command(app))


def _described(name, thing):
    yield name
    if inspect.isfunction(thing):
        for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
            by_place = f" at {place}" * (parameter.kind <= parameter.VAR_POSITIONAL)
            is_plain = isinstance(parameter.default, int | float | str | tuple | None)
            yield f"{name}({parameter.name}{f'={parameter.default!r}' * is_plain}){by_place}"
    elif inspect.isclass(thing):
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        own = (x for base in thing.__mro__ if "tpusim" in base.__module__ for x in vars(base))
        members = {*own, *(field.name for field in fields), *getattr(thing, "model_fields", ())}
        for member in sorted(x for x in members if not x.startswith(("_", "model_"))):
            yield from _described(f"{name}.{member}", inspect.getattr_static(thing, member, None))


def _flags(name, command):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for word, inner in getattr(command, "commands", {}).items():
        yield from _flags(f"{name} {word}", inner)


if __name__ == "__main__":
    known = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*known, *surface()})))
