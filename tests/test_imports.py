import subprocess
import sys
from graphlib import TopologicalSorter

import grimp


def test_no_modules_import_one_another():
    """Imports inside functions and under TYPE_CHECKING count. A CycleError names the cycle."""
    graph = grimp.build_graph("tpusim", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "tpusim.engines.stepped" in imports["tpusim.runtime.execution"]  # inside a function
    # The one exception: a traced array's methods call NumPy's rules, which make traced arrays.
    imports["tpusim.trace.dispatch"].remove("tpusim.trace.rule_table")
    TopologicalSorter(imports).prepare()


def test_shapes_and_chips_need_no_numba():
    script = "import sys; from tpusim import Shape, chip; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
