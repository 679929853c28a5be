"""The policies: each scores the nodes that a job fits, and the highest score wins.

Best fit and dot product are as in Weng et al. (ATC 2023). They weigh CPU and accelerators alone,
and score in whole points out of 100, as a Kubernetes scheduler does.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tpusim.errors import Error, suggest
from tpusim.fleet.placement.cluster import SLACK, Cluster, Floats, Indices, points
from tpusim.fleet.placement.fgd import FragmentationGradient
from tpusim.fleet.placement.resources import ACCELERATORS, CPU, EXCLUSIVE, FIELDS, Amounts, Job

NAMES = ("random", "first_fit", "best_fit", "dot_product", "fgd", "ragp", "ragp_io")

# Takes a job, and the free and total amounts of the nodes that fit it, with an array in each field.
UserPolicy = Callable[[Job, Any, Any], ArrayLike]


def policy_name(policy: object) -> str:
    """The name in `NAMES`, however it is spelled, or that of the user's function."""
    if callable(policy):
        return str(getattr(policy, "__name__", type(policy).__name__))
    known = {name.replace("_", ""): name for name in NAMES} | {"dotprod": "dot_product"}
    if name := known.get(re.sub(r"[\W_]", "", str(policy)).lower()):
        return name
    raise Error(f"unknown policy {policy!r}; {suggest(str(policy), NAMES)}, or give a function")


class Scheduler:
    """Applies a policy. Ties go to the node that is first in an order drawn from the seed."""

    def __init__(
        self, cluster: Cluster, policy: str | UserPolicy, rng: np.random.Generator
    ) -> None:
        self.cluster, self._rng = cluster, rng
        self._order = rng.permutation(len(cluster.devices))
        self._devices: Callable[[int, int], Indices] = cluster.tightest
        self._scores: Callable[[int, Indices], Floats | Indices]
        if callable(policy):
            self._scores = partial(_user_scores, cluster, policy)
        elif policy == "fgd":
            gradient = FragmentationGradient(cluster, rng)
            self._scores, self._devices = gradient.scores, gradient.devices
        elif policy == "random":
            self._scores, self._devices = lambda _, nodes: rng.random(len(nodes)), self._any_devices
        elif policy == "first_fit":
            self._scores = lambda _, nodes: -nodes
        else:
            self._scores = partial(self._formula_scores, FORMULAS[policy])

    def start(self, job: int) -> tuple[int, Indices] | None:
        """Give a job its node and its accelerators, if it can have them now."""
        kind = self.cluster.kind_of[job]
        nodes = self._order[self.cluster.fits(kind, slice(None))[self._order]]
        if not len(nodes):
            return None
        scores = self._scores(job, nodes)
        if scores[best := scores.argmax()] == -np.inf:
            return None
        node = int(nodes[best])
        devices = self._devices(kind, node)
        self.cluster.take(kind, node, devices)
        return node, devices

    def _formula_scores(self, formula: "Formula", job: int, nodes: Indices) -> Floats:
        demand = self.cluster.demand[:, self.cluster.kind_of[job]]
        return formula(demand, self.cluster.free.take(nodes, axis=1))

    def _any_devices(self, kind: int, node: int) -> Indices:
        asked = self.cluster.asked[kind]
        if not 0 < asked < 1:
            return self.cluster.tightest(kind, node)
        able = np.flatnonzero(self.cluster.devices[node] + SLACK >= asked)
        return able[[self._rng.integers(len(able))]]


def _best_fit(demand: Floats, free: Floats) -> Floats:
    left = free[CPU] - demand[CPU] + free[ACCELERATORS] - demand[ACCELERATORS]
    return points(1 - left / 2)


def _dot_product(demand: Floats, free: Floats) -> Floats:
    product = free[CPU] * demand[CPU] + free[ACCELERATORS] * demand[ACCELERATORS]
    return points(1 - product / 2)


def _cosine(resources: slice, demand: Floats, free: Floats) -> Floats:
    demand, free = demand[resources, None], np.maximum(free[resources], 0)
    lengths = np.sqrt((demand**2).sum() * (free**2).sum(0))
    # Rounded, so that the seed breaks a tie, and not the last bit.
    cosines: Floats = np.round((demand * free).sum(0) / np.where(lengths > 0, lengths, 1), 9)
    return cosines


Formula = Callable[[Floats, Floats], Floats]
FORMULAS: dict[str, Formula] = {
    "best_fit": _best_fit,
    "dot_product": _dot_product,
    "ragp": partial(_cosine, EXCLUSIVE),
    "ragp_io": partial(_cosine, slice(None)),
}


def _user_scores(cluster: Cluster, policy: UserPolicy, job: int, nodes: Indices) -> Floats:
    free, capacity = (
        Amounts(**dict(zip(FIELDS, _unscaled(cluster, scaled, nodes), strict=True)))
        for scaled in (cluster.free, cluster.capacity)
    )
    answer = policy(cluster.jobs[job], free, capacity)
    try:
        scores = np.asarray(answer, float)
    except (TypeError, ValueError):
        scores = np.array(np.nan)
    if scores.shape != nodes.shape:
        raise Error(
            f"the policy {policy_name(policy)} gave {str(answer)[:40]!r}; it must give a score for "
            f"each of the {len(nodes):,} nodes that it is offered, such as -free.accelerators"
        )
    if np.isnan(scores).any():
        raise Error(f"the policy {policy_name(policy)} gave NaN as a score; did it divide 0 by 0?")
    return scores


def _unscaled(cluster: Cluster, scaled: Floats, nodes: Indices) -> list[Any]:
    """Rounded, so that a policy may test `free.accelerators == 2`."""
    rows = zip(scaled.take(nodes, axis=1), cluster.scale, strict=True)
    return [np.round(row * scale, max(0, 10 - int(math.log10(scale)))) for row, scale in rows]
