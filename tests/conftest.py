import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from threadpoolctl import threadpool_limits

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # for sharded programs; JAX reads it on import

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.register_profile("search", settings.get_profile("seeded"), derandomize=False)
settings.load_profile("seeded")
# Hypothesis also draws the literals of the modules imported so far, and which those are depends on
# the order of the tests. It has no setting for that.
providers.is_local_module_file = lambda path: False


@pytest.fixture(autouse=True, scope="session")
def one_blas_thread():
    """The tests' matrices are small, so more threads would spend most of their time spinning."""
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture
def public_data():
    """Gives a folder of public data by name. The repository holds none of it."""

    def folder(name):
        path = Path(os.environ.get("TPUSIM_DATA", "")) / name
        if "TPUSIM_DATA" not in os.environ or not path.is_dir():
            pytest.skip(
                f"set TPUSIM_DATA to a folder that holds {name}/ (see docs/contributing.md)"
            )
        return path

    return folder


@pytest.fixture
def silicon(public_data):
    """Measurements from real TPUs."""
    return public_data("silicon")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Writes text or bytes over one file, and gives its path. Hypothesis needs the wide scope."""
    path = tmp_path_factory.mktemp("saved") / "table.csv"

    def save(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
