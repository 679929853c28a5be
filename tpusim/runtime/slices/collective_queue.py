"""Collectives that some chips have reached, until all their members have and the links are free."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tpusim.ici.collectives import among
from tpusim.ici.links import Links
from tpusim.ici.topology import Ints
from tpusim.ir import ops
from tpusim.runtime.exchanges import Exchange
from tpusim.runtime.slices.chip_inputs import ChipInputs
from tpusim.runtime.slices.exchanged_values import deliver
from tpusim.runtime.slices.slice_record import Round
from tpusim.spmd.partition_specs import Mesh


class _Party(NamedTuple):
    """Groups that have the same stand-ins, and so reach a collective together."""

    members: tuple[int, ...]  # the stand-in of each
    groups: Ints  # as `[group, member]`


class _Gathering(NamedTuple):
    op: ops.Collective
    party: _Party
    arrived: Mapping[int, Exchange]


class CollectiveQueue:
    def __init__(self, inputs: ChipInputs, links: Links, clock_hz: float) -> None:
        self.rounds: list[Round] = []
        self._inputs, self._links, self._clock_hz = inputs, links, clock_hz
        self._parties: dict[object, dict[int, _Party]] = {}
        self._visits = Counter[tuple[ops.Collective, int]]()  # by each chip
        self._waiting: dict[object, dict[int, Exchange]] = defaultdict(dict)
        self._ready: dict[tuple[int, ops.Collective, int], list[_Gathering]] = defaultdict(list)

    def arrive(self, chip: int, exchange: Exchange) -> None:
        """A chip's nth visit to an op meets the nth of the others in its group."""
        op = exchange.op
        party, visit = self._party(op, chip), self._visits[op, chip]
        self._visits[op, chip] += 1
        arrived = self._waiting[key := (op, id(party), visit)]
        arrived[chip] = exchange
        if all(member in arrived for member in reversed(party.members)):
            del self._waiting[key]
            cycle = max(x.issued for x in arrived.values())
            self._ready[cycle, op, visit].append(_Gathering(op, party, arrived))

    def absent(self, chip: int, exchange: Exchange) -> list[int]:
        """The members of a chip's group that have not reached its collective."""
        arrived = next(x for x in self._waiting.values() if x.get(chip) is exchange)
        return sorted(set(self._party(exchange.op, chip).members) - arrived.keys())

    def start_next(self, by_cycle: float) -> bool:
        """Run the collective whose members were all there first, if that was by this cycle.

        Gives whether there was one.
        """
        if not self._ready or (key := min(self._ready, key=self._turn))[0] > by_cycle:
            return False
        (ready, op, _), gatherings = key, self._ready.pop(key)
        groups = np.concatenate([x.party.groups for x in gatherings])
        run = self._on_links(op, groups[groups[:, 0].argsort()], ready)
        self.rounds.append(run)
        for _, party, arrived in gatherings:
            deliver(op, [arrived[member] for member in party.members])
            for exchange in arrived.values():
                exchange.start, exchange.end = run.start, run.end
        return True

    def _turn(self, key: tuple[int, ops.Collective, int]) -> tuple[int, ...]:
        """Of those that were ready in one cycle, the one that its chips reached first."""
        members = (member for gathering in self._ready[key] for member in gathering.arrived.items())
        return key[0], *min((exchange.number, chip) for chip, exchange in members)

    def _on_links(self, op: ops.Collective, groups: Ints, ready: int) -> Round:
        links = self._links
        pairs = op.pairs if isinstance(op, ops.Permute) else None
        simulated = among(op.opcode, op.array_bytes, links.slice, links.chips[groups], pairs)
        ends = np.ceil(simulated.link_end_seconds * self._clock_hz).astype(np.int64)
        used = ends > 0
        launch_cycles = int(links.slice.launch_seconds * self._clock_hz)  # which need no link
        start = max(ready, int(links.free[used].max(initial=0)) - launch_cycles)
        links.free[used] = start + ends[used]
        end = start + math.ceil(simulated.seconds * self._clock_hz)
        return Round(op.opcode, str(op.source or ""), start, end, simulated)

    def _party(self, op: ops.Collective, chip: int) -> _Party:
        if (key := (op.axes, op.groups)) not in self._parties:
            self._parties[key] = self._parties_of(replica_groups(op, self._inputs.mesh))
        return self._parties[key][chip]

    def _parties_of(self, groups: Ints) -> dict[int, _Party]:
        rows, kinds = np.unique(self._inputs.stand_ins[groups], axis=0, return_inverse=True)
        parties = [
            _Party(tuple(x), groups[kinds.ravel() == n]) for n, x in enumerate(rows.tolist())
        ]
        return {chip: party for party in parties for chip in party.members}


def replica_groups(op: ops.Collective, mesh: Mesh) -> Ints:
    """The chips of each of its groups, as `[group, member]`."""
    groups = mesh.replica_groups(op.axes)
    return groups[:, np.array(op.groups)].reshape(-1, op.members) if op.groups else groups
