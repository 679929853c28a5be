"""Reads the JSON of a run, as `Result.to_dict()` gives it and `tpusim run --json` prints it."""

import json
import os
from collections.abc import Mapping
from typing import Any

from tpusim.errors import Error
from tpusim.io.text_files import read_text

FORMAT = 1

_MAX_BYTES = 1 << 28
_MAX_FIGURE = 1e30
_HOW = "save one with `tpusim run ... --json > FILE`, or with json.dump(result.to_dict(), file)"

# What a reader relies on. A key that ends in "?" may be absent, as it is in earlier releases.
_FIGURES = dict.fromkeys(("calls", "cycles", "flops", "hbm_bytes"), float)
_NAMES = dict.fromkeys(("name", "source", "scope?"), str)
_OP = {**_NAMES, "members": [str], "results": [str], "product_depth?": float, **_FIGURES}
_LINE = {"file": str, "number": float, "text": str, "cycles": float, "stalls": float}
_RUN = {
    **dict.fromkeys(("chip", "bound", "name?", "topology?"), str),
    **dict.fromkeys(("clock_hz", "cycles", "flops", "utilization", "format?"), float),
    **{key: {str: float} for key in ("breakdown", "estimated_energy_joules")},
    "traffic": {"hbm_read": float, "hbm_write": float},
    "kernels": [{"name": str}],
    "ops": [_OP],
    "profile?": {"lines": [_LINE]},
}


def read_run(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    text = read_text(os.fspath(path), _MAX_BYTES)
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"is not JSON (line {error.lineno}: {error.msg})" if text.strip() else "is empty"
        raise Error(f"{path} {problem}; {_HOW}") from None
    except (RecursionError, ValueError):  # of a depth, or with a number, that Python refuses
        raise Error(f"{path} is not the result of a run; {_HOW}") from None
    return checked_run(data, os.fspath(path))


def checked_run(data: object, origin: str) -> Mapping[str, Any]:
    if not isinstance(data, Mapping):
        raise Error(f"{origin} is not the result of one run, which is a JSON object; {_HOW}")
    version = data.get("format", FORMAT)
    if "breakdown" in data and isinstance(version, int) and version > FORMAT:
        raise Error(f"{origin} has format {version}, and this tpusim reads {FORMAT}; upgrade it")
    problem = _mismatch(data, _RUN, "")
    if not problem and min(data["clock_hz"], data["cycles"]) < 1:
        problem = "its clock_hz and cycles must be at least 1"
    if problem:
        raise Error(f"{origin} is not the result of a run: {problem}; {_HOW}")
    return data


def _mismatch(data: object, form: object, where: str) -> str:
    """The first way in which `data` lacks this form, if there is one."""
    parts: list[tuple[object, object, str]] = []
    if isinstance(form, list):
        if not isinstance(data, list | tuple):
            return f"its {where} is not a list"
        parts = [(item, form[0], f"{where}[{at}]") for at, item in enumerate(data)]
    elif isinstance(form, dict):
        if not isinstance(data, Mapping):
            return f"its {where} is not an object"
        for key, inner in (dict.fromkeys(data, form[str]) if str in form else form).items():
            name = key if key in data else key.removesuffix("?")
            place = f"{where}.{name!r:.40}".replace("'", "").lstrip(".")
            if name in data:
                parts.append((data[name], inner, place))
            elif name == key:
                return f"it has no {place}"
    elif form is str:
        return "" if isinstance(data, str) else f"its {where} is not a string"
    elif not isinstance(data, int | float) or not 0 <= data < _MAX_FIGURE:
        return f"its {where} is not a number of 0 or more"
    return next(filter(None, (_mismatch(*part) for part in parts)), "")
