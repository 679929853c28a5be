"""Sets two runs side by side: by cause, module, op and line. It works on their JSON."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tpusim.ir import Source
from tpusim.profiler.modules import Row, folded_scopes, grouped, op_kind
from tpusim.profiler.op_rows import main_result, op_label, op_name, shape_of

Run = Mapping[str, Any]


class Cost(NamedTuple):
    """A part of one run."""

    name: str
    cycles: int
    keys: tuple[Hashable, ...]  # by which to find it in the other run, from the surest on
    detail: str = ""


Pair = tuple[Cost | None, Cost | None]


def differences(before: Run, after: Run) -> dict[str, Any]:
    """Each table has a row for each part of either run, with the largest change in time first."""
    runs = before, after
    has_profiles = all("profile" in run for run in runs)
    folded = folded_scopes([*before["ops"], *after["ops"]])
    ops = [
        [{**x, "scope": folded[x.get("scope", "")]} for x in run["ops"] if x["calls"]]
        for run in runs
    ]
    tables = {
        "causes": paired(*map(_by_cause, runs)),
        "modules": paired(*map(_by_module, ops)) if any(folded) else [],
        "ops": paired(*map(_by_op, ops)),
        "lines": paired(*(map(_by_line, runs) if has_profiles else map(_by_source, ops))),
    }
    totals = _totals(before), _totals(after)
    return {
        "format": 1,
        "before": totals[0],
        "after": totals[1],
        "speedup": totals[0]["seconds"] / totals[1]["seconds"],
        "lines_from": "profile" if has_profiles else "ops",
        **{name: _rows(pairs, before, after) for name, pairs in tables.items()},
    }


def paired(before: Iterable[Cost], after: Iterable[Cost]) -> list[Pair]:
    """Two parts are the same if they share a key that no other unpaired part has."""
    old, new, pairs = list(before), list(after), list[Pair]()
    for level in range(max((len(cost.keys) for cost in old), default=0)):
        olds, news = (grouped((x.keys[level], x) for x in side) for side in (old, new))
        same = [key for key in olds if len(olds[key]) == len(news.get(key, ())) == 1]
        pairs += ((olds.pop(key)[0], news.pop(key)[0]) for key in same)
        old, new = ([x for group in side.values() for x in group] for side in (olds, news))
    return [*pairs, *((cost, None) for cost in old), *((None, cost) for cost in new)]


def _totals(run: Run) -> dict[str, Any]:
    kernels = dict.fromkeys(kernel["name"] for kernel in run["kernels"])
    return {
        "name": run.get("name") or ", ".join(kernels),
        **{
            key: run[key] for key in ("chip", "clock_hz", "cycles", "flops", "utilization", "bound")
        },
        **({"topology": run["topology"]} if "topology" in run else {}),
        "seconds": run["cycles"] / run["clock_hz"],
        "hbm_bytes": run["traffic"]["hbm_read"] + run["traffic"]["hbm_write"],
        "estimated_energy_joules": sum(run["estimated_energy_joules"].values()),
        "kernels": len(run["kernels"]),
    }


def _rows(pairs: Sequence[Pair], before: Run, after: Run) -> list[dict[str, Any]]:
    rows = []
    for old, new in pairs:
        latest = new or old
        assert latest
        sides = {"before": _side(old, before), "after": _side(new, after)}
        was, now = (side["seconds"] if side else 0 for side in sides.values())
        row = {"name": latest.name, "detail": latest.detail, **sides, "saved_seconds": was - now}
        rows.append((-abs(was - now), -now, row))
    return [row for *_, row in sorted(rows, key=lambda each: each[:2])]


def _side(cost: Cost | None, run: Run) -> dict[str, Any] | None:
    if cost is None:
        return None
    return {"name": cost.name, "cycles": cost.cycles, "seconds": cost.cycles / run["clock_hz"]}


def _by_cause(run: Run) -> list[Cost]:
    return [Cost(cause, cycles, (cause,)) for cause, cycles in run["breakdown"].items()]


def _by_module(rows: Sequence[Row]) -> Iterator[Cost]:
    for scope, own in grouped((row["scope"], row) for row in rows).items():
        yield Cost(scope or "(in no scope)", _cycles(own), (scope,))


def _by_source(rows: Sequence[Row]) -> Iterator[Cost]:
    """An edit moves lines, so one that is not in the other run is known by the ops that it has."""
    for line, own in grouped((row["source"] or "(no line)", row) for row in rows).items():
        work = frozenset((row["scope"], _main_op(row), _shape(row)) for row in own)
        yield Cost(line, _cycles(own), ((line, work), work, line))


def _by_op(rows: Sequence[Row]) -> Iterator[Cost]:
    """A change may move an op's line, fuse other ops into it, or alter its result's type."""
    for own in grouped(((row["scope"], op_kind(row)), row) for row in rows).values():
        label, line, result = op_label(own[0]), own[0]["source"], main_result(own[0])
        scope, name, main, shape = (
            own[0]["scope"],
            op_name(own[0]),
            _main_op(own[0]),
            _shape(own[0]),
        )
        likenesses = (line, name, result), (name, shape), (line, main, shape), (line, name)
        looser = (main, shape), (line, main), (name,)
        keys = tuple((scope, *key) for key in (*likenesses, *looser))
        yield Cost(label, _cycles(own), keys, result)


def _by_line(run: Run) -> Iterator[Cost]:
    """An edit moves lines, so they are known by their text first."""
    cycles = Counter[tuple[str, str]]()
    for line in run["profile"]["lines"]:
        place = str(Source(line["file"], line["number"]))
        cycles[place, line["text"]] += line["cycles"] + line["stalls"]
    for (place, text), total in cycles.items():
        yield Cost(place, total, ((place, text), text or place, place), text)


def _main_op(row: Row) -> str:
    return op_name(row).partition("+")[0]


def _shape(row: Row) -> tuple[int, ...]:
    return shape_of(main_result(row))


def _cycles(rows: Iterable[Row]) -> int:
    return sum(row["cycles"] for row in rows)
