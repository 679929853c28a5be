"""Fragmentation gradient descent (Weng et al., ATC 2023).

A node's fragmentation is how much of its idle accelerators a job drawn from the load could not
use. A job goes where fragmentation grows least.
"""

from functools import lru_cache

import numpy as np

from tpusim.fleet.placement.cluster import SLACK, Cluster, Floats, Indices, points
from tpusim.fleet.placement.resources import EXCLUSIVE

MAX_TYPICAL_KINDS = 256  # a load with more kinds is represented by this many of its jobs
_KINDS_CACHED = 256
_CELLS_AT_ONCE = 1 << 20


class FragmentationGradient:
    def __init__(self, cluster: Cluster, rng: np.random.Generator) -> None:
        self._cluster = cluster
        load = np.array(cluster.kind_of)
        if len(cluster.asked) > MAX_TYPICAL_KINDS:
            load = rng.choice(load, MAX_TYPICAL_KINDS, replace=False)
        kinds, counts = np.unique(load, return_counts=True)
        # A job without accelerators can use none, wherever others go. The rest group by size.
        typical = np.flatnonzero(cluster.asked[kinds])
        typical = typical[np.argsort(cluster.asked[kinds[typical]], kind="stable")]
        self._kinds, self._weights = kinds[typical], counts[typical] / len(load)
        self._sizes, self._firsts = np.unique(cluster.asked[self._kinds], return_index=True)
        self._cache = lru_cache(_KINDS_CACHED)(self._empty_cache)

    def scores(self, job: int, nodes: Indices) -> Floats:
        """Only the nodes that have changed since a job of this kind came are scored again."""
        cluster = self._cluster
        kind = cluster.kind_of[job]
        seen, scores, devices = self._cache(kind)
        stale = nodes[seen[nodes] != cluster.changes[nodes]]
        step = _CELLS_AT_ONCE // (cluster.devices.shape[1] * len(self._kinds) + 1) + 1
        for first in range(0, len(stale), step):
            some = stale[first : first + step]
            options = self._options(kind, some)
            seen[some] = cluster.changes[some]
            scores[some], devices[some] = options.max(1), options.argmax(1)
        return scores[nodes]

    def devices(self, kind: int, node: int) -> Indices:
        if 0 < self._cluster.asked[kind] < 1:
            return self._cache(kind)[2][[node]]
        return self._cluster.tightest(kind, node)

    def _empty_cache(self, _kind: int) -> tuple[Indices, Floats, Indices]:
        count = len(self._cluster.devices)
        return np.full(count, -1), np.zeros(count), np.zeros(count, np.intp)

    def _options(self, kind: int, nodes: Indices) -> Floats:
        """A row of scores for each node: one, or for a share, one for each accelerator."""
        cluster = self._cluster
        asked, free = cluster.asked[kind], cluster.devices[nodes][:, :, None]
        each = self._usable(free)  # by node, accelerator and size
        before = each.sum(1, keepdims=True)
        if 0 < asked < 1:
            after = before - each + self._usable(free - asked)
            is_open = free[:, :, 0] + SLACK >= asked
        else:
            after, is_open = before - asked, np.array(True)
        taken = cluster.demand[:, kind]
        loss = self._expected(before, nodes, 0 * taken) - self._expected(after, nodes, taken)
        growth = loss - asked  # fragmentation is what is idle, less what is usable
        return np.where(is_open, points(1 / (1 + np.exp(growth))), -np.inf)

    def _usable(self, free: Floats) -> Floats:
        return np.where(free + SLACK >= np.minimum(self._sizes, 1), free, 0)

    def _expected(self, usable: Floats, nodes: Indices, taken: Floats) -> Floats:
        """The accelerators that a typical job could use, once `taken` is gone from each node."""
        cluster = self._cluster
        fits = cluster.has_model(self._kinds, nodes[:, None])
        for row in cluster.demand_rows:
            if row < EXCLUSIVE.stop:
                left = cluster.free[row][nodes, None] - taken[row]
                fits &= left + SLACK >= cluster.demand[row][self._kinds]
        chances = np.add.reduceat(fits * self._weights, self._firsts, axis=1)[:, None]
        expected: Floats = (usable * (usable + SLACK >= self._sizes) * chances).sum(2)
        return expected
