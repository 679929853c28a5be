"""Programs from JAX functions, Pallas kernels included. JAX is imported on first use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import WRAPPER_ASSIGNMENTS, wraps
from typing import Any

from tpusim.errors import Error
from tpusim.ir.builder import is_tracing
from tpusim.trace.foreign_programs import TORCH, framework_of, owner_of, refuse_model_data

__all__ = ["from_jax", "needing_jax"]


def from_jax(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A program for `run`, `validate` and the rest, from a JAX function or a Flax or Equinox model.

    Its arguments and results are pytrees, whose other leaves than arrays and numbers stay static,
    as its keywords do. An abstract model gives timing alone. Called on plain arrays it calls `fn`,
    with Pallas' interpreter in place of a TPU.
    """
    refuse_model_data(fn)
    if framework_of(owner_of(fn)) is TORCH:
        name = type(owner_of(fn)).__name__
        raise Error(f"{name} is from PyTorch; pass tpusim.from_torch(model) instead")
    if not callable(fn):
        kind = type(fn).__name__
        fix = "; write its StableHLO to a file for tpusim.load" * (kind in ("Lowered", "Exported"))
        raise Error(f"from_jax takes a function, such as jax.nn.relu, not {kind}{fix}")
    with needing_jax("from_jax"):
        from tpusim.importers.jaxpr import jax_function, pytrees

    # Equinox's wrapper of an unnamed model has a name that is no string.
    copied = [x for x in WRAPPER_ASSIGNMENTS if "name" not in x or type(getattr(fn, x, 0)) is str]

    @wraps(fn, copied, updated=())
    def program(*args: Any, **keywords: Any) -> Any:
        return (jax_function.trace if is_tracing() else jax_function.interpret)(fn, args, keywords)

    vars(program).update(flatten_tree=pytrees.flatten_tree, for_xla=True)
    return program


@contextmanager
def needing_jax(feature: str) -> Iterator[None]:
    """Around the import of a module that imports JAX."""
    try:
        yield
    except ImportError as error:
        raise Error(f"{feature} needs JAX; run: pip install 'jax>=0.10.2' ({error})") from error
