"""`tpusim goodput`."""


def goodput() -> None:
    """Simulate a long job under faults."""
