"""XLA's operations on traced arrays, composed from the graph's ops, for the importers to share.

`arithmetic` and `bits` work element by element. `signed_zeros` bears on a whole program.
"""
