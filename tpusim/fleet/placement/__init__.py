"""Where jobs go in a cluster, and what they leave stranded."""

from tpusim.fleet.placement.place import place
from tpusim.fleet.placement.placement_result import Placement
from tpusim.fleet.placement.resources import Job, Node

__all__ = ["Job", "Node", "Placement", "place"]
