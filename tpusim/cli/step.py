"""`tpusim step`: the debugger, driven by commands from a terminal or a pipe."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import TypeVar

import numpy as np

from tpusim.cli.program_arguments import Job
from tpusim.cli.terminal import show, show_error, shows_unicode
from tpusim.debugger.debug import Debugger, debug
from tpusim.debugger.snapshots import Memory
from tpusim.errors import Error, suggest
from tpusim.report import machine_state
from tpusim.report.summary import summary

_ALIASES = {"s": "step", "b": "back", "c": "continue", "q": "quit", "why": "stall", "?": "help"}
_END = sys.maxsize

T = TypeVar("T")


def step_through(job: Job) -> bool:
    """Whether all went well. At a terminal, a bad command has been seen and does not count."""
    program, arguments, options, _ = job.load()
    with job.working("starting"):
        session = Session(debug(program, *arguments, **options).step(0))
    at_terminal, ok = bool(sys.stdin and sys.stdin.isatty()), True
    if at_terminal:
        show(f"Type help for the commands. An empty line repeats the last.\n{session.where()}")
    for line in _typed() if at_terminal else _piped():
        try:
            if (reply := session.execute(line)) is None:
                break
            show(reply)
        except Error as error:
            show_error(f"error: {error}")
            ok = False
        except KeyboardInterrupt:
            if not at_terminal:
                raise
            show(f"\n{session.where()}")
    return ok or at_terminal


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # gives `input` its editing and history
    line = ""
    while True:
        try:
            if line := input("(tpusim) ").strip() or line:
                yield line
        except KeyboardInterrupt:
            show("")
        except EOFError:
            show("")
            return


def _piped() -> Iterator[str]:
    for raw in sys.stdin.buffer if sys.stdin else ():
        line = raw.decode("utf-8-sig", "replace").strip()
        if line and not line.startswith("#"):
            yield line


class Session:
    """A command is a method `do_NAME`, whose docstring is its arguments and its help."""

    def __init__(self, debugger: Debugger) -> None:
        self.debugger = debugger
        self.commands: dict[str, Callable[[str], str | None]] = {
            name.removeprefix("do_"): getattr(self, name)
            for name in vars(Session)
            if name.startswith("do_")
        }

    def execute(self, line: str) -> str | None:
        """The reply, or None to quit."""
        word, *rest = line.split(maxsplit=1)
        name = _ALIASES.get(word.lower(), word.lower())
        if name not in self.commands:
            raise Error(f"unknown command {word!r}; {suggest(name, self.commands, most=20)}")
        if rest and not self._usage(name)[0]:
            raise Error(f"{name} takes nothing after it")
        return self.commands[name]("".join(rest))

    def where(self) -> str:
        d = self.debugger
        if d.done:
            return f"cycle {d.cycle}: done"
        place = machine_state.position_text(d.cycle, d.core, d.kernel, d.grid_step, d.chip)
        return f"{place}\n{machine_state.bundle_text(d.bundle, d.stall)}"

    def do_step(self, text: str) -> str:
        """[N]: Run N cycles, or one."""
        self.debugger.step(_number(text or "1"))
        return self.where()

    def do_back(self, text: str) -> str:
        """[N]: Go back N cycles, or one."""
        self.debugger.seek(max(self.debugger.cycle - _number(text or "1"), 0))
        return self.where()

    def do_seek(self, text: str) -> str:
        """CYCLE: Go to a cycle."""
        self.debugger.seek(_number(text))
        return self.where()

    def do_grid(self, text: str) -> str:
        """I J ...: Go to where a step of this kernel's grid begins."""
        self.debugger.seek_step(*map(_number, re.findall(r"[^\s,()]+", text)))
        return self.where()

    def do_until(self, text: str) -> str:
        """EXPRESSION: Step until it is true, as in: until mxu[0].valid.any()"""
        if not text:
            raise Error("until needs a Python expression, such as: until stall")
        names = _Names(self.debugger)
        code = _guarded(text, lambda: compile(text, "<until>", "eval"))
        self.debugger.run_until(lambda _: _guarded(text, lambda: bool(eval(code, names))))
        return self.where()

    def do_continue(self, _: str) -> str:
        """: Go to the end, or to a fault."""
        self.debugger.seek(_END)
        return self.where()

    def do_bundle(self, _: str) -> str:
        """: What issues in this cycle, and its source lines."""
        return self.where()

    def do_stall(self, _: str) -> str:
        """: Why the core stalls."""
        return f"  {self.debugger.stall or 'no stall'}"

    def do_mxu(self, text: str) -> str:
        """[N]: The PEs of MXU N, or a line for each MXU if there are several."""
        mxus = self.debugger.mxu
        if not text and len(mxus) != 1:
            return machine_state.mxus_text(mxus)
        if (number := _number(text or "0")) >= len(mxus):
            raise Error(f"there is no MXU {number}; {len(mxus)} are in use, counted from 0")
        return machine_state.pes_text(mxus[number])

    def do_vregs(self, text: str) -> str:
        """[N]: The live vregs, or the contents of one."""
        vregs = self.debugger.vregs
        if not text:
            return machine_state.vregs_text(vregs, self.debugger.cycle)
        if (number := _number(text.lower().removeprefix("v"))) not in vregs:
            raise Error(f"v{number} is not live; vregs lists those that are")
        return machine_state.array_text(vregs[number].values, vregs[number].poison)

    def do_vmem(self, text: str) -> str:
        """[NAME [INDEX]]: The buffers, or part of one, as in: vmem acc 0:4, 128:"""
        return _memory(self.debugger.vmem, text)

    def do_smem(self, text: str) -> str:
        """[NAME [INDEX]]: The same for SMEM."""
        return _memory(self.debugger.smem, text)

    def do_cmem(self, text: str) -> str:
        """[NAME [INDEX]]: The same for CMEM."""
        return _memory(self.debugger.cmem, text)

    def do_dmas(self, _: str) -> str:
        """: The DMAs in flight."""
        return machine_state.dmas_text(self.debugger.dmas)

    def do_chip(self, text: str) -> str:
        """N: Show chip N of a slice."""
        self.debugger.chip = _number(text)
        return self.where()

    def do_core(self, text: str) -> str:
        """N: Show core N."""
        self.debugger.core = _number(text)
        return self.where()

    def do_result(self, _: str) -> str:
        """: The report of the whole run."""
        return summary(self.debugger.result.to_dict(), ascii_only=not shows_unicode())

    def do_help(self, _: str) -> str:
        """: This list."""
        lines = []
        for name in self.commands:
            arguments, description = self._usage(name)
            alias = next((f" ({short})" for short, full in _ALIASES.items() if full == name), "")
            lines.append(f"  {f'{name} {arguments}'.strip() + alias:<21}{description}")
        return "\n".join(lines)

    def do_quit(self, _: str) -> None:
        """: Leave."""

    def _usage(self, name: str) -> tuple[str, str]:
        arguments, _, description = (self.commands[name].__doc__ or "...: ").partition(": ")
        return arguments, description


class _Names(dict[str, object]):
    """What an expression sees: `d`, `np`, and the debugger's attributes as they are now."""

    def __init__(self, debugger: Debugger) -> None:
        # The built-in exit and quit would close stdin.
        super().__init__(d=debugger, np=np, exit=sys.exit, quit=sys.exit)

    def __missing__(self, name: str) -> object:
        if not isinstance(getattr(Debugger, name, None), property):
            raise KeyError(name)
        return getattr(self["d"], name)


def _guarded(text: str, evaluate: Callable[[], T]) -> T:
    try:
        return evaluate()
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise Error(f"{text}: {type(error).__name__}: {' '.join(str(error).split())}") from None


def _number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}|[0-9]{1,3}([,_][0-9]{3}){1,5}", text):
        raise Error(f"expected a whole number, 0 or more, and got {repr(text) if text else 'none'}")
    return int(text.replace(",", ""))


def _memory(memory: Memory, text: str) -> str:
    if not text:
        return machine_state.memory_text(memory, memory.poison)
    # A name may itself end in brackets, as the refs of `*refs` do.
    name = next((name for name in memory if f"{text} ".startswith(f"{name} ")), None)
    name = name or re.split(r"[\s\[]", text)[0]
    values, poison = memory[name], memory.poison(name)
    axes = [axis.strip() for axis in text[len(name) :].strip(" []").split(",") if axis.strip()]
    try:
        index = tuple(map(_axis, axes))
        return machine_state.array_text(np.asarray(values[index]), np.asarray(poison[index]))
    except (ValueError, TypeError, IndexError, OverflowError):
        raise Error(
            f"[{', '.join(axes)}] is no index of {name}, of shape {values.shape}; "
            "give numbers or slices, with commas between them"
        ) from None


def _axis(text: str) -> int | slice:
    if ":" not in text:
        return int(text)
    return slice(*(int(part) if part.strip() else None for part in text.split(":")))
