"""Calls a PyTorch module: on traced arrays by way of its export, and on plain ones as it is."""

import copy
import inspect
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from tpusim.errors import Error
from tpusim.importers.pytorch import module_state, trees
from tpusim.importers.pytorch.exporter import Export, export
from tpusim.importers.pytorch.tensors import dtype_for, to_array, to_tensor
from tpusim.importers.pytorch.translator import translate
from tpusim.ir.builder import is_tracing
from tpusim.ir.types import Shape
from tpusim.numerics.formats import F32, format_of
from tpusim.trace.foreign_programs import JAX, TORCH, framework_of, origin_of, owner_of
from tpusim.trace.promotion import as_array
from tpusim.trace.tracer import Array, DuckArray

_KEPT_EXPORTS = 8


class TorchProgram:
    """As `jax.jit` does, it traces once for each set of shapes. Weights are read at each run."""

    for_xla, framework = True, TORCH.name
    flatten_tree = staticmethod(trees.flatten_tree)

    def __init__(self, fn: Callable[..., Any]) -> None:
        _require_callable(fn)
        self.__wrapped__ = fn
        self._exports: dict[Hashable, Export] = {}
        self.__name__ = _name_of(fn)
        with suppress(ValueError, TypeError):
            self.__signature__ = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)

    @property
    def has_f32_module(self) -> bool:
        weights = self.__wrapped__.parameters() if isinstance(self.__wrapped__, nn.Module) else ()
        return any(x.element_size() > 2 for x in weights)

    def in_bf16(self) -> "TorchProgram":
        """The same, after `module.to(torch.bfloat16)` on a copy."""
        assert isinstance(self.__wrapped__, nn.Module)
        narrow = {  # as the copy's memo, so that the f32 weights are never copied
            id(x): nn.Parameter(x.detach().to(torch.bfloat16), x.requires_grad)
            for x in self.__wrapped__.parameters()
            if x.is_floating_point()
        }
        return TorchProgram(copy.deepcopy(self.__wrapped__, narrow).to(torch.bfloat16))

    def __repr__(self) -> str:
        return f"from_torch({self.__name__})"

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchProgram, (self.__wrapped__,)  # a worker exports it again

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if len(args) == 1 and self._are_keywords(args[0]):
            keywords, args = {**args[0], **keywords}, ()
        leaves, given = trees.flatten((args, keywords))
        arrays = [to_array(x) if isinstance(x, torch.Tensor) else x for x in leaves]
        modules = module_state.modules_of(self.__wrapped__)
        return (self._traced if is_tracing() else self._in_pytorch)(arrays, given, modules)

    def _are_keywords(self, arg: object) -> bool:
        """A tokenizer's or a processor's result names the arguments of `forward`."""
        names = getattr(self, "__signature__", inspect.Signature()).parameters
        if not isinstance(arg, Mapping) or arg.keys().isdisjoint(names):
            return False
        return arg.keys() <= names.keys() or any(p.kind is p.VAR_KEYWORD for p in names.values())

    def _traced(
        self, arrays: list[Any], given: trees.Structure, modules: dict[str, nn.Module]
    ) -> Any:
        for shape in (x for x in arrays if isinstance(x, Shape)):
            raise Error(f"{shape} has no values; pass it to tpusim.run as an argument")
        inputs: list[DuckArray] = [as_array(x) if x.size else x for x in arrays]
        types = tuple((x.shape, _dtype_for(x, modules)) for x in inputs)
        key = given.key and (given.key, types, module_state.fingerprint(self.__wrapped__, modules))
        if (exported := self._exports.pop(key, None)) is None:
            device = module_state.device_of(modules)
            examples = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in types]
            exported = export(self.__wrapped__, modules, given, examples)
        if key:
            self._exports = dict([*self._exports.items(), (key, exported)][-_KEPT_EXPORTS:])
        return exported.returned.filled(translate(exported, inputs))

    def _in_pytorch(
        self, arrays: list[Any], given: trees.Structure, modules: dict[str, nn.Module]
    ) -> Any:
        device = module_state.device_of(modules)
        if device.type == "meta" or any(isinstance(x, Shape) for x in arrays):
            raise Error(f"{self.__name__} has no values to compute on; time it with tpusim.run")
        args, keywords = given.filled(
            [to_tensor(x, _dtype_for(x, modules), device) for x in arrays]
        )
        # The fast path gives other values for padding, and an export does not take it.
        with torch.no_grad(), patch("torch.backends.mha._is_fastpath_enabled", False):
            results, rebuild = trees.flatten_tree(self.__wrapped__(*args, **keywords))
        return rebuild(results)


def _dtype_for(x: Array | np.ndarray[Any, Any], modules: dict[str, nn.Module]) -> torch.dtype:
    fmt = format_of(x.dtype)
    return torch.float64 if fmt is F32 and module_state.is_in_float64(modules) else dtype_for(fmt)


def _name_of(fn: Callable[..., Any]) -> str:
    if isinstance(fn, partial):
        return _name_of(fn.func)
    if inspect.ismethod(fn) and fn.__name__ == "forward":
        return type(fn.__self__).__name__
    return getattr(fn, "__name__", type(fn).__name__)


def _require_callable(fn: object) -> None:
    if isinstance(fn, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise Error("torch.export cannot trace TorchScript; pass the module that it was made from")
    if framework_of(owner := owner_of(fn)) is JAX:
        raise Error("{}; pass {} instead".format(*origin_of(owner, JAX)))
    if not callable(fn):
        raise Error(f"from_torch takes a module or a function, not {type(fn).__name__}")
