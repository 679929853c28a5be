"""A program's arguments and results: arrays, or tuples, lists and dicts of them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeGuard

import numpy as np

from tpusim.errors import Error
from tpusim.ir.types import Shape
from tpusim.numerics.casts import admit
from tpusim.numerics.formats import FORMATS, HostArray
from tpusim.trace.context import setting
from tpusim.trace.foreign_programs import refuse_foreign_arguments, refuse_model_data
from tpusim.trace.tracer import Array
from tpusim.trace.uint64_tracking import TRACKING

Program = Callable[..., Any]
Rebuild = Callable[[Sequence[object]], Any]  # from leaves to the tree that holds them

_TREES = (Mapping, list, tuple)
_MACHINE_DTYPES = {fmt.dtype for fmt in FORMATS}


def admit_arguments(args: Sequence[Any]) -> list[Any]:
    """Each argument as a `Shape`, or as an array in a format of the machine."""
    return [arg if isinstance(arg, Shape) else admit(arg) for arg in args]


def flat_program(
    fn: Program, args: Sequence[object], order_of: Program | None = None
) -> tuple[Program, tuple[Any, ...]]:
    """The same program on plain arguments, one for each array in `args`, and those.

    They come in the order in which `order_of` would take them, if that is given.
    """
    refuse_model_data(fn)
    is_typed = has_own_types(order_of or fn)
    if not callable(fn) or all(_is_plain(arg, is_typed) for arg in args):
        return fn, tuple(args)
    trees = [np.asarray(x) if _is_numbers(x, is_typed) else x for x in args]
    leaves, rebuild = flatten(order_of or fn, trees)
    if not is_from_jax(order_of or fn):
        refuse_foreign_arguments(leaves)
    is_bare = len(leaves) == len(args) and not any(isinstance(x, _TREES) for x in args)
    tracked = [None if is_typed else _tracked_dtype(leaf) for leaf in leaves]
    if is_bare and not is_typed and not any(map(_is_empty_or_0d, leaves)) and not any(tracked):
        return fn, tuple(leaves)
    are_arrays = [isinstance(leaf, np.ndarray) for leaf in leaves]
    leaves, rebuild = without_empty(leaves, partial(_as_in_numpy, are_arrays, tracked, rebuild))
    function = partial(fn.func, *fn.args) if isinstance(fn, partial) else fn
    flat = _Flat(function, rebuild, has_uint64=any(tracked))
    parts = ([x] if isinstance(x, Shape) else flatten(order_of or fn, x)[0] for x in trees)
    flat.leaf_counts = [sum(not _is_empty(leaf) for leaf in part) for part in parts]
    if is_bare and hasattr(_innermost(fn), "__name__"):
        vars(flat)["__name__"] = _innermost(fn).__name__  # a tuning record knows it by this
    return partial(flat, **fn.keywords) if isinstance(fn, partial) else flat, tuple(leaves)


def caller_positions(fn: Program, count: int, donate: Sequence[int]) -> tuple[int, ...]:
    """For each of a flat program's `count` arguments, which of the caller's arguments holds it."""
    while isinstance(fn, partial):
        fn = fn.func
    counts = fn.leaf_counts if isinstance(fn, _Flat) else [1] * count
    if (last := max(donate, default=-1)) >= len(counts):
        has = f"{len(counts)} argument{'s' * (len(counts) != 1)}"
        raise Error(f"donate names argument {last}, but the program is given {has}, counted from 0")
    return tuple(position for position, each in enumerate(counts) for _ in range(each))


def has_own_types(fn: Program) -> bool:
    """Whether it has dtypes of its own that the machine lacks, as a JAX function has keys."""
    while isinstance(fn, partial):
        fn = fn.func
    return hasattr(fn, "flatten_tree")


def is_from_jax(fn: Program) -> bool:
    return has_own_types(_innermost(fn))


def framework_name(fn: Program) -> str:
    """Of a program that has its own types."""
    return getattr(_innermost(fn), "framework", "JAX")


def is_for_xla(fn: Program) -> bool:
    """Whether XLA would compile it, if it ran on a real TPU."""
    return getattr(_innermost(fn), "for_xla", False)


def _is_plain(arg: object, is_typed: bool) -> bool:
    if isinstance(arg, np.ndarray):
        is_held = arg.dtype in _MACHINE_DTYPES if is_typed else arg.dtype != np.uint64
        return is_held and not _is_empty_or_0d(arg)
    return isinstance(arg, Shape)


def _tracked_dtype(leaf: object) -> np.dtype[np.generic] | None:
    dtype = leaf.dtype if isinstance(leaf, np.ndarray | np.generic) else None
    return dtype if dtype is not None and dtype == np.uint64 else None


def _is_empty(leaf: object) -> TypeGuard[HostArray]:
    return isinstance(leaf, np.ndarray) and not leaf.size


def _is_empty_or_0d(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and not (leaf.size and leaf.ndim)


def _as_in_numpy(
    are_arrays: Sequence[bool],
    tracked: Sequence[np.dtype[np.generic] | None],
    rebuild: Rebuild,
    leaves: Sequence[object],
) -> object:
    """The machine holds a 0-d array as it does a scalar, but only the array can be updated."""
    for is_array, dtype, leaf in zip(are_arrays, tracked, leaves, strict=True):
        if isinstance(leaf, Array):
            leaf.is_scalar, leaf.numpy_dtype = leaf.is_scalar and not is_array, dtype
    return rebuild(leaves)


def flatten(fn: Program, tree: object) -> tuple[list[Any], Rebuild]:
    """A tree's leaves, and how to rebuild it. A JAX program flattens its own kinds of tree."""
    leaves: list[Any] = []
    if own := getattr(_innermost(fn), "flatten_tree", None):
        leaves, rebuild = own(tree)
        return list(leaves), rebuild
    outline = _mapped(tree, lambda leaf: leaves.append(leaf) or ...)  # type: ignore[func-returns-value]
    return leaves, partial(_filled, outline)


def without_empty(leaves: Sequence[object], rebuild: Rebuild) -> tuple[list[Any], Rebuild]:
    """An empty array holds no data, so the machine never sees it, and `rebuild` puts it back."""
    empty = {at: x for at, x in enumerate(leaves) if _is_empty(x)}
    others = [x for at, x in enumerate(leaves) if at not in empty]
    return others, partial(_with_empty, rebuild, empty) if empty else rebuild


def _with_empty(
    rebuild: Rebuild, empty: Mapping[int, HostArray], leaves: Sequence[object]
) -> object:
    filled = list(leaves)
    for at, array in empty.items():
        filled.insert(at, admit(array).copy())
    return rebuild(filled)


def _filled(outline: object, leaves: Sequence[object]) -> object:
    rest = iter(leaves)
    return _mapped(outline, lambda _: next(rest))


def _mapped(tree: object, change: Callable[[object], object]) -> object:
    if isinstance(tree, Mapping):
        return {key: _mapped(branch, change) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([_mapped(branch, change) for branch in tree])
    return None if tree is None else change(tree)


def _is_numbers(thing: Any, is_typed: bool) -> bool:
    """Nested lists of numbers are one array, as they are to NumPy."""
    if type(thing) not in (list, tuple) or not thing:
        return False
    if is_typed and type(thing) is tuple and set(map(type, thing)) <= {bool, int, float}:
        return False  # such as a rate and a count, each with its own weak type
    with suppress(ValueError):
        first = thing
        while type(first) in (list, tuple) and first:
            first = first[0]
        return np.isscalar(first) and np.asarray(thing).dtype.kind not in "OSU"
    return False


def _innermost(fn: Any) -> Any:
    while isinstance(fn, partial | _Flat):
        fn = fn.func
    return fn


class _Flat:
    """A program of trees, called with their leaves."""

    def __init__(self, func: Program, rebuild: Rebuild, has_uint64: bool = False) -> None:
        self.func, self._rebuild, self._has_uint64 = func, rebuild, has_uint64
        self.leaf_counts: list[int] = []  # for each of the trees
        with suppress(ValueError):
            self.__signature__ = _flat_signature(func)
        if reference := getattr(_innermost(func), "reference", None):
            self.reference = _Flat(partial(reference, *getattr(func, "args", ())), rebuild)

    def __call__(self, *leaves: object, **keywords: object) -> object:
        args = self._rebuild(leaves)
        try:
            with setting(TRACKING, self._has_uint64):
                return self.func(*args, **keywords)
        except (AttributeError, TypeError, Error) as problem:
            # A list of rows may have been meant as one array.
            with suppress(AttributeError, TypeError, ValueError, Error):
                if any(map(_is_rows, args)):
                    return self.func(*map(self._stacked, args), **keywords)
            raise problem from None

    def _stacked(self, arg: object) -> object:
        return np.stack(flatten(self.func, arg)[0]) if _is_rows(arg) else arg


def _flat_signature(func: Program) -> inspect.Signature:
    """Any number of arrays, and then the parameters of `func` as optional keywords."""
    parameters = [inspect.Parameter("_arrays", inspect.Parameter.VAR_POSITIONAL)]
    for p in inspect.signature(func).parameters.values():
        if p.kind is p.VAR_KEYWORD:
            parameters.append(p)
        elif p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            default = None if p.default is p.empty else p.default
            parameters.append(p.replace(kind=p.KEYWORD_ONLY, default=default))
    return inspect.Signature(parameters)


def _is_rows(arg: object) -> bool:
    return (type(arg) is list or type(arg) is tuple) and all(
        isinstance(x, Array | np.ndarray | int | float) or _is_number(x) for x in arg
    )


def _is_number(leaf: object) -> bool:
    """Whether it is what a JAX program traces a Python number as."""
    return getattr(leaf, "weak", False) or getattr(leaf, "number", None) is not None
