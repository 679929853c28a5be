"""Reads a trace of faults: a table, JSON, or a Python list. docs/goodput.md gives the columns."""

import json
import math
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from tpusim.errors import Error
from tpusim.fleet.faults.host_events import Episodes
from tpusim.fleet.faults.scenario import DAY_SECONDS, MAX_DAYS
from tpusim.io.dates import date_seconds, is_day_first
from tpusim.io.numerals import is_number
from tpusim.io.tables import MAX_BYTES, Row, plain_name, read_table
from tpusim.io.text_files import read_text

MAX_ROWS = 500_000
MAX_TABLE_BYTES = 32 << 20

_UNITS = {
    "seconds": (1, ("s", "sec", "secs", "second")),
    "minutes": (60, ("min", "mins", "minute")),
    "hours": (3600, ("h", "hr", "hrs", "hour")),
    "days": (DAY_SECONDS, ("d", "day")),
}
_TIMES = {
    "start": ("start_time", "started", "begin", "fault_start", "time", "timestamp"),
    "end": ("end_time", "ended", "fault_end", "repaired"),
    "duration": ("length", "downtime"),
}
_HOST = {"host": ("host_id", "hostname", "node", "node_id", "node_name", "machine", "server")}
_COLUMNS = {
    "event": ("event_type",),
    "event_time": (),  # in days, as in the InfiniteHBD trace
    **_TIMES,
    **{
        f"{time}_{unit}": tuple(f"{a}_{b}" for a in (time, *others) for b in (unit, *short))
        for time, others in (_TIMES | {"start": (*_TIMES["start"], "event_time")}).items()
        for unit, (_, short) in _UNITS.items()
    },
}
_SCALES = {
    time: {time: None} | {f"{time}_{unit}": scale for unit, (scale, _) in _UNITS.items()}
    for time in _TIMES
}
_SCALES["start"]["event_time"] = DAY_SECONDS
_STARTS, _ENDS = ("fault_start", "start", "down"), ("fault_end", "end", "up")
_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean")
_DATED = re.compile(r"\d[-/]\d+[-/]\d|\d:\d\d")
_MAX_SECONDS = MAX_DAYS * DAY_SECONDS
_NAMES = {
    plain_name(x): name for name, others in (_HOST | _COLUMNS).items() for x in (name, *others)
}
_IS_END = {plain_name(word): word in _ENDS for word in (*_STARTS, *_ENDS)}


@dataclass
class _Entry:
    """An object or a tuple, read as a table's row is."""

    where: str
    values: dict[str, object]

    def text(self, column: str) -> str:
        value = self.values.get(column)
        return "" if value is None else str(value).strip()

    def number(self, column: str) -> float:
        try:
            if math.isfinite(number := float(self.text(column))):
                return number
        except ValueError:
            pass
        raise self.error(f"{self.text(column)[:40]!r} is not a number; give one", column)

    def error(self, problem: str, column: str | None = None) -> Error:
        return Error(f"{self.where}{f', {column}' if column else ''}: {problem}")


class _Fault(NamedTuple):
    start_seconds: float
    end_seconds: float  # NaN if the trace does not say, and infinite if the fault outlasts it
    host: str
    row: Row | _Entry


def read_trace(source: object) -> Episodes:
    """The faults in order, on hosts numbered from 0."""
    rows = list(islice(_rows(source), MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise rows[-1].error(f"a trace may have {MAX_ROWS:,} rows; replay a part of it")
    faults = list(_faults(rows))
    if not faults:
        name = source if isinstance(source, str | os.PathLike) else "the trace"
        raise Error(f"{name} holds no faults; give at least one")
    faults.sort(key=lambda fault: (fault.start_seconds, fault.host))
    starts = np.array([fault.start_seconds for fault in faults])
    ends = np.array([fault.end_seconds for fault in faults])
    origin = starts[0] if starts[0] > _MAX_SECONDS else 0  # dates, or seconds since 1970
    latest = np.where(np.isfinite(ends), ends, starts)
    if latest.max() - origin > _MAX_SECONDS:
        raise faults[latest.argmax()].row.error(
            f"this is over {MAX_DAYS:,} days into the trace; check the time and its unit"
        )
    numbers = {host: number for number, host in enumerate(sorted({x.host for x in faults}))}
    hosts = np.array([numbers[fault.host] for fault in faults])
    return Episodes(hosts, starts - origin, ends - starts)


def _rows(source: object) -> Iterable[Row | _Entry]:
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        text = read_text(path, MAX_BYTES)
        if re.match(r'\s*(\[\s*[\[{\]]|\{\s*")', text) or path.lower().endswith(".json"):
            return _objects(path, text)
        table = read_table(path, _HOST, _COLUMNS, max_bytes=MAX_TABLE_BYTES, max_rows=MAX_ROWS)
        return table.rows
    if not isinstance(source, Iterable) or isinstance(source, bytes | Mapping):
        raise Error(f"trace is {source!r:.60}; give a file, or a list of faults")
    return (_listed(f"trace[{number}]", fault) for number, fault in enumerate(source))


def _listed(where: str, fault: object) -> _Entry:
    if isinstance(fault, Mapping):
        return _keyed(where, fault)
    if isinstance(fault, np.ndarray | np.void):
        fault = fault.tolist()
    if not isinstance(fault, tuple | list) or len(fault) not in (2, 3):
        raise Error(f"{where} is {fault!r:.60}; give (host, start_seconds, end_seconds)")
    return _Entry(where, dict(zip(("host", "start_seconds", "end_seconds"), fault, strict=False)))


def _keyed(where: str, found: object) -> _Entry:
    entry = _Entry(where, {})
    if not isinstance(found, Mapping):
        raise entry.error("this is no object; give a list of objects, one for each event")
    for key, value in found.items():
        if name := _NAMES.get(plain_name(str(key))):
            if name in entry.values:
                raise entry.error(f"two keys give {name}; keep one")
            entry.values[name] = value
    return entry


def _objects(path: str, text: str) -> Iterator[_Entry]:
    """The objects of a JSON list or of JSON Lines, decoded one by one to learn their lines."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip()
    if is_list := text.lstrip().startswith("["):
        text = text.replace("[", " ", 1)
    line, start, end = 1, 0, 0
    while (following := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        if is_list and start == len(text) - 1 and text[start] == "]":
            return
        try:
            found, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            where = f"{path}, line {getattr(error, 'lineno', line)}"
            raise Error(f"{where}: it is not JSON ({getattr(error, 'msg', 'too large')})") from None
        yield _keyed(f"{path}, line {line}", found)
    if is_list:
        raise Error(f"{path}, line {line}: the list does not end; is the file cut short?")


def _faults(rows: list[Row | _Entry]) -> Iterator[_Fault]:
    day_first = is_day_first(row.text(x) for row in rows for x in ("start", "end", "event_time"))
    events = []
    for row in rows:
        if not (host := row.text("host").casefold()):
            raise row.error("it names no host; give one, as host or node_id")
        if host.rstrip(":") in _TOTALS:
            raise row.error("this looks like a row of totals, not a fault; drop it")
        start, end, duration = (_seconds(row, time, day_first) for time in _TIMES)
        if start is None:
            raise row.error("it has no start; give one, such as start_hours or event_time")
        if end is None and duration is not None:
            end = start + duration
        if end is not None and end < start:
            raise row.error("the fault ends before it starts; check its times")
        if end is not None or not (event := row.text("event")):
            yield _Fault(start, math.nan if end is None else end, host, row)
        elif (is_end := _IS_END.get(plain_name(event))) is not None:
            events.append((start, is_end, host, row))
        else:
            raise row.error(f"{event[:40]!r} is no event; give fault_start or fault_end", "event")
    yield from _paired(events)


def _paired(events: list[tuple[float, bool, str, Row | _Entry]]) -> Iterator[_Fault]:
    """Which end of a host's overlapping faults goes with which start changes nothing."""
    begun = defaultdict[str, deque[_Fault]](deque)
    for seconds, is_end, host, row in sorted(events, key=lambda event: event[:2]):
        if not is_end:
            begun[host].append(_Fault(seconds, math.inf, host, row))
        elif begun[host]:
            yield begun[host].popleft()._replace(end_seconds=seconds, row=row)
        else:
            raise row.error("a fault ends that has not started; add its start, or drop this row")
    for faults in begun.values():
        yield from faults


def _seconds(row: Row | _Entry, time: str, day_first: bool | None) -> float | None:
    if not (columns := [column for column in _SCALES[time] if row.text(column)]):
        return None
    column, text = columns[0], row.text(columns[0])
    scale = _SCALES[time][column]
    if len(columns) > 1:
        raise row.error(f"it gives its {time} twice, as {' and '.join(columns)}; keep one")
    if time != "duration" and (scale is None or _DATED.search(text)) and not is_number(text):
        try:
            return date_seconds(text, day_first)
        except Error as error:
            raise row.error(str(error), column) from None
    if scale is None:
        fix = f"give a number, and put the unit in the column's name, such as {time}_hours"
        raise row.error(f"the unit of {text[:40]!r} is not known; {fix}", column)
    if not 0 <= (seconds := row.number(column) * scale) < math.inf:
        raise row.error(f"{text[:40]} is out of range; give a time, 0 or more", column)
    return seconds
