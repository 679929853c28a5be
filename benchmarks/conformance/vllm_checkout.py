"""Makes the kernels in a checkout of vllm-project/tpu-inference importable without vLLM."""

import __future__

import ast
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import jax
import numpy as np
from jax._src import dtypes, mesh, xla_bridge

# What the kernels take from `utils.py`, whose other contents need vLLM and PyTorch.
_UTILITIES = {
    "TPU_HEAD_SIZE_ALIGNMENT",
    "align_to",
    "get_device_name",
    "get_dtype_packing",
    "make_optimized_mesh",
}


def make_importable(checkout: Path) -> None:
    """This skips the package's `__init__`, which imports vLLM and queries Google Cloud."""
    folder = checkout / "tpu_inference"
    _module("tpu_inference", __path__=[str(folder)])
    _module("tpu_inference.logger", init_logger=lambda _: mock.Mock())
    imports = dict(jax=jax, np=np, dtypes=dtypes, mesh_lib=mesh, xb=xla_bridge, logger=mock.Mock())
    utilities, path = _module("tpu_inference.utils", **imports), folder / "utils.py"
    tree = ast.parse(path.read_text())
    tree.body = [statement for statement in tree.body if _defines(statement) in _UTILITIES]
    exec(compile(tree, path, "exec", __future__.annotations.compiler_flag), vars(utilities))


def _module(name: str, **contents: object) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents)
    return module


def _defines(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.Assign):
        return getattr(statement.targets[0], "id", None)
    return getattr(statement, "name", None)
