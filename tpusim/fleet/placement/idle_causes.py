"""Why accelerators are idle while jobs wait."""

import numpy as np

from tpusim.fleet.placement.cluster import SLACK, Cluster, Floats, Indices
from tpusim.fleet.placement.resources import ACCELERATORS, RESOURCES

# As a cause, "accelerators" means that the idle ones are too few, or in too small fractions.
CAUSES = (*RESOURCES, "model", "policy")
_MODEL, _POLICY = CAUSES.index("model"), CAUSES.index("policy")
_MAX_KINDS = 128  # a queue with more is sampled, from its smallest kind to its largest
_LEAST_STRANDED = 1e-6  # below this is the rounding of sums of shares


def stranded_total(cluster: Cluster, allocated: float, wanted: float) -> float:
    """The idle accelerators, up to what waiting jobs want: no placement could use the others."""
    stranded = min(cluster.accelerators - allocated, wanted)
    return stranded if stranded > _LEAST_STRANDED else 0.0


def stranded_shares(cluster: Cluster, waiting: Indices) -> Floats:
    """How the idle accelerators split over `CAUSES`. `waiting` counts the jobs of each kind.

    For each waiting job that a node has accelerators for, the cause is what the node lacks most.
    """
    kinds = np.flatnonzero((waiting > 0) & (cluster.asked > 0))
    if len(kinds) > _MAX_KINDS:
        by_size = kinds[np.argsort(cluster.asked[kinds], kind="stable")]
        kinds = by_size[np.linspace(0, len(kinds) - 1, _MAX_KINDS).astype(int)]
    idle = cluster.devices.sum(1)
    served, nodes = np.nonzero(cluster.has_accelerators(kinds[:, None], slice(None)))
    kinds = kinds[served]

    causes, scarcest = np.full(len(nodes), _POLICY), np.full(len(nodes), np.inf)
    for row in cluster.demand_rows:
        free, need = cluster.free[row][nodes], cluster.need(row, kinds, nodes)
        met = np.divide(free, need, out=np.full(len(nodes), np.inf), where=free + SLACK < need)
        causes[met < scarcest] = row
        scarcest = np.minimum(met, scarcest)
    causes[~cluster.has_model(kinds, nodes)] = _MODEL

    smallest = np.full(len(idle), np.inf)
    np.minimum.at(smallest, nodes, np.minimum(cluster.asked[kinds], 1))
    usable = (cluster.devices * (cluster.devices + SLACK >= smallest[:, None])).sum(1)
    votes = waiting[kinds] / np.bincount(nodes, waiting[kinds], len(idle))[nodes]
    stranded = np.bincount(causes, votes * usable[nodes], len(CAUSES)).astype(float)
    stranded[ACCELERATORS] = (idle - usable).sum()
    shares = stranded / stranded.sum()
    return np.where(shares > SLACK, shares, 0)
