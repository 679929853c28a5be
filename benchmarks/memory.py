"""Peak resident memory of a matmul above the imports, beside its three arrays as float32.

Each case has a fresh process. A small run loads the code; everything after it counts, the float32
operands and their casts too.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.fairness import in_a_fresh_process
from benchmarks.matmul import CASES, Case, operands
from benchmarks.rows import MEBIBYTES, Row, at_most

WARM_UP_SIZE = 128
# Not getrusage, whose peak a child inherits from its parent.
STATUS = Path("/proc/self/status")
TINY = dict(size=136, cases=[Case("e4m3")])


def measure(size: int = 2048, cases: Sequence[Case] = CASES) -> Iterator[Row]:
    arrays_bytes = 3 * size * size * 4
    for case in cases:
        name = f"{size}³ {case}, peak memory, vs the f32 arrays"
        if not STATUS.exists():
            yield Row(name, MEBIBYTES, skipped="needs Linux")
            continue
        case.run(*operands(WARM_UP_SIZE))  # fills Numba's cache, so that the child compiles nothing
        peak_bytes = in_a_fresh_process(_peak_bytes, case, size)
        yield Row(name, MEBIBYTES, peak_bytes, arrays_bytes, at_most(3))


def _peak_bytes(case: Case, size: int) -> int:
    case.run(*operands(WARM_UP_SIZE))
    before = status_bytes("VmRSS")
    case.run(*operands(size))
    return status_bytes("VmHWM") - before


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", STATUS.read_text())[0])
