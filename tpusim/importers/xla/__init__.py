"""XLA's operations on traced arrays, composed from the IR's ops. Both importers use them."""
