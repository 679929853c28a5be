"""`tpusim embed`."""


def embed() -> None:
    """Cost embedding lookups on the SparseCores."""
