"""The modules that a function calls, and what about them an export depends on."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import chain, islice

import numpy as np
import torch
from torch import nn

from tpusim.errors import Error
from tpusim.importers.pytorch.trees import attributes_of
from tpusim.numerics.formats import HostArray

_SETTINGS = (bool, int, float, str, type(None))
_MAX_DEPTH = 6  # of the objects that a module holds, such as a config within a config
_MAX_ITEMS, _MAX_COMPARED_BYTES = 1 << 12, 1 << 20


def modules_of(fn: Callable[..., object]) -> dict[str, nn.Module]:
    """By the names of the variables that hold them. One that is part of another is left out."""
    found = {module: name for name, module in reversed(list(_reachable("module", fn, set())))}
    parts = {part for module in found for part in module.modules() if part is not module}
    named: dict[str, nn.Module] = {}
    for module, name in reversed(found.items()):
        if module not in parts:
            named[f"{name}_{len(named)}" if name in named else name] = module
    return named


def _reachable(name: str, thing: object, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, nn.Module):
        yield name, thing
    for key, value in _variables(name, thing).items():
        yield from _reachable(key, value, seen)


def _variables(name: str, thing: object) -> dict[str, object]:
    """What a function reads besides its arguments."""
    if isinstance(thing, partial):
        return {name: thing.func, **_numbered(name, thing.args), **thing.keywords}
    if inspect.ismethod(thing):
        return {name: thing.__self__}
    if isinstance(thing, list | tuple) and thing and isinstance(thing[0], nn.Module):
        return _numbered(name, thing)
    if inspect.isfunction(thing) and not str(thing.__module__).startswith("torch."):
        variables = inspect.getclosurevars(thing)
        defaults = {p.name: p.default for p in inspect.signature(thing).parameters.values()}
        return {**variables.globals, **variables.nonlocals, **defaults}
    return {}


def _numbered(name: str, things: list[object] | tuple[object, ...]) -> dict[str, object]:
    return {f"{name}_{number}": thing for number, thing in enumerate(things)}


def device_of(modules: dict[str, nn.Module]) -> torch.device:
    tensors = (x for m in modules.values() for x in chain(m.parameters(), m.buffers()))
    return next((x.device for x in tensors), torch.device("cpu"))


def is_in_float64(modules: dict[str, nn.Module]) -> bool:
    return {x.dtype for m in modules.values() for x in m.parameters()} == {torch.float64}


def fingerprint(fn: Callable[..., object], modules: dict[str, nn.Module]) -> Hashable:
    """It changes with a setting, a hook or a replaced tensor, but not with a weight's values."""
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    code = type(fn).forward if isinstance(fn, nn.Module) else fn
    return autocast, *_state((modules, _variables("", code)), set(), _MAX_DEPTH)


def _state(x: object, seen: set[int], depth: int) -> Iterator[Hashable]:
    if isinstance(x, _SETTINGS):
        yield repr(x)
    elif isinstance(x, torch.Tensor | np.ndarray):
        yield from _tensor_state(x)
    elif id(x) in seen or not depth:
        yield id(x)
    else:
        seen.add(id(x))
        for name, part in _parts(x):
            yield name
            if type(part) is not OrderedDict or part:  # a module has many empty tables
                yield from _state(part, seen, _MAX_DEPTH if isinstance(x, nn.Module) else depth - 1)
        if not isinstance(x, dict | list | tuple | set):
            yield x if isinstance(x, nn.Module) else id(x)


def _parts(x: object) -> Iterable[tuple[Hashable, object]]:
    if isinstance(x, dict | list | tuple | set):
        return islice(x.items() if isinstance(x, dict) else enumerate(x), _MAX_ITEMS)
    is_code = inspect.isroutine(x) or inspect.isclass(x) or inspect.ismodule(x)
    return () if is_code else attributes_of(x).items()


def _tensor_state(x: torch.Tensor | HostArray) -> Iterator[Hashable]:
    """An export reads the values of a NumPy array, and may read those of a lone number."""
    if isinstance(x, np.ndarray):
        yield x.tobytes() if x.nbytes <= _MAX_COMPARED_BYTES else id(x)
    elif nn.parameter.is_lazy(x):
        raise Error("a lazy module has no weights yet; call it once in PyTorch first")
    else:
        yield id(x), x.dtype, x.shape, x.device
        if type(x) is torch.Tensor and x.numel() == 1 and not x.is_meta:
            yield repr(x.item())
