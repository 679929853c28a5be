"""XLA's operations on traced arrays, composed from the graph's ops, for the importers to share.

`arithmetic` and `bits` work element by element. `signed_zeros` bears on a whole program.
"""

import tpusim.trace.rule_table  # noqa: F401  (these modules call NumPy on traced arrays)
