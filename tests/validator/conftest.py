import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="module")
def one_blas_thread():
    """These matrices are small, so more threads would spend most of the time waiting."""
    with threadpool_limits(1, "blas"):
        yield
