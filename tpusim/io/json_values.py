"""Python values in a form that JSON can hold."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np


def json_key(value: object) -> str:
    """A string that is equal for equal values, even unhashable ones."""
    return json.dumps(to_json(value), sort_keys=True)


def to_json(value: object) -> Any:
    """A value as JSON can hold it, and the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {str(key): to_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_json, value))
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))
