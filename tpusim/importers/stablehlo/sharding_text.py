"""Reads a sharding's text: Shardy's, which names mesh axes, or HLO's, which lists devices."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error
from tpusim.ici.topology import MAX_CHIPS, Ints
from tpusim.spmd.partition_specs import Axes, Mesh, Spec, axes_of, replicated

_NAME = r'"((?:[^"\\]|\\.)*)"'
_SET = r'\{(?:[^}"]|"(?:[^"\\]|\\.)*")*\}'
_SHARDY = re.compile(rf"mesh<\[((?:{_NAME}=\d+(?:, )?)*)\](.*?)>, \[((?:{_SET}|[\w, ])*)\](.*)")
_TILED = re.compile(r"devices=\[([\d,]+)\](?:<=\[([\d,]+)\](?:T\(([\d,]+)\))?|([\d,]+))")


class Placement(NamedTuple):
    mesh: Mesh
    spec: Spec
    open_dims: Sequence[int] = ()
    unreduced: Axes = ()
    manual: Axes = ()  # in HLO's form, the axes along which the array is already one chip's
    is_in_order: bool = True  # or else it numbers the devices otherwise than its mesh does


def is_shardy(text: str) -> bool:
    return "mesh<" in text


def read_shardy(text: str, ndim: int) -> Placement:
    """The reader has put each mesh's definition in place of its name."""
    if not (found := _SHARDY.search(text)) or '":(' in text:
        raise _unreadable(text)
    sizes, _, order, dims, rest = found.groups()
    mesh = Mesh({name: int(size) for name, size in re.findall(rf"{_NAME}=(\d+)", sizes)})
    sets, unreduced = re.findall(_SET, dims), re.search(f"unreduced=({_SET})", rest)
    spec = (*(axis_names(each, mesh) for each in sets), *replicated(ndim))[:ndim]
    open_dims = [dim for dim, each in enumerate(sets) if each.endswith("?}")]
    summed = axis_names(unreduced[1], mesh) if unreduced else ()
    return Placement(mesh, spec, open_dims, summed, is_in_order=not order or mesh.chips == 1)


def read_groups(text: str) -> Ints:
    """Replica groups that are given as a mesh and some of its axes."""
    mesh, _, axes = text.partition("#stablehlo.axis_ref")
    sizes = {name: int(size) for name, size in re.findall(rf"{_NAME}(?:=|, size = )(\d+)", mesh)}
    names = tuple(re.findall(_NAME, axes))
    is_plain = (
        "sub_axis" not in text
        and "device_ids" not in text
        and 0 < math.prod(sizes.values()) <= MAX_CHIPS
    )
    if not (is_plain and sizes and sorted(names) == sorted(sizes.keys() & names)):
        raise Error(f"the groups {text:.120} are not supported; list their devices")
    return Mesh(sizes).replica_groups(names)


def axis_names(text: str, mesh: Mesh) -> Axes:
    return tuple(name for name in re.findall(_NAME, text) if mesh.sizes.get(name, 1) > 1)


def read_hlo(text: str, ndim: int, mesh: Mesh) -> Placement | None:
    """None if it says nothing. `mesh` is the module's own, from `mesh_of_tiles`."""
    listed = re.search(r"unspecified_dims=\[([\d,]*)\]", text)
    open_dims = _numbers(listed[1]) if listed else []
    if (tiles := _tiles(text)) is None:
        kind = re.match(r"\{(replicated|manual)\b", text)
        manual = tuple(mesh.sizes) if kind and kind[1] == "manual" else ()
        return kind and Placement(mesh, replicated(ndim), open_dims, manual=manual)
    if tiles.size != mesh.chips or tiles.ndim < ndim:
        raise _unreadable(text)
    ordered = tiles if _is_strided(tiles) else np.arange(tiles.size).reshape(tiles.shape)
    names, places = list(mesh.sizes), []
    for at, name in enumerate(names):  # where the first device's neighbour along each axis lies
        place = np.argwhere(ordered == mesh.size(names[at + 1 :]))[0]
        places.append((int(place.argmax()), -int(place.max()), name))
    spec = [tuple(x for dim, _, x in sorted(places) if dim == own) for own in range(tiles.ndim)]
    last = re.search(r"last_tile_dims=\{(.*?)\}", text)
    roles = zip(last[1].split(",") if last else (), spec[ndim:], strict=False)
    manual = axes_of(tuple(axes for role, axes in roles if role.strip() == "manual"))
    return Placement(mesh, tuple(spec[:ndim]), open_dims, (), manual, ordered is tiles)


def mesh_of_tiles(texts: Iterable[str], devices: int) -> Mesh:
    """The mesh with the fewest axes that can express all of a module's shardings in HLO's form."""
    tilings = [tiles for tiles in map(_tiles, texts) if tiles is not None]
    cuts = {1, max([devices, *(tiles.size for tiles in tilings)])}
    for tiles in tilings:
        ordered = tiles if _is_strided(tiles) else np.arange(tiles.size).reshape(tiles.shape)
        cuts.update(stride for stride, _ in _factors(ordered))
    steps = list(pairwise(sorted(cuts)))[::-1]
    if any(outer % inner for inner, outer in steps):
        raise Error("the module's shardings fit no one mesh; export it with a single mesh")
    return Mesh({f"axis{at}": outer // inner for at, (inner, outer) in enumerate(steps)})


@lru_cache(maxsize=256)
def _tiles(text: str) -> Ints | None:
    """The device of each tile."""
    if not (found := _TILED.search(text)):
        return None
    shape, iota, order, listed = (_numbers(group or "") for group in found.groups())
    try:
        if not 0 < math.prod(shape) <= MAX_CHIPS or (iota and math.prod(iota) > MAX_CHIPS):
            raise ValueError
        devices = np.arange(math.prod(iota)).reshape(iota).transpose(order or None)
        return np.reshape(listed or devices, shape)
    except ValueError:
        raise _unreadable(text) from None


def _factors(tiles: Ints) -> list[tuple[int, int]]:
    """The stride and the length of each run of evenly spaced devices, from minor to major."""
    found = []
    for dim in reversed(range(tiles.ndim)):
        line = np.moveaxis(tiles, dim, 0).reshape(tiles.shape[dim], -1)[:, 0]
        while len(line) > 1:
            breaks = np.flatnonzero(line != line[1] * np.arange(len(line)))
            length = max(int(breaks[0]), 2) if breaks.size else len(line)
            found.append((int(line[1]), length))
            line = line[::length]
    return found


def _is_strided(tiles: Ints) -> bool:
    """Whether it is a mesh in row-major order, with its axes rearranged."""
    devices = np.zeros(1, np.int64)
    for stride, length in _factors(tiles):
        devices = np.add.outer(np.arange(length) * stride, devices).ravel()
    is_whole = np.array_equal(np.sort(devices), np.arange(tiles.size))
    return is_whole and np.array_equal(devices, tiles.ravel())


def _numbers(text: str) -> list[int]:
    return [int(number[:18]) for number in re.findall(r"\d+", text)]


def _unreadable(text: str) -> Error:
    return Error(f"the sharding {text:.120} is not supported; export it again with whole mesh axes")
