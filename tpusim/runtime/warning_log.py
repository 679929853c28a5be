"""The portability warnings of one program: it lists and shows each once, or raises them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tpusim.errors import Error
from tpusim.ir.source_locations import Finding, collected_warnings, warn_portability


class WarningLog:
    def __init__(self, strict: bool, reported: Iterable[Finding] = ()) -> None:
        self._strict = strict
        self._findings = {_key(finding): finding for finding in reported}

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(self._findings.values())

    @contextmanager
    def recording(self) -> Iterator[list[Finding]]:
        """Warnings wait for the end of the block, where no handler within it can swallow them."""
        try:
            with collected_warnings() as found:
                yield found
        except Error:
            self._show(found)  # they may explain the error
            raise
        if found and self._strict:
            firsts = {_key(finding): finding for finding in reversed(found)}
            raise Error("\n".join(str(firsts[key]) for key in dict.fromkeys(map(_key, found))))
        self._show(found)

    def _show(self, found: Iterable[Finding]) -> None:
        for finding in found:
            if _key(finding) not in self._findings:
                self._findings[_key(finding)] = finding
                warn_portability(*finding)


def _key(finding: Finding) -> str:
    """On a slice, the first chip speaks for the others."""
    return re.sub(r"\bchip \d+", "chip", str(finding))
