"""Runs single cases of a file of `absltest` tests under `emulate`, and classes each outcome.

This is the worker process of `sampling`. The tests are not edited, and have what
`pytest --tpusim` gives them: the chip as their device, and a TPU's default precision in the dots of
their references.
"""

import contextlib
import importlib.util
import inspect
import io
import re
import sys
import time
import traceback
import unittest
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

PASSED, REFUSED, WRONG, FAILED = LAUNCHING = ("passed", "refused", "wrong", "failed")
SKIPPED, NO_KERNEL = "skipped", "no kernel"
HYPOTHESIS_EXAMPLES = 5

_COMPARISON = re.compile(r"Mismatch|[Nn]ot (almost )?equal|not close|location mismatch| != ")


@dataclass(frozen=True)
class Outcome:
    file: str
    test: str  # Class.method
    case: str  # the same, with the suffix of its parameters
    verdict: str
    reason: str = ""
    launches: int = 0
    seconds: float = 0
    warnings: list[str] = field(default_factory=list)
    details: str = ""  # the traceback of a miss


def serve(
    pipe: Connection, checkout: Path, path: Path, chip: str, engine: str, topology: str | None
) -> None:
    """Send the file's cases by test, and then the outcome of each case that is asked for."""
    from tpusim.emulator import lowering
    from tpusim.emulator.emulate import emulating
    from tpusim.runtime.options import check_options

    _prepare(checkout)
    sys.argv[1:] = []  # the tests parse flags
    with (
        emulating(check_options(chip, engine, topology=topology), rounds_dots=True) as emulation,
        mock.patch.object(lowering, "Launcher", wraps=lowering.Launcher) as compiler,
    ):
        classes = _load(path)
        if "interpret" in path.stem:
            _stand_in_for_the_interpreter()
        pipe.send(_cases_by_test(classes))
        for test, case in iter(pipe.recv, None):
            compiler.reset_mock()
            emulation.results.clear()
            owner, method = case.split(".", 1)
            start = time.perf_counter()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                error = _run(classes[owner](method))
            launches = len(emulation.results)
            pipe.send(
                Outcome(
                    path.stem,
                    test,
                    case,
                    *_classify(error, launches, compiler.called),
                    launches,
                    round(time.perf_counter() - start, 2),
                    sorted({str(x.message) for x in caught if "Portab" in x.category.__name__}),
                    "".join(traceback.format_exception(error, limit=-6, chain=False))
                    if error
                    else "",
                )
            )


def _prepare(checkout: Path) -> None:
    import jax.experimental.pallas

    from benchmarks.conformance.vllm_checkout import make_importable

    if (checkout / "tpu_inference").is_dir():
        make_importable(checkout)
        sys.path.insert(0, str(checkout))  # its tests import from its `tests`, not from ours
    else:
        for package in (jax._src, jax._src.pallas):  # JAX's wheel lacks some helpers of its tests
            package.__path__.append(str(checkout.joinpath(*package.__name__.split("."))))


def _stand_in_for_the_interpreter() -> None:
    """Its tests want a CPU, and ask it whether it found a race. Here a race is an error."""
    from jax._src import test_util
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call

    test_util.test_device_matches = lambda _: True
    interpret_pallas_call.races = SimpleNamespace(races_found=False)


def _load(path: Path) -> dict[str, type[unittest.TestCase]]:
    """The file's classes, but for those that test Pallas' interpreter."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, unittest.TestCase)
        if not getattr(value, "INTERPRET", False)
    }


def _cases_by_test(classes: dict[str, type[unittest.TestCase]]) -> dict[str, list[str]]:
    """The cases of a parameterized test all wrap one function."""
    tests = {}
    for name, owner in classes.items():
        by_function = defaultdict(list)
        for method in unittest.defaultTestLoader.getTestCaseNames(owner):
            by_function[inspect.unwrap(getattr(owner, method))].append(method)
        for function, methods in by_function.items():
            is_named = methods[0].startswith(function.__name__)
            test = function.__name__ if is_named else methods[0].rstrip("0123456789")
            tests.setdefault(f"{name}.{test}", []).extend(f"{name}.{x}" for x in methods)
    return tests


class _FirstError(unittest.TestResult):
    error: BaseException | None = None

    def addError(self, test, info) -> None:
        if self.error is None or isinstance(self.error, unittest.SkipTest):
            self.error = info[1]

    addFailure = addError

    def addSubTest(self, test, subtest, info) -> None:
        if info:
            self.addError(test, info)

    def addSkip(self, test, reason) -> None:
        self.error = self.error or unittest.SkipTest(reason)

    def addUnexpectedSuccess(self, test) -> None:
        self.error = AssertionError("the expected failure was not raised")


def _run(case: unittest.TestCase) -> BaseException | None:
    _limit_examples(getattr(type(case), case._testMethodName))
    result = _FirstError()
    with contextlib.redirect_stdout(io.StringIO()):
        unittest.TestSuite([case]).run(result)  # a suite also sets the class up
    return result.error


def _limit_examples(method) -> None:
    import hypothesis

    while method is not None:
        if hasattr(method, "_hypothesis_internal_use_settings"):
            method._hypothesis_internal_use_settings = hypothesis.settings(
                max_examples=HYPOTHESIS_EXAMPLES,
                phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
                derandomize=True,
                deadline=None,
                report_multiple_bugs=False,
                suppress_health_check=list(hypothesis.HealthCheck),
                verbosity=hypothesis.Verbosity.quiet,
            )
        method = getattr(method, "__wrapped__", None)


def _classify(error: BaseException | None, launches: int, compiled: bool) -> tuple[str, str]:
    """A failure counts even if no kernel was reached, since the emulation may be its cause."""
    from tpusim import Error

    if error is None:
        return (PASSED if launches or compiled else NO_KERNEL), ""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if isinstance(error, unittest.SkipTest):
        return SKIPPED, " ".join(lines[:1])
    if isinstance(error, Error):
        return REFUSED, " ".join(lines[:6])
    if launches and isinstance(error, AssertionError) and _COMPARISON.search(str(error)):
        counts = [line for line in lines if line.startswith(("Mismatched", "Max abs"))]
        return WRONG, "; ".join(counts or lines[:1])
    return FAILED, f"{type(error).__name__}: {' '.join(lines[:1])}"
