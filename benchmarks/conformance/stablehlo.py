"""How many of StableHLO's own test programs pass their own checks.

A program counts if the importer takes all its element types, which its text alone decides.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import tpusim
from tpusim.errors import CheckFailed
from tpusim.importers.stablehlo.attributes import ELEMENT_TYPES

TARGET = 0.95

_ELEMENT_TYPE = re.compile(r"tensor<(?:\d+x)*+([^>,<]+)")


class Outcome(NamedTuple):
    name: str
    verdict: str  # "passed", "failed" its check, "refused" with an error, or "crashed"
    reason: str = ""


def programs(checkout: Path) -> list[Path]:
    """Those in `testdata` whose types the machine has, with i64 narrowed to 32 bits."""
    paths = sorted((checkout / "stablehlo" / "testdata").glob("*.mlir"))
    if not paths:
        raise tpusim.Error(f"{checkout} has no stablehlo/testdata; give a checkout of StableHLO")
    return [x for x in paths if ELEMENT_TYPES.keys() >= set(_ELEMENT_TYPE.findall(x.read_text()))]


def outcomes(checkout: Path, every: int = 1) -> Iterator[Outcome]:
    """Of all those programs, or of one in `every`."""
    return map(outcome, programs(checkout)[::every])


def outcome(path: Path) -> Outcome:
    """The checks come from a CPU, so dots run in full f32 precision."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tpusim.run(tpusim.load(path), precision="highest")
    except tpusim.Error as error:
        verdict = "failed" if isinstance(error, CheckFailed) else "refused"
        return Outcome(path.stem, verdict, str(error).replace(f"{path}:", "line "))
    except Exception as error:
        return Outcome(path.stem, "crashed", f"{type(error).__name__}: {error}")
    return Outcome(path.stem, "passed")


def summary(found: Sequence[Outcome]) -> str:
    """The share that passes, and then each miss with its reason."""
    counts = Counter(x.verdict for x in found)
    passed = counts.pop("passed", 0)
    head = f"{passed:,} of {len(found):,} pass ({passed / len(found):.1%})"
    head += "".join(f", {count} {verdict}" for verdict, count in sorted(counts.items()))
    misses = (f"{x.name}: {x.verdict}: {x.reason}" for x in found if x.verdict != "passed")
    return "\n".join([head, *misses])
