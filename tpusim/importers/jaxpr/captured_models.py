"""Finds the models that a JAX function holds: in closures, globals, partials and wrappers.

Most can be traced where they are. An abstract one needs a stand-in for each array, and one from NNX
changes as it runs, so those are copied, and so is everything on the way to them.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import jax

from tpusim.importers.jaxpr import models
from tpusim.importers.jaxpr.jax_internals import jitted_like

_LIBRARIES = ("jax", "flax", "equinox", "optax", "numpy", "tpusim")  # their globals hold no model
_JITS = ("PjitFunction", "JitWrapped", "_JitWrapper")  # JAX's, NNX's and Equinox's


class CapturedModels:
    def __init__(self, stand_in: models.StandIn, *, every_shape: bool = False) -> None:
        """Outside a model a `ShapeDtypeStruct` may be only a type, as a kernel's `out_shape` is.
        With `every_shape`, those get a `stand_in` too."""
        self._stand_in, self._every_shape = stand_in, every_shape
        self._seen: dict[int, tuple[object, object]] = {}  # by id: the object, and its replacement
        self._states: list[tuple[object, list[object]]] = []  # NNX's copies, as they began
        self.names: dict[int, str] = {}  # by id, of the arrays in models and other pytrees

    def updates(self) -> list[jax.Array]:
        """The arrays that have since been assigned to the variables of NNX's models."""
        found = []
        for node, before in self._states:
            old = set(map(id, before))
            found += [x for x in jax.tree.leaves(models.split_nnx(node)[0]) if id(x) not in old]
        return [x for x in found if isinstance(x, jax.Array)]

    def prepared(self, thing: Any, name: str = "") -> Any:
        """`thing`, or a copy if anything within it had to change. `thing` itself never does."""
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing, thing  # in case it refers to itself
            self._seen[id(thing)] = thing, self._prepared(thing, name)
        return self._seen[id(thing)][1]

    def _prepared(self, thing: Any, name: str) -> object:
        if isinstance(thing, jax.ShapeDtypeStruct):
            return self._stand_in(thing, name) if self._every_shape else thing
        if models.is_nnx(thing):
            state, merge = models.split_nnx(thing)
            node = merge(self._tree(state, name, True))
            self._states.append((node, jax.tree.leaves(models.split_nnx(node)[0])))
            return node
        if models.is_linen(thing):
            if thing.scope is None:
                return thing
            variables, bind = models.split_linen(thing)
            return thing if (new := self._tree(variables, name, True)) is variables else bind(new)
        if type(thing).__name__ in _JITS:
            inner = thing.__wrapped__
            return (
                thing if (new := self.prepared(inner, name)) is inner else jitted_like(thing, new)
            )
        if isinstance(thing, FunctionType):
            return self._function(thing)
        if isinstance(thing, MethodType):
            parts = self._changed({"self": thing.__self__}, name)
            return MethodType(thing.__func__, parts["self"]) if parts else thing
        if type(thing) is partial:
            parts = {str(at): x for at, x in enumerate((thing.func, *thing.args))}
            changed, keywords = self._changed(parts, name), self._changed(thing.keywords)
            function, *args = (parts | changed).values()
            is_new = changed or keywords
            return partial(function, *args, **thing.keywords | keywords) if is_new else thing
        with suppress(TypeError, ValueError):  # as from a dict whose keys cannot be sorted
            if not jax.tree_util.all_leaves([thing]):
                return self._tree(thing, name, models.is_equinox(thing))
        is_instance = callable(thing) and not inspect.isclass(thing) and hasattr(thing, "__dict__")
        if is_instance and (attributes := self._changed(vars(thing))):
            vars(thing := copy.copy(thing)).update(attributes)
        return thing

    def _changed(self, parts: Mapping[str, object], name: str | None = None) -> dict[str, Any]:
        new = {key: self.prepared(x, key if name is None else name) for key, x in parts.items()}
        return {key: x for key, x in new.items() if x is not parts[key]}

    def _tree(self, tree: object, name: str, is_model: bool) -> object:
        def is_whole(part: object) -> bool:
            return part is not tree and (models.is_nnx(part) or models.is_equinox(part))

        def leaf(path: jax.tree_util.KeyPath, x: object) -> object:
            own = f"{name}.{models.dotted(path)}".lstrip(".")
            if is_model and isinstance(x, jax.ShapeDtypeStruct):
                return self._stand_in(x, own)
            if isinstance(x, jax.Array):
                self.names.setdefault(id(x), own)
                return x
            return self.prepared(x, own)

        old, structure = jax.tree.flatten_with_path(tree, is_whole)
        new = [leaf(*pair) for pair in old]
        is_same = all(x is y for x, (_, y) in zip(new, old, strict=True))
        return tree if is_same else structure.unflatten(new)

    def _function(self, function: FunctionType) -> FunctionType:
        code, scope = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        is_users = str(scope.get("__name__")).partition(".")[0] not in _LIBRARIES
        used = {name: scope[name] for name in _names_in(code) if name in scope} if is_users else {}
        contents = {}
        for name, cell in cells.items():
            with suppress(ValueError):  # it is empty
                contents[name] = cell.cell_contents
        new_globals, new_cells = self._changed(used), self._changed(contents)
        defaults = self.prepared(function.__defaults__), self.prepared(function.__kwdefaults__)
        has_defaults = (
            defaults[0] is function.__defaults__ and defaults[1] is function.__kwdefaults__
        )
        if has_defaults and not (new_globals or new_cells):
            return function
        closure = tuple((cells | {name: CellType(x) for name, x in new_cells.items()}).values())
        scope = scope | new_globals if new_globals else scope
        new = FunctionType(code, scope, function.__name__, defaults[0], closure)
        new.__kwdefaults__ = defaults[1]
        vars(new).update(vars(function))
        return new


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
