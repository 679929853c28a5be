"""Lets code that catches a TPU's errors, such as a search for block sizes, catch ours."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import jax
from jax.core import ShapedArray

from tpusim.errors import Error
from tpusim.importers.jaxpr.tpu_lowering import lowering_error
from tpusim.memory.vmem import OutOfVmem


class _ResourceExhausted(Error, jax.errors.JaxRuntimeError):  # type: ignore[misc]
    pass


class _Invalid(Error, ValueError):
    pass


class _NotImplemented(Error, NotImplementedError):
    pass


_ALSO: dict[type[Exception], type[Error]] = {
    ValueError: _Invalid,
    NotImplementedError: _NotImplemented,
}


@contextmanager
def failing_as_on_a_tpu(
    launch: Callable[..., object], avals: Sequence[ShapedArray]
) -> Iterator[None]:
    """Around compiling a kernel. Where a TPU fails too, the `Error` also has that failure's type
    and its first words."""
    try:
        yield
    except OutOfVmem as error:
        theirs = "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem"
        raise _ResourceExhausted(f"{error}\nOn a TPU: {theirs}") from None
    except Error as error:
        refusal = lowering_error(launch, avals)
        for kind, both in _ALSO.items():
            if isinstance(refusal, kind):
                words = str(refusal).strip().partition("\n")[0]
                raise both(f"{error}\nOn a TPU: {words}") from None
        raise
