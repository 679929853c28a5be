"""Copy insertion: an array that a launch updates in place must be one that nothing else needs.

A *buffer* is a piece of memory, named by the value that first held it. A value may be in any of
several, since a view shares its operand's, and a branch or a loop passes buffers on. A buffer may
be overwritten if it is an intermediate, a loop's carry or a donated argument, and no value that may
be in it is read later. Any other is copied first.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from tpusim.compiler.graph.fusion.launches import Launch
from tpusim.compiler.graph.tiling.update_windows import in_place_update
from tpusim.ir import Op, Region, Source, Value, ops

Buffers = frozenset[Value]


class Updates(NamedTuple):
    in_place: dict[Value, Value]  # for a result or a carry, the value whose memory it takes over
    has_new_copies: bool  # which have no launches yet


def insert_copies(region: Region, launches: Mapping[Op, Launch], donated: Set[Value]) -> Updates:
    """In place. Run on its own output, it adds nothing."""
    insertion = _CopyInsertion(launches)
    has_updates = any(isinstance(op, ops.TableUpdate) for op in region.walk())
    if has_updates or any(launch.kernel.aliases for launch in launches.values()):
        insertion.buffers |= {x: Buffers([x]) for x in region.parameters}
        _Scope(insertion, region, set(donated)).run()
    return Updates(insertion.in_place, insertion.has_new_copies)


class _CopyInsertion:
    def __init__(self, launches: Mapping[Op, Launch]) -> None:
        self.launches = launches
        self.buffers: dict[Value, Buffers] = {}
        self.overwritten: set[Value] = set()
        self.in_place: dict[Value, Value] = {}
        self.has_new_copies = False

    def sharers(self, value: Value, among: Iterable[Value]) -> int:
        return sum(not self.buffers[value].isdisjoint(self.buffers.get(x, ())) for x in among)


class _Scope:
    """One region, and the buffers that it may overwrite once it has no more need of them."""

    def __init__(self, whole: _CopyInsertion, region: Region, writable: set[Value]) -> None:
        self.whole, self.buffers = whole, whole.buffers
        self.region, self.writable = region, writable
        self.last_read: dict[Value, float] = {
            value: position for position, op in enumerate(region.ops) for value in op.reads
        } | dict.fromkeys(region.results, math.inf)
        for sent, position in _in_flight_until(region):
            self.last_read[sent] = max(self.last_read[sent], position)
        self.needed_until: dict[Value, float] = defaultdict(float)  # for each buffer
        self.position = 0
        for value in self.last_read.keys() & self.buffers.keys():
            self.hold(value, self.buffers[value])

    def run(self) -> set[Value]:
        """Gives the writable buffers, with those that the region made."""
        waiting, self.region.ops = self.region.ops, []
        for self.position, op in enumerate(waiting):
            if isinstance(op, ops.Reshape | ops.Relayout):
                self.hold(op.result, self.buffers[op.operands[0]])
            elif isinstance(op, ops.Constant | ops.Preloaded):
                self.hold(op.result, Buffers(op.results))
            elif isinstance(op, ops.Cond):
                self.cond(op)
            elif isinstance(op, ops.Loop):
                self.loop(op)
            elif isinstance(op, ops.TableUpdate):
                self.table_update(op)
            else:
                self.launch(op)
            self.region.ops.append(op)
        return self.writable

    def hold(self, value: Value, buffers: Buffers) -> None:
        self.buffers[value], last = buffers, self.last_read.get(value, 0)
        for buffer in buffers:
            self.needed_until[buffer] = max(self.needed_until[buffer], last)

    def make(self, value: Value) -> None:
        self.hold(value, Buffers([value]))
        self.writable.add(value)

    def is_free(self, buffer: Value) -> bool:
        return buffer in self.writable and self.needed_until[buffer] <= self.position

    def take(self, value: Value, reads: Iterable[Value]) -> bool:
        """Claim the memory of one of an op's `reads`, if the op may overwrite it."""
        may = all(map(self.is_free, self.buffers[value])) and self.whole.sharers(value, reads) == 1
        self.whole.overwritten |= self.buffers[value] if may else set()
        return may

    def copy(self, value: Value, region: Region, source: Source | None) -> Value:
        parameter = Value(value.type)
        inner = _identity(parameter, source)
        body, copied = Region((parameter,), [inner], inner.results), Value(value.type)
        region.ops.append(
            ops.Fusion((value,), results=(copied,), regions=(body,), source=source, name="copy")
        )
        self.make(copied)
        self.whole.has_new_copies = True
        return copied

    def launch(self, op: Op) -> None:
        launch = self.whole.launches.get(op)
        for source, target in launch.kernel.aliases if launch else ():
            assert launch
            place, reads = launch.operands[source], [op.operands[at] for at in launch.operands]
            if self.take(op.operands[place], reads):
                self.whole.in_place[op.results[target]] = op.operands[place]
            elif isinstance(op, ops.Fusion) and in_place_update(op.body):
                # One pass that merges the update as it copies is faster than two kernels.
                _update_other(op, _identity(op.body.parameters[place], op.source))
                self.whole.has_new_copies = True
            else:
                copied = self.copy(op.operands[place], self.region, op.source)
                if launch.operands.count(place) > 1:  # its other readers keep the original
                    _update_other(op, copied)
                else:
                    op.operands = _with(op.operands, place, copied)
        for value in op.results:
            self.make(value)

    def table_update(self, op: ops.TableUpdate) -> None:
        """A copy goes ahead of the updates just before, so that all of them can be one job."""
        body = self.region.ops
        for place, result in zip(op.table_places, op.results, strict=True):
            if self.take(table := op.operands[place], op.operands):
                self.whole.in_place[result] = table
            else:
                op.operands = _with(op.operands, place, self.copy(table, self.region, op.source))
                at = len(body) - 1
                while at and _may_pass(body[at - 1], table):
                    at -= 1
                body.insert(at, body.pop())
            self.make(result)

    def cond(self, op: ops.Cond) -> None:
        free = set(filter(self.is_free, self.writable))
        for side in op.regions:
            self.writable |= _Scope(self.whole, side, set(free)).run()
        for value, *given in zip(op.results, *(side.results for side in op.regions), strict=True):
            self.hold(value, Buffers().union(*(self.buffers[x] for x in given)))

    def loop(self, op: ops.Loop) -> None:
        """A carry that the body overwrites must be the loop's alone, in every iteration."""
        body, whole = op.body, self.whole
        self.buffers |= {x: Buffers([x]) for x in body.parameters}
        writable = _Scope(whole, body, set(body.parameters)).run()
        places = {x: place for place, x in enumerate(body.parameters, 1)}
        updated = [x for x in body.parameters if x in whole.overwritten]
        for carry in updated:  # which grows by those that become one of them
            place = places[carry]
            first, following = op.operands[place], body.results[place]
            if self.buffers[following] <= writable and whole.sharers(following, body.results) == 1:
                updated += (x for x in places if x in self.buffers[following] and x not in updated)
            else:
                body.results = _with(body.results, place, self.copy(following, body, op.source))
            if not self.take(first, op.reads):
                op.operands = _with(op.operands, place, self.copy(first, self.region, op.source))
            whole.in_place[carry] = op.operands[place]
            whole.in_place[op.results[place - 1]] = body.results[place]
        self.writable |= writable
        for carry, value in zip(body.parameters, op.results, strict=True):
            if carry in updated:
                self.make(value)
            else:
                self.hold(value, self.carried(op, carry, places))

    def carried(self, op: ops.Loop, carry: Value, places: Mapping[Value, int]) -> Buffers:
        """The buffers that a carry may be in after any number of iterations."""
        found, waiting = set[Value](), [carry]
        while waiting:
            if (buffer := waiting.pop()) not in found and (place := places.get(buffer)):
                waiting += self.buffers[op.operands[place]] | self.buffers[op.body.results[place]]
            found.add(buffer)
        return Buffers(found - places.keys())


def _in_flight_until(region: Region) -> Iterator[tuple[Value, float]]:
    """Each collective's operand, and the position of the first op that waits for its result."""
    flying: dict[Value, Value] = {}
    for position, op in enumerate(region.ops):
        for value in op.reads if flying and not isinstance(op, ops.Loop) else ():
            if value in flying:
                yield flying.pop(value), position
        if isinstance(op, ops.Collective):
            flying[op.result] = op.operands[0]
    yield from ((sent, math.inf) for sent in flying.values())


def _may_pass(op: Op, table: Value) -> bool:
    return isinstance(op, ops.TableUpdate) and table not in op.results


def _identity(value: Value, source: Source | None) -> Op:
    return ops.Reshape(
        (value,), results=(Value(value.type),), shape=value.type.shape, source=source
    )


def _update_other(fusion: Op, array: Op | Value) -> None:
    """Have a fusion's last op update another array: that of a new op, or a new operand."""
    (body,) = fusion.regions
    *others, root = body.ops
    if isinstance(array, Op):
        body = replace(body, ops=[*others, array, root.on(array.result, *root.operands[1:])])
    else:
        parameters = (*body.parameters, Value(array.type))
        body = Region(
            parameters, [*others, root.on(parameters[-1], *root.operands[1:])], body.results
        )
        fusion.operands += (array,)
    fusion.regions = (body,)


def _with(values: tuple[Value, ...], place: int, value: Value) -> tuple[Value, ...]:
    return (*values[:place], value, *values[place + 1 :])
