"""What is free on each node, and which jobs fit there.

Jobs that ask for the same things are of one kind. Amounts are arrays with a row for each resource,
scaled so that the node with the most of it has 1.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tpusim.errors import Error
from tpusim.fleet.placement.resources import ACCELERATORS, EXCLUSIVE, FIELDS, Job, Node, amounts_of

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
Index = int | slice | Indices

SLACK = 1e-10  # rounding must not keep ten tenths off one accelerator
MAX_MODEL_CHOICES = 1000


class Cluster:
    def __init__(self, nodes: Sequence[Node], jobs: Sequence[Job], reserve_io: bool) -> None:
        kinds: dict[tuple[tuple[float, ...], tuple[str, ...]], int] = {}
        self.jobs, self.reserve_io = jobs, reserve_io
        self.kind_of = [kinds.setdefault((amounts_of(j), j.models), len(kinds)) for j in jobs]
        has = np.array([amounts_of(node) for node in nodes], float).T
        asks = np.array([amounts for amounts, _ in kinds], float).T
        for name, most, wanted in zip(FIELDS, has.max(1), asks.max(1), strict=True):
            if wanted and not most:
                raise Error(f"jobs ask for {name}, but no node has any; give the nodes some")

        self.scale: Floats = np.where(has.any(1), has.max(1), 1)
        self.capacity: Floats = np.ascontiguousarray(has / self.scale[:, None])
        self.demand: Floats = np.ascontiguousarray(asks / self.scale[:, None])
        self.free = self.capacity.copy()  # oversubscribed I/O goes below 0
        self.asked: Floats = asks[ACCELERATORS]  # accelerators, by kind
        self.accelerators = int(has[ACCELERATORS].sum())
        # The free share of each accelerator, a row for each node.
        slots = np.arange(max(has[ACCELERATORS].max(), 1))
        self.devices: Floats = (slots < has[ACCELERATORS, :, None]).astype(float)
        self.changes = np.zeros(len(nodes), np.intp)  # how often each node has changed
        # The most that one job could get: the wholly free accelerators, or else the largest share.
        self._largest: Floats = has[ACCELERATORS].copy()
        self._could_fit: dict[int, np.bool_] = {}
        self._models, self._choice = _model_table(nodes, [models for _, models in kinds])

    def fits(self, kinds: Index, nodes: Index) -> Mask:
        """Whether kinds fit nodes. Either may be one index or many; they broadcast together."""
        fits = self.has_accelerators(kinds, nodes) & self.has_model(kinds, nodes)
        for resource in self.demand_rows:
            fits &= self.free[resource][nodes] + SLACK >= self.need(resource, kinds, nodes)
        return fits

    def could_fit(self, kind: int) -> bool:
        """Whether any node could take such a job when empty."""
        if kind not in self._could_fit:
            demand = self.demand[:, kind, None]
            has_room = (self.capacity[EXCLUSIVE] + SLACK >= demand[EXCLUSIVE]).all(0)
            has_some = ((self.capacity > 0) | (demand == 0)).all(0)
            self._could_fit[kind] = (has_room & has_some & self.has_model(kind, slice(None))).any()
        return bool(self._could_fit[kind])

    def has_accelerators(self, kinds: Index, nodes: Index) -> Mask:
        return np.asarray(self._largest[nodes] + SLACK >= self.asked[kinds])

    def has_model(self, kinds: Index, nodes: Index) -> Mask:
        return np.asarray(self._models[self._choice[kinds], nodes])

    def need(self, resource: int, kinds: Index, nodes: Index) -> Floats:
        """How much of a resource must be free for a job to start."""
        demand: Floats = self.demand[resource][kinds]
        if resource < EXCLUSIVE.stop:
            return demand
        # A job may ask for more I/O than its node has, and run slowly; but the node must have some.
        capacity = self.capacity[resource][nodes]
        need = np.minimum(demand, capacity) if self.reserve_io else -np.inf
        return np.where(demand > 0, np.where(capacity > 0, need, np.inf), -np.inf)

    @cached_property
    def demand_rows(self) -> list[int]:
        """The resources that any job asks for, but for accelerators."""
        return [int(row) for row in np.flatnonzero(self.demand.any(1)) if row != ACCELERATORS]

    def tightest(self, kind: int, node: int) -> Indices:
        """The fullest accelerators of a node that can take a job."""
        asked, free = self.asked[kind], self.devices[node]
        able = np.flatnonzero(free + SLACK >= min(asked, 1))
        return able[np.argsort(free[able], kind="stable")[: math.ceil(asked)]]

    def take(self, kind: int, node: int, devices: Indices) -> None:
        self._change(kind, node, devices, -1)

    def release(self, kind: int, node: int, devices: Indices) -> None:
        self._change(kind, node, devices, 1)

    def _change(self, kind: int, node: int, devices: Indices, sign: int) -> None:
        self.free[:, node] += sign * self.demand[:, kind]
        self.changes[node] += 1
        free = self.devices[node]
        free[devices] += sign * min(self.asked[kind], 1)
        self._largest[node] = np.count_nonzero(free + SLACK >= 1) or free.max()


def points(shares: Floats) -> Floats:
    """Scores from 0 to 1 as whole points out of 100."""
    return np.floor(100 * (shares + SLACK))


def _model_table(nodes: Sequence[Node], wanted: list[tuple[str, ...]]) -> tuple[Mask, Indices]:
    """The nodes that each choice of models allows, and the choice of each kind."""
    choices = {models: number for number, models in enumerate(dict.fromkeys(wanted))}
    if len(choices) > MAX_MODEL_CHOICES:
        raise Error(f"jobs name {len(choices):,} sets of models; use {MAX_MODEL_CHOICES:,} at most")
    models = np.array([node.model.casefold() for node in nodes])
    allowed = [np.isin(models, [x.casefold() for x in each]) | (not each) for each in choices]
    return np.array(allowed), np.array([choices[each] for each in wanted])
