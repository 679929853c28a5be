"""Programs from PyTorch modules, through `torch.export`. PyTorch is imported on first use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tpusim.errors import Error
from tpusim.trace.foreign_programs import refuse_model_data

__all__ = ["from_torch", "needing_torch"]


def from_torch(module_or_function: Callable[..., Any]) -> Callable[..., Any]:
    """A program for `run`, `validate` and the rest, from a PyTorch module or function.

    It takes `forward`'s arguments, as arrays, tensors or `Shape`s, and returns its structure.
    Weights on the meta device give timing alone. Called on plain arrays, it runs in PyTorch.
    """
    refuse_model_data(module_or_function)
    with needing_torch("from_torch"):
        from tpusim.importers.pytorch.torch_program import TorchProgram
    if isinstance(module_or_function, TorchProgram):
        return module_or_function
    return TorchProgram(module_or_function)


@contextmanager
def needing_torch(feature: str) -> Iterator[None]:
    """Around the import of a module that imports PyTorch or transformers."""
    try:
        yield
    except ImportError as error:
        fix = "in tpusim's folder, run: pip install '.[torch]'"
        raise Error(f"{feature} needs the torch extra; {fix} ({error})") from error
