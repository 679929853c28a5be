"""Has `torch.export` trace a call, and decompose it into the operators that have rules."""

import io
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from functools import cache
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import fx, nn
from torch._decomp import get_decompositions
from torch.export import ExportedProgram
from torch.fx.traceback import annotate, preserve_node_meta
from torch.overrides import TorchFunctionMode

from tpusim.errors import Error
from tpusim.importers.pytorch import trees
from tpusim.importers.pytorch.rule_table import DECOMPOSED, rule_for
from tpusim.ir import Source
from tpusim.ir.source_locations import cited_frame, located, user_source
from tpusim.trace.foreign_programs import TORCH, wrong_importer

_LINE = "cited_line"  # the annotation of a node
_DATA_DEPENDENT = (
    "the code branches on a tensor's values, or takes a size from them; "
    "use torch.where or torch.cond, and sizes that follow from the inputs' shapes"
)


class Export(NamedTuple):
    program: ExportedProgram
    returned: trees.Structure
    prefix: str  # of every module path, where it says nothing

    def path(self, qualified_name: str) -> str:
        """Of a module or a weight, as the user's module names it."""
        path = qualified_name.removeprefix("held").removeprefix(".")
        return path.removeprefix(self.prefix).removeprefix(".")

    def source_of(self, node: fx.Node, caller: Source | None) -> Source | None:
        modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        scopes = (caller and caller.scope, self.path(modules[-1]) if modules else "")
        scope = "/".join(filter(None, scopes))
        line: Source | None = node.meta.get("custom", {}).get(_LINE) or caller
        return line and Source(line.path, line.line, scope)


def export(
    fn: Callable[..., object],
    modules: Mapping[str, nn.Module],
    given: trees.Structure,
    examples: Sequence[torch.Tensor],
) -> Export:
    """`given` is the structure of the arguments and the keywords, whose tensors are `examples`."""
    call = _Call(fn, modules, given)
    on_meta = any(x.is_meta for x in (*examples, *call.parameters()))
    # PyTorch's transformer reads a mask's values to find a shortcut, which an export cannot do.
    with (
        patch("torch.nn.modules.transformer._detect_is_causal_mask", _as_stated),
        _explained_failures(fn),
        torch.no_grad(),
        torch.device("meta") if on_meta else nullcontext(),
    ):
        program = torch.export.export(call, tuple(examples), strict=False)
        program = program.run_decompositions(dict(_decompositions()))
    for module in program.graph_module.modules():
        module.graph.eliminate_dead_code(_is_an_edge)  # assertions, and all that only they use
    return Export(program, call.returned(), next(iter(modules)) if len(modules) == 1 else "")


def _as_stated(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
    return bool(is_causal)


def _is_an_edge(node: fx.Node) -> bool:
    return node.op in ("placeholder", "output")


class _Call(nn.Module):  # type: ignore[misc]
    """The function, on a flat list of tensors. It holds the modules, so that export names them."""

    def __init__(
        self, fn: Callable[..., object], modules: Mapping[str, nn.Module], given: trees.Structure
    ) -> None:
        super().__init__()
        self.held = nn.Module()
        self.held._modules.update(modules)
        structures: list[trees.Structure] = []

        # Export resets a module's attributes after tracing it, but leaves closures alone.
        def call(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            args, keywords = given.filled(tensors)
            with preserve_node_meta(), _Lines():
                results, structure = trees.flatten(fn(*args, **keywords))
            structures.append(structure)
            return results

        self.call, self.returned = call, structures.pop

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self.call(tensors)


class _Lines(TorchFunctionMode):  # type: ignore[misc]
    """Gives each node its line. Export's own stack traces hold only methods called `forward`."""

    def __torch_function__(
        self, func: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the body of a branch or a loop
            return func(*args, **(kwargs or {}))
        with annotate({_LINE: _cited(traceback.walk_stack(sys._getframe(1)))}):
            result = func(*args, **(kwargs or {}))
            if func is torch.tensor and result.is_meta:  # it would have no values, and be read-only
                return func(*args, **(kwargs or {}) | {"device": "cpu"}).to("meta")
            return result


def _cited(stack: Iterable[tuple[FrameType, int]]) -> Source | None:
    """The stack starts with its innermost frame. PyTorch's own lines are the last resort."""
    named = ((frame, line) for frame, line in stack if "__name__" in frame.f_globals)  # not eval's
    frames = [(x.f_globals["__name__"], (x.f_code.co_filename, line)) for x, line in named]
    found = cited_frame(line for module, line in frames if not module.startswith("torch."))
    found = found or cited_frame(line for module, line in frames if module.startswith("torch.nn."))
    return found and Source(*found)


@contextmanager
def _explained_failures(fn: object) -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)  # it logs a traceback before it raises
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):  # it prints whole graphs
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        source = _cited([*traceback.walk_tb(error.__traceback__)][::-1]) or user_source()
        if isinstance(error, Error):
            raise located(error, source) from None
        if problem := wrong_importer(fn, error, TORCH):
            raise located(problem, source) from error
        kind, reason = type(error).__name__, str(error).strip().partition("\n")[0]
        reason = _DATA_DEPENDENT if "DataDependent" in kind else f"{kind}: {reason}"
        raise located(Error(f"torch.export cannot trace this call: {reason}"), source) from error
    finally:
        logging.disable(level)


@cache
def _decompositions() -> dict[torch._ops.OperatorBase, Callable[..., object]]:
    """Into the core operators, and a few of those into others, except for all that have rules."""
    table = torch.export.default_decompositions().materialize()
    table |= get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED])
    return {op: way for op, way in table.items() if not rule_for(op)}
