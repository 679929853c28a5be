"""The benchmark's findings, as the manual's Markdown tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from benchmarks.conformance.cases import LAUNCHING, NO_KERNEL, PASSED, REFUSED, SKIPPED, Outcome

_LOCATION = re.compile(r"\S+\.py:\d+: ")


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[str(cell).replace("|", "\\|") for cell in row] for row in (header, *rows)]
    heading, *body = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([heading, "|---" * len(header) + "|", *body])


def share(count: int, total: int) -> str:
    return f"{count} ({count / total:.1%})" if total else "0"


def brief(reason: str) -> str:
    return " ".join(_LOCATION.sub("", reason).split())[:200]


def verdicts(outcomes: Sequence[Outcome]) -> str:
    counts = defaultdict(Counter)
    for outcome in outcomes:
        counts[f"`{outcome.file}`"][outcome.verdict] += 1
    counts["All"] = Counter(outcome.verdict for outcome in outcomes)
    rows = []
    for file, count in counts.items():
        total = sum(count[verdict] for verdict in LAUNCHING)
        cells = [share(count[x], total) if x in (PASSED, REFUSED) else count[x] for x in LAUNCHING]
        rows.append([file, total, *cells, count[NO_KERNEL], count[SKIPPED]])
    header = ["File", "Cases that launch", "Pass", "Refused", "Wrong", "Fail otherwise"]
    return markdown([*header, "Launch nothing", "Skip themselves"], rows)


def misses(outcomes: Sequence[Outcome]) -> str:
    """Every miss, grouped by its reason, with the commonest first."""
    groups = defaultdict(list)
    for outcome in outcomes:
        if outcome.verdict in LAUNCHING and outcome.verdict != PASSED:
            groups[outcome.verdict, brief(outcome.reason)].append(outcome)
    rows = []
    for (verdict, reason), group in sorted(groups.items(), key=lambda item: -len(item[1])):
        tests = dict.fromkeys(f"`{outcome.test.partition('.')[2]}`" for outcome in group)
        rows.append([len(group), verdict, reason, ", ".join(tests)])
    return markdown(["Cases", "Verdict", "Reason", "Tests"], rows)
