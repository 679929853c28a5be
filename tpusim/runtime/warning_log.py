"""The portability warnings of one program: it lists and shows each once, or raises them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tpusim.errors import Error
from tpusim.ir.source_locations import Finding, collected_warnings, warn_portability


class WarningLog:
    def __init__(self, strict: bool, reported: Iterable[Finding] = ()) -> None:
        self._strict = strict
        self._findings = {str(finding): finding for finding in reported}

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
            raise Error("\n".join(dict.fromkeys(map(str, found))))
        self._show(found)

    def _show(self, found: Iterable[Finding]) -> None:
        for finding in found:
            if str(finding) not in self._findings:
                self._findings[str(finding)] = finding
                warn_portability(*finding)
