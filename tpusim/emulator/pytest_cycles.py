"""The hooks of `pytest --tpusim`, which count each test's cycles and hold it to a baseline.

A test's figures travel in its report, so they reach xdist's controller and JUnit's XML.
"""

import math
from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from pathlib import Path

import pytest

from tpusim.emulator import baseline
from tpusim.emulator.emulate import emulating
from tpusim.errors import Error
from tpusim.io.outputs import require_writable
from tpusim.runtime.options import check_options

_CYCLES, _LAUNCHES, _SLOWED = "tpusim_cycles", "tpusim_launches", "tpusim_slowed"


class CycleCounter:
    def __init__(
        self,
        chip: str,
        compare: Path | None,
        save: Path | None,
        percent: float,
        topology: str | None = None,
    ) -> None:
        options = check_options(chip, topology=topology)
        if not 0 <= percent < math.inf:
            raise Error(f"the tolerance is {percent}; give a percentage of 0 or more")
        if save:
            require_writable(save, [save.suffix.lower()])
            baseline.saved_so_far(save.expanduser())
        self._chip = options.chip.name + (f" {options.slice.name}" if options.slice else "")
        self._allowed = 1 + percent / 100
        self._baseline = baseline.load(compare, self._chip) if compare else None
        self._save = save and save.expanduser().absolute()  # a test may change directory
        self._listed: dict[str, tuple[int, int]] = {}  # each test's cycles and launches
        self._finished: baseline.Cycles = {}  # of the tests that ran to their end
        self._saving = ""
        self._stack = ExitStack()
        self._emulation = self._stack.enter_context(emulating(options, rounds_dots=True))

    def close(self) -> None:
        self._stack.close()

    def pytest_report_header(self) -> str:
        return f"tpusim: Pallas kernels run on {self._chip}"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        self._emulation.results.clear()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object]
    ) -> Generator[None, object, object]:
        """A shared fixture's launches are no test's, or cycles would depend on the tests' order."""
        before = len(self._emulation.results)
        try:
            return (yield)
        finally:
            if fixturedef.scope != "function":
                del self._emulation.results[before:]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when != "call":
            return report
        cycles, before = self._emulation.cycles, (self._baseline or {}).get(item.nodeid)
        figures: dict[str, object] = {_CYCLES: cycles, _LAUNCHES: len(self._emulation.results)}
        if report.passed and before and cycles > before * self._allowed:
            report.outcome, report.longrepr = "failed", self._slowdown(cycles, before)
            figures[_SLOWED] = True
        if cycles:
            others = [pair for pair in item.user_properties if pair[0] not in figures]
            item.user_properties[:] = report.user_properties = [*others, *figures.items()]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when != "call":
            return
        figures = {name: x for name, x in report.user_properties if isinstance(x, int)}
        cycles = figures.get(_CYCLES, 0)
        if cycles or (report.passed and report.nodeid in (self._baseline or ())):
            self._listed[report.nodeid] = cycles, figures.get(_LAUNCHES, 0)
        if report.passed or _SLOWED in figures:
            self._finished[report.nodeid] = cycles
        else:
            self._finished.pop(report.nodeid, None)  # its subtests may have passed

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(session.config, "workerinput")
        if self._save and not is_worker and self._finished:
            try:
                baseline.save(self._save, self._chip, self._finished)
                self._saving = f"saved to {self._save}"
            except Error as error:
                self._saving, session.exitstatus = f"error: {error}", pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section(f"tpusim: cycles on {self._chip}")
        lines = ["no test launched a kernel"]
        if self._listed:
            lines = [self._row("cycles", "launches", "baseline", "test")]
        for test, (cycles, launches) in sorted(self._listed.items()):
            before = (self._baseline or {}).get(test)
            change = (
                "new" if not before else "same" if cycles == before else _change(cycles, before)
            )
            lines.append(self._row(f"{cycles:,}", f"{launches:,}", change, test))
        for line in filter(None, [*lines, self._saving]):
            terminalreporter.line(line)

    def _row(self, cycles: str, launches: str, change: str, test: str) -> str:
        compared = "" if self._baseline is None else f"{change:>10}"
        return f"{cycles:>14}{launches:>10}{compared}  {test}"

    def _slowdown(self, cycles: int, before: int) -> str:
        kernels = Counter[str]()
        for kernel in (kernel for result in self._emulation.results for kernel in result.kernels):
            kernels[kernel.name] += kernel.cycles
        return "\n".join(
            [
                f"slowed on {self._chip}: {cycles:,} cycles, against a baseline of {before:,} "
                f"({_change(cycles, before)})",
                *(f"{count:>14,}  {name}" for name, count in kernels.most_common(10)),
                "If that is intended, update the baseline with --tpusim-save.",
            ]
        )


def _change(cycles: int, before: int) -> str:
    return f"{cycles / before - 1:+.2%}"
