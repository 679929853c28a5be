"""XLA's operations on traced arrays, composed from the graph's ops, for the importers to share.

`arithmetic`, `bits` and `special` work element by element. The others are `products`, `reducing`,
`windows`, `indexing` and `sorting`. `signed_zeros` and `narrowing` bear on a whole program.
"""

import tpusim.ir.rules  # noqa: F401  (these modules call NumPy on traced arrays)
