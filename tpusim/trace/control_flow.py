"""Branches and loops: on the scalar unit in a kernel, and over kernels in a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from tpusim.errors import Error
from tpusim.ir import Op, Region, Value, ops
from tpusim.ir.builder import Variable, active, recording
from tpusim.ir.types import Shape, dimensions
from tpusim.numerics.formats import BOOL, INT32
from tpusim.trace import captures
from tpusim.trace.promotion import as_value, common_format, common_shape
from tpusim.trace.tracer import Array, ArrayLike

Carry = TypeVar("Carry")  # arrays and numbers, or nested tuples, lists and dicts of them
Predicate = Callable[[Carry], ArrayLike]
Body = Callable[[Carry], Carry]


def when(condition: ArrayLike) -> Callable[[Callable[[], object]], None]:
    """A decorator that runs a function here, on the steps where a scalar `condition` holds."""

    def decorate(body: Callable[[], object]) -> None:
        def taken() -> None:
            body()

        cond(condition, taken, lambda: None)

    return decorate


def cond(
    condition: ArrayLike, if_true: Callable[..., Any], if_false: Callable[..., Any], *args: object
) -> Any:
    """`if_true(*args)` or `if_false(*args)`, which must give values of the same types."""
    flag = _as_flag(condition)
    if flag.constant is not None:
        return copy_tree((if_true if flag.constant else if_false)(*args))
    regions: list[Region] = []
    trees, sides, changes = [], [], []
    for side in (if_true, if_false):
        with _nested() as (region, changed):
            trees.append(side(*args))
            sides.append([x if _is_weak(x) else Array(as_value(x)) for x in _leaves(trees[-1])])
        regions.append(region)
        changes.append(changed)
    if _structure(trees[0]) != _structure(trees[1]):
        raise Error("both sides of a branch must return as many values, nested alike")
    outer = list(changes[0] | changes[1])
    for region, ours, theirs, changed in zip(regions, sides, sides[::-1], changes, strict=True):
        region.results = (*map(_promoted, ours, theirs), *(changed.get(x, x.value) for x in outer))
    return _results(ops.Cond((flag,), regions=tuple(regions)), trees[0], outer)


@contextmanager
def _nested(types: Sequence[Shape] = ()) -> Iterator[tuple[Region, dict[Variable, Value]]]:
    """A region, and afterwards what it leaves in the arrays from outside that it changes."""
    changed: dict[Variable, Value] = {}
    with recording(types, nested=True) as region, captures.scope(is_control_flow=True):
        yield region, changed
        for storage, before in active().changed.items():
            changed[storage], storage.value = storage.value, before


def _results(op: Op, like: Carry, outer: Sequence[Variable]) -> Carry:
    """Add a branch or a loop, whose last results are those of the arrays that it changes."""
    results = active().add(op)
    for storage, value in zip(outer, results[len(results) - len(outer) :], strict=True):
        storage.rebind(value)
    return _as_carry(like, results)


def _as_carry(like: Carry, values: Sequence[Value]) -> Carry:
    carry: Carry = _rebuilt(like, map(Array, values))
    return carry


def copy_tree(tree: object) -> Any:
    """Branches and loops pass on values, so that these share memory with no other array."""
    if isinstance(tree, dict):
        return {key: copy_tree(branch) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([*map(copy_tree, tree)])
    return tree.copy() if isinstance(tree, Array | np.ndarray) else tree


def while_loop(condition: Predicate[Carry], body: Body[Carry], initial: Carry) -> Carry:
    """Carry a value, or nested tuples or dicts of them, through `body` while `condition` holds.

    A Python number in `initial` takes on the type that the body gives it.
    """
    return _loop(condition, body, initial, [])


def _loop(
    condition: Predicate[Carry], body: Body[Carry], initial: Carry, outer: list[Variable]
) -> Carry:
    """It also carries the `outer` arrays. The body is traced again if it changes any other."""
    given = _leaves(initial)
    first = list(map(as_value, given))
    enter = _as_flag(condition(_as_carry(initial, first)))
    operands = [*first, *(storage.value for storage in outer)]
    with _nested([value.type for value in operands]) as (region, written):
        for storage, value in zip(outer, region.parameters[len(first) :], strict=True):
            storage.rebind(value)
        returned = body(_as_carry(initial, region.parameters))
        if _structure(returned) != _structure(initial):
            raise Error("a loop's body must return as many values as it carries, nested alike")
        carried = list(map(_promoted, _leaves(returned), map(Array, first)))
        again = _as_flag(condition(_as_carry(initial, carried)))
    if len(written) > len(outer):
        return _loop(condition, body, initial, list(written))
    region.results = (again, *carried, *written.values())
    changed = [place for place, value in enumerate(carried) if value.type != first[place].type]
    if not changed:
        return _results(ops.Loop((enter, *operands), regions=(region,)), initial, outer)
    if not (weak := [place for place in changed if _is_weak(given[place])]):
        old, new = first[changed[0]].type, carried[changed[0]].type
        raise Error(f"a loop's body must keep the types that it carries, and {old} became {new}")
    for place in weak:
        given[place] = Array(_promoted(given[place], Array(carried[place])))
    initial = _rebuilt(initial, iter(given))
    return _loop(condition, body, initial, outer)


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body: Callable[[Any, Any], Any],
    init_val: Any = None,
    *,
    unroll: bool | int = False,
) -> Any:
    """`carry = body(i, carry)` for each `i` from `lower` up to `upper`.

    Each iteration drains the units' pipelines. With `unroll`, for bounds that are known, that many
    iterations (all, if it is `True`) are one basic block and overlap.
    """
    first, end = (as_index(bound, "a loop's bound") for bound in (lower, upper))
    if unroll is not True and (not unroll or unroll == 1):
        return while_loop(
            lambda state: state[0] < Array(end),
            lambda state: (state[0] + 1, body(*state)),
            (Array(first), init_val),
        )[1]
    if first.constant is None or end.constant is None:
        raise Error("only a loop with fixed bounds can be unrolled")
    indices = range(first.constant, end.constant)
    if unroll is not True and len(indices) > dimensions(unroll, "unroll")[0]:

        def several(number: Array, carry: Any) -> Any:
            start = number * unroll + indices.start
            return fori_loop(0, unroll, lambda i, c: body(start + i, c), carry, unroll=True)

        init_val = fori_loop(0, len(indices) // unroll, several, init_val)
        indices = indices[len(indices) // unroll * unroll :]
    for index in indices:
        init_val = body(index, copy_tree(init_val))
    return copy_tree(init_val)


def as_index(operand: ArrayLike, what: str) -> Value:
    value = as_value(int(operand) if isinstance(operand, np.integer) else operand)
    if not value.is_scalar or value.type.format.is_float:
        raise Error(f"{what} must be one integer, not {value.type}")
    return value if value.type.format is INT32 else as_value(Array(value), INT32)


def _as_flag(condition: ArrayLike) -> Value:
    flag = as_value(condition, BOOL)
    if not flag.is_scalar:
        raise Error(f"a branch needs one truth value, not {flag.type}; use np.where on blocks")
    return flag


def _is_weak(operand: ArrayLike) -> bool:
    return type(operand) in (int, float, bool)


def _promoted(operand: ArrayLike, other: ArrayLike) -> Value:
    """`operand` as a value. A Python number takes the type that it would have beside `other`."""
    if not _is_weak(operand):
        return as_value(operand)
    return as_value(operand, common_format([operand, other]), common_shape([other]))


def _leaves(tree: object) -> list[Any]:
    if isinstance(tree, dict):
        return _leaves([tree[key] for key in sorted(tree)])
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in _leaves(branch)]
    return [] if tree is None else [tree]


def _structure(tree: object) -> object:
    if isinstance(tree, dict):
        return {key: _structure(branch) for key, branch in tree.items()}
    return list(map(_structure, tree)) if isinstance(tree, tuple | list) else tree is None


def _rebuilt(like: object, leaves: Iterator[ArrayLike]) -> Any:
    if isinstance(like, dict):
        return {key: _rebuilt(like[key], leaves) for key in sorted(like)}
    if isinstance(like, tuple | list):
        branches = [_rebuilt(branch, leaves) for branch in like]
        return getattr(like, "_make", type(like))(branches)
    return None if like is None else next(leaves)
