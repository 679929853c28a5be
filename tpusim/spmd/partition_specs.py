"""Meshes and partition specs: parsing them, and sharding a shape or an array by them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from tpusim.errors import Error, suggest
from tpusim.ici.topology import AXIS_NAMES, MAX_CHIPS, Ints, Slice
from tpusim.ir.types import Shape
from tpusim.numerics.formats import HostArray
from tpusim.numerics.integers import is_integer

Axes = tuple[str, ...]
Spec = tuple[Axes, ...]  # for each dimension, the mesh axes that shard it, major to minor

MAX_AXES = 16

_UNSHARDED = ("", "_", "-", "none")


@dataclass(frozen=True, eq=False)
class Mesh:
    """Named axes of chips, which are numbered in row-major order."""

    sizes: dict[str, int]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and [*self.sizes.items()] == [*other.sizes.items()]

    def __hash__(self) -> int:
        return hash(tuple(self.sizes.items()))

    def __str__(self) -> str:
        return f"({', '.join(f'{name}={size}' for name, size in self.sizes.items())})"

    @classmethod
    def of_slice(cls, slice_: Slice) -> "Mesh":
        return cls(dict(zip(AXIS_NAMES, slice_.shape, strict=False)))

    @classmethod
    def of(cls, sizes: object) -> "Mesh":
        if not isinstance(sizes, Mapping) or not 1 <= len(sizes) <= MAX_AXES:
            raise Error(
                f"the mesh is {sizes!r:.60}; map from 1 to {MAX_AXES} names to their chips, "
                "such as {'data': 4, 'model': 2}"
            )
        for name, size in sizes.items():
            if not isinstance(name, str) or not name.isidentifier() or name.lower() in _UNSHARDED:
                raise Error(f"{name!r:.40} cannot name a mesh axis; use a word, such as data")
            if not (is_integer(size) and size > 0):
                raise Error(f"mesh axis {name} has size {size!r:.40}; give a whole number from 1")
        mesh = cls({name: int(size) for name, size in sizes.items()})
        if mesh.chips > MAX_CHIPS:
            raise Error(f"the mesh has {mesh.chips:,} chips; keep to {MAX_CHIPS:,}")
        return mesh

    @property
    def chips(self) -> int:
        return self.size(self.sizes)

    def require_slice(self, slice_: Slice) -> None:
        if self.chips != slice_.chips:
            raise Error(
                f"the mesh {self} has {self.chips:,} devices, and the {slice_.name} slice has "
                f"{slice_.chips:,} chips; pass topology={self.chips}, or make the mesh's sizes "
                f"multiply to {slice_.chips}"
            )

    def size(self, axes: Iterable[str]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def axes(self, given: object, what: str) -> Axes:
        """A name, several, or none. Axes of one chip shard nothing, and are left out."""
        if isinstance(given, str):
            given = [x for x in map(str.strip, given.split("+")) if x.lower() not in _UNSHARDED]
        names = [] if given is None else list(given) if isinstance(given, Sequence) else [given]
        for name in names:
            if not isinstance(name, str) or name not in self.sizes:
                hint = suggest(str(name), self.sizes)
                raise Error(f"{what} names the mesh axis {name!r:.40}, which is not there; {hint}")
        return tuple(name for name in map(str, names) if self.sizes[name] > 1)

    def spec(self, given: object, ndim: int, what: str) -> Spec:
        """From `("data", None)` or `"data,_"`. Dimensions that are left out are replicated."""
        entries = given.split(",") if isinstance(given, str) else [] if given is None else given
        if not isinstance(entries, Iterable) or isinstance(entries, Mapping | set):
            raise Error(f"the spec of {what} is {given!r:.40}; give one such as ('data', None)")
        spec = tuple(self.axes(entry, f"the spec of {what}") for entry in entries)
        if any(spec[ndim:]):
            raise Error(f"the spec {spec_text(spec)} is too long: {what} has {ndim} dimensions")
        if len(set(axes_of(spec))) < len(axes_of(spec)):
            raise Error(f"the spec {spec_text(spec)} of {what} repeats an axis; name each once")
        return (*spec, *replicated(ndim))[:ndim]

    def even_spec(self, given: object, kind: Shape, what: str) -> Spec:
        """The same, checking that it divides `kind` evenly."""
        spec = self.spec(given, kind.ndim, what)
        for dim, (length, axes) in enumerate(zip(kind.shape, spec, strict=True)):
            if length % self.size(axes):
                raise Error(
                    f"{what} is {kind}, and the {self.size(axes)} chips of {'+'.join(axes)} do "
                    f"not divide its dimension {dim}; pad it, or cut another"
                )
        return spec

    def dividing(self, spec: Spec, kind: Shape) -> Spec:
        """As many of each dimension's axes as divide it."""
        return tuple(
            tuple(axis for at, axis in enumerate(axes, 1) if length % self.size(axes[:at]) == 0)
            for length, axes in zip(kind.shape, spec, strict=True)
        )

    def specs(self, given: object, count: int, noun: str) -> list[object]:
        """An unparsed spec for each of `count` arrays."""
        if given is None:
            return [None] * count
        if isinstance(given, str) or not isinstance(given, Sequence) or len(given) != count:
            raise Error(
                f"give a list with one spec for each {noun}, {count} in all, not {given!r:.60}; "
                "None keeps an array whole on every chip"
            )
        return list(given)

    def shard_type(self, kind: Shape, spec: Spec) -> Shape:
        pairs = zip(kind.shape, spec, strict=True)
        return Shape([length // self.size(axes) for length, axes in pairs], kind.format)

    def global_type(self, shard: Shape, spec: Spec) -> Shape:
        pairs = zip(shard.shape, spec, strict=True)
        return Shape([length * self.size(axes) for length, axes in pairs], shard.format)

    def replica_groups(self, axes: Axes) -> Ints:
        """The chips that differ only along `axes`, as `[group, member]`."""
        chips, names = np.arange(self.chips).reshape(*self.sizes.values()), list(self.sizes)
        last = np.moveaxis(chips, [*map(names.index, axes)], range(-len(axes), 0))
        return last.reshape(-1, self.size(axes))

    def axis_indices(self, axes: Axes) -> Ints:
        """Each chip's index within its replica group."""
        return np.argsort(self.replica_groups(axes), axis=None) % self.size(axes)

    def shard_array(self, array: HostArray, spec: Spec) -> list[HostArray]:
        """Each chip's shard. Chips that hold the same part share one object."""
        indices = self.axis_indices(axes_of(spec)).tolist()
        boxes = dict(zip(indices, self._boxes(array.shape, spec), strict=True))
        shards = {index: array[*box, ...] for index, box in boxes.items()}
        return [shards[index] for index in indices]

    def assemble(self, shards: Sequence[HostArray], spec: Spec) -> HostArray:
        """Of the chips that hold the same part, the first gives it, as in JAX."""
        kind = self.global_type(Shape(shards[0].shape, shards[0].dtype), spec)
        array = np.empty(kind.shape, kind.dtype)
        for box, shard in zip(self._boxes(kind.shape, spec)[::-1], shards[::-1], strict=True):
            array[box] = shard
        return array

    def _boxes(self, shape: tuple[int, ...], spec: Spec) -> list[tuple[slice, ...]]:
        sides = [
            (length // self.size(axes), self.axis_indices(axes).tolist())
            for length, axes in zip(shape, spec, strict=True)
        ]
        return [
            tuple(slice(at[chip] * side, (at[chip] + 1) * side) for side, at in sides)
            for chip in range(self.chips)
        ]


def replicated(ndim: int) -> Spec:
    return ((),) * ndim


def axes_of(spec: Spec) -> Axes:
    return tuple(axis for axes in spec for axis in axes)


def without(spec: Spec, unwanted: Axes) -> Spec:
    return tuple(tuple(axis for axis in axes if axis not in unwanted) for axes in spec)


def extended(spec: Spec, offered: Spec) -> Spec:
    """`spec`, with the further minor axes of `offered` that it does not use elsewhere."""
    used = set(axes_of(spec))
    return tuple(
        have + tuple(takewhile(lambda axis: axis not in used, more[len(have) :]))
        if more[: len(have)] == have
        else have
        for have, more in zip(spec, offered, strict=True)
    )


def with_dim(spec: Spec, dim: int, axes: Axes) -> Spec:
    return (*spec[:dim], axes, *spec[dim + 1 :])


def spec_text(spec: Spec) -> str:
    return ",".join("+".join(axes) or "_" for axes in spec)
