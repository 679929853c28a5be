"""In a clone, this folder would hide Hugging Face's `kernels`, which transformers imports."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def give_way(name: str) -> bool:
    """If the folder is being imported by its bare name, load that package in its place."""
    if name != "kernels":
        return False
    clone = Path(__file__).resolve().parents[1]
    spec = PathFinder.find_spec(name, [x for x in sys.path if Path(x).resolve() != clone])
    if not (spec and spec.loader):
        return False
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return True
