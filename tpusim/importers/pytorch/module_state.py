"""The modules that a function calls, and what about them an export depends on."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import chain

import torch
from torch import nn

_SETTINGS = (bool, int, float, str, type(None))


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
    inner: dict[str, object] = {}
    if isinstance(thing, nn.Module):
        yield name, thing
    elif isinstance(thing, partial):
        inner = {name: thing.func, **_numbered(name, thing.args), **thing.keywords}
    elif inspect.ismethod(thing):
        inner = {name: thing.__self__}
    elif isinstance(thing, list | tuple) and thing and isinstance(thing[0], nn.Module):
        inner = _numbered(name, thing)
    elif inspect.isfunction(thing) and not str(thing.__module__).startswith("torch."):
        variables = inspect.getclosurevars(thing)
        defaults = {p.name: p.default for p in inspect.signature(thing).parameters.values()}
        inner = {**variables.globals, **variables.nonlocals, **defaults}
    for key, value in inner.items():
        yield from _reachable(key, value, seen)


def _numbered(name: str, things: list[object] | tuple[object, ...]) -> dict[str, object]:
    return {f"{name}_{number}": thing for number, thing in enumerate(things)}


def device_of(modules: dict[str, nn.Module]) -> torch.device:
    tensors = (x for m in modules.values() for x in chain(m.parameters(), m.buffers()))
    return next((x.device for x in tensors), torch.device("cpu"))


def is_in_float64(modules: dict[str, nn.Module]) -> bool:
    return {x.dtype for m in modules.values() for x in m.parameters()} == {torch.float64}


def fingerprint(modules: dict[str, nn.Module]) -> Hashable:
    """It changes if a module, a hook, a setting or a tensor is replaced, but not with values."""
    return tuple(
        (module, *_state(vars(module)), *_state(getattr(config, "__dict__", {})))
        for root in modules.values()
        for module in root.modules()
        for config in [vars(module).get("config")]
    )


def _state(attributes: dict[str, object]) -> Iterator[Hashable]:
    for name, x in attributes.items():
        if isinstance(x, _SETTINGS):
            yield name, repr(x)
        elif isinstance(x, torch.Tensor):
            yield name, id(x), x.dtype, x.shape, x.device
        elif isinstance(x, dict):
            yield from _state(x)
        elif isinstance(x, list | tuple):
            yield from _state(dict(zip(map(str, range(len(x))), x, strict=True)))
        else:
            yield name, id(x)
