"""Tells a count, a size or an index from a float or a bool."""

from typing import TypeGuard

import numpy as np


def is_integer(value: object) -> TypeGuard[int]:
    """Python's integers and NumPy's alike."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
