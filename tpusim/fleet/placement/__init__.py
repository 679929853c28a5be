"""Where jobs go in a cluster, and what they leave stranded."""

from tpusim.fleet.placement.placing import place
from tpusim.fleet.placement.resources import Job, Node
from tpusim.fleet.placement.result import Placement

__all__ = ["Job", "Node", "Placement", "place"]
