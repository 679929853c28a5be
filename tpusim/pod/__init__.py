"""Many chips on a torus: collectives, sharded programs and plans. Event-level, not clocked."""

from tpusim.pod.ici.collectives import Collective, collective

__all__ = ["Collective", "collective"]
