"""What Flax's and Equinox's models need beyond being pytrees. Neither library is imported here:
an object can be one of theirs only if the user has imported it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax

Merge = Callable[[Any], Any]  # from a pytree of state to a new object that holds it
StandIn = Callable[[jax.ShapeDtypeStruct, str], object]  # from a parameter's type and name


def _is_a(thing: object, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return any(isinstance(thing, getattr(library, name, ())) for name in classes)


def is_equinox(thing: object) -> bool:
    return _is_a(thing, "equinox", "Module")


def is_linen(thing: object) -> bool:
    return _is_a(thing, "flax.linen", "Module")


def is_nnx(thing: object) -> bool:
    """Such an object changes in place, and its parts may share variables."""
    return _is_a(thing, "flax.nnx", "Pytree", "Variable")


def split_nnx(node: object) -> tuple[Any, Merge]:
    """Its state, with each shared variable once. What is merged shares nothing with `node`."""
    nnx = sys.modules["flax.nnx"]
    graph, state = nnx.split(node)
    return state, lambda new: nnx.merge(graph, jax.tree.map(lambda x: x, new))  # new variables


def split_linen(module: Any) -> tuple[Any, Merge]:
    """The variables of a module that `bind` has given them."""
    scope = module.scope
    return module.variables, lambda new: module.bind(new, rngs=scope.rngs, mutable=scope.mutable)


def bound_call(
    fn: Any, args: Sequence[object], keywords: Mapping[str, object], stand_in: StandIn
) -> partial[Any]:
    """For an unbound linen module that is its `apply`, on abstract variables if none are given."""
    if not is_linen(fn) or fn.scope is not None:
        return partial(fn, *args, **keywords)
    if _starts_with_variables(args):
        return partial(fn.apply, *args, **keywords)
    own = {name: x for name, x in keywords.items() if name not in ("rngs", "mutable")}
    variables = jax.eval_shape(lambda: fn.init(jax.random.key(0), *args, **own))
    variables = jax.tree.map_with_path(lambda path, x: stand_in(x, dotted(path)), variables)
    return partial(fn.apply, variables, *args, **keywords)


def _starts_with_variables(args: Sequence[object]) -> bool:
    first = args[0] if args else None
    return isinstance(first, Mapping) and all(isinstance(x, Mapping) for x in first.values())


def usage_hint(fn: object, args: Sequence[object], reason: str) -> str:
    """For a call that JAX could not trace: how such a model is called, if that may help."""
    if "ShapeDtypeStruct" in reason or "TraceContextError" in reason:
        return "pass the model as an argument, as in from_jax(lambda model, x: model(x))"
    if is_linen(getattr(fn, "__self__", None)) and getattr(fn, "__name__", "") == "apply":
        has_variables = bool(args) and isinstance(args[0], Mapping)
        return "" if has_variables else "apply takes the variables first, from model.init(key, x)"
    is_of_shapes = any(word in reason for word in ("shape", "dimension", "rank"))
    if is_equinox(fn) and not hasattr(fn, "__wrapped__") and is_of_shapes:
        return "Equinox's layers take one example, so for a batch pass from_jax(jax.vmap(model))"
    return ""


def dotted(path: jax.tree_util.KeyPath) -> str:
    return str(jax.tree_util.keystr(path, simple=True, separator="."))
