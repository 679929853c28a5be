"""`tpusim place`."""


def place() -> None:
    """Place jobs on a cluster."""
