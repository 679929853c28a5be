from .faults.goodput import Goodput as Goodput
from .faults.goodput import goodput as goodput
from .placement import Job as Job
from .placement import Node as Node
from .placement import Placement as Placement
from .placement import place as place
from .sweeps import Sweep as Sweep
from .sweeps import sweep as sweep
