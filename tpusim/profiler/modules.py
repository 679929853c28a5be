"""Rolls a run's ops up by module, and folds repeated layers into one row.

It works on the rows of `Result.to_dict()["ops"]`, and its own rows are ready for JSON. A folded
scope has a `*` in place of the layers' numbers, as in `encoder.layer.*.attention`, or else their
ranges, as in `layer3.[1-5]`, if only some of the layers are alike.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeVar

from tpusim.profiler.op_rows import main_result, op_label, op_name, shape_of

K = TypeVar("K")
V = TypeVar("V")
Row = Mapping[str, Any]
Total = dict[str, Any]

FIGURES = ("calls", "cycles", "flops", "hbm_bytes")

# A part of a scope, with the separator before it. A bare number belongs to the name that it counts.
_PART = re.compile(r"[./]*[^./]*[^./\d]\.\d+(?![^./])|[./]*[^./]+|[./]+")
_NUMBER = re.compile(r"\d+(?=\D*$)")
_DIGITS = re.compile(r"\d+")
_MAX_RANGES = 3

_Member = tuple[tuple[str, ...], Row]  # the parts of a row's scope that lie below some module


def module_tree(rows: Sequence[Row]) -> list[Total]:
    """The outermost modules, in the order in which they ran, each with its `children`.

    A module has the `FIGURES` of all that is inside it, and stands for `count` layers. Ops in no
    scope come last, with an entry for each source line, whose `scope` is empty.
    """
    folded, rows = folded_parts(rows), _that_ran(rows)

    def level(members: Sequence[Row], depth: int) -> Iterator[Total]:
        below = [row for row in members if len(folded[_scope(row)]) > depth]
        for parts, inside in grouped((folded[_scope(x)][: depth + 1], x) for x in below).items():
            count = len({parts_of(_scope(row))[: depth + 1] for row in inside})
            entry = _entry(parts[-1].lstrip("./"), "".join(parts), count, inside)
            yield entry | {"children": list(level(inside, depth + 1))}

    return [*level(rows, 0), *(line | {"children": []} for line in _by_line(rows))]


def costliest_layers(rows: Sequence[Row]) -> list[Total]:
    """Each module with only its own ops, and not its children's, so that they sum to the run."""
    folded = folded_scopes(rows)
    scoped = grouped((folded[_scope(row)], row) for row in _that_ran(rows) if _scope(row))
    layers = [
        _entry(scope, scope, len(set(map(_scope, own))), own) for scope, own in scoped.items()
    ]
    return _costliest_first([*layers, *_by_line(_that_ran(rows))])


def folded_ops(rows: Sequence[Row]) -> list[Total]:
    """The same op of each of `count` layers as one row, the costliest first.

    It is the first layer's row, with their folded `scope` and `label`, the totals of their
    `FIGURES`, and their places in `rows` as `ops`.
    """
    folded = folded_scopes(rows)
    alike = grouped(
        ((folded[_scope(row)], *op_kind(row)), at) for at, row in enumerate(rows) if row["calls"]
    )
    totals = []
    for (scope, *_), places in alike.items():
        first, sums = {**rows[places[0]], "scope": scope}, sum_of(rows[at] for at in places)
        totals.append(
            first | sums | {"label": op_label(first), "count": len(places), "ops": places}
        )
    return _costliest_first(totals)


def op_kind(row: Row) -> tuple[Hashable, ...]:
    """With the scope, what tells an op from others. A last layer's result may be laid out apart."""
    if depth := row.get("product_depth"):
        return op_name(row), row["source"], depth, row["flops"] // max(row["calls"], 1)
    return op_name(row), row["source"], main_result(row)


def folded_scopes(rows: Sequence[Row], others: Iterable[str] = ()) -> dict[str, str]:
    """The folded form of each row's scope, and of `others`, whose ops are fused into those rows."""
    rows = [*rows, *({"scope": scope, "flops": 0} for scope in others)]
    return {scope: "".join(parts) for scope, parts in folded_parts(rows).items()}


def folded_parts(rows: Sequence[Row]) -> dict[str, tuple[str, ...]]:
    folded: dict[str, tuple[str, ...]] = {}

    def fold(members: Sequence[_Member], above: tuple[str, ...]) -> None:
        folded.update((_scope(row), above) for parts, row in members if not parts)
        children = grouped((parts[0], (parts[1:], row)) for parts, row in members if parts)
        for siblings in grouped((_NUMBER.sub("\0", name), name) for name in children).values():
            for names in grouped((_work(children[x]), x) for x in siblings).values():
                name = _folded_name(names, is_all=len(names) == len(siblings))
                fold([member for x in names for member in children[x]], (*above, name))

    fold([(parts_of(_scope(row)), row) for row in rows], ())
    return folded


@lru_cache(maxsize=1 << 13)
def parts_of(scope: str) -> tuple[str, ...]:
    """Split at dots and slashes, so that the parts join to give the scope again."""
    return tuple(_PART.findall(scope))


def sum_of(rows: Iterable[Row]) -> dict[str, int]:
    figures = [[row[figure] for figure in FIGURES] for row in rows]
    return {name: sum(each[at] for each in figures) for at, name in enumerate(FIGURES)}


def _work(members: Sequence[_Member]) -> Hashable:
    """Equal for layers that are alike. Only products count, since the other ops fuse differently at
    the ends of a stack of layers."""
    flops = Counter[Hashable]()
    for parts, row in members:
        if row["flops"]:  # two products may take equal work in other shapes, as an MLP's do
            form = row.get("product_depth") or shape_of(main_result(row))
            flops[_DIGITS.sub("", "".join(parts)), form] += row["flops"]
    return frozenset(flops.items())


def _folded_name(names: Sequence[str], is_all: bool) -> str:
    if len(names) == 1:
        return names[0]
    numbers = sorted(int(_NUMBER.findall(name)[0]) for name in names)
    runs = [[x for _, x in run] for _, run in groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(ranges) > _MAX_RANGES:
        ranges[2:-1] = ["~"]
    return _NUMBER.sub("*" if is_all else f"[{','.join(ranges)}]", names[0])


def _by_line(rows: Sequence[Row]) -> list[Total]:
    lines = grouped((row["source"], row) for row in rows if not _scope(row))
    return [_entry(line or "(no line)", "", _repeats(own), own) for line, own in lines.items()]


def _repeats(rows: Sequence[Row]) -> int:
    """How often a line's commonest op was traced, which is once for each layer."""
    return max(Counter((row["name"], main_result(row)) for row in rows).values())


def _entry(name: str, scope: str, count: int, rows: Sequence[Row]) -> Total:
    return {"name": name, "scope": scope, "count": count, **sum_of(rows)}


def _costliest_first(totals: Iterable[Total]) -> list[Total]:
    return sorted(totals, key=lambda total: -total["cycles"])


def _that_ran(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row["calls"]]


def _scope(row: Row) -> str:
    return str(row.get("scope", ""))  # which a stored result may lack


def grouped(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    groups = defaultdict[K, list[V]](list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
