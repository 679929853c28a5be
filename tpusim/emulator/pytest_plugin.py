"""The options of `pytest --tpusim`. Every run of pytest loads this, so it imports nothing more."""

from argparse import Namespace
from pathlib import Path

import pytest

_NAME = "tpusim-cycles"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("tpusim", "running Pallas kernels on a simulated TPU").addoption
    add("--tpusim", metavar="CHIP", help="run Pallas kernels on this chip, and list their cycles")
    add("--tpusim-topology", metavar="SHAPE", help="give JAX the chips of this slice, such as 2x4")
    add(
        "--tpusim-baseline",
        type=Path,
        metavar="FILE",
        help="fail each test whose kernels take more cycles than this file says",
    )
    add("--tpusim-save", type=Path, metavar="FILE", help="write each test's cycles to this file")
    add(
        "--tpusim-tolerance",
        type=float,
        default=0,
        metavar="PERCENT",
        help="how much slower than its baseline a test may be (default: 0)",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A `conftest.py` may ask what device it is on as it is imported."""
    _start(early_config, early_config.known_args_namespace)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """For when a `conftest.py` loads this plugin."""
    _start(config, config.option)


def _start(config: pytest.Config, given: Namespace) -> None:
    if given.tpusim is None:
        if given.tpusim_baseline or given.tpusim_save:
            raise pytest.UsageError("--tpusim-baseline and --tpusim-save need --tpusim=CHIP")
        if given.tpusim_topology:
            raise pytest.UsageError("--tpusim-topology needs --tpusim=CHIP")
    elif not config.pluginmanager.has_plugin(_NAME):
        from tpusim.emulator.pytest_cycles import CycleCounter
        from tpusim.errors import Error

        try:
            counter = CycleCounter(
                given.tpusim,
                given.tpusim_baseline,
                given.tpusim_save,
                given.tpusim_tolerance,
                given.tpusim_topology,
            )
        except Error as error:
            raise pytest.UsageError(f"--tpusim: {error}") from None
        config.add_cleanup(counter.close)
        config.pluginmanager.register(counter, _NAME)
