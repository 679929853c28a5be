"""Real operands for a matmul: the first MLP of distilgpt2, and the activations that enter it.

    python examples/distilgpt2_inputs.py FOLDER
    cd FOLDER
    tpusim run matmul x.npy model.safetensors:transformer.h.0.mlp.c_fc.weight --dtype bf16 --check

It needs the `huggingface_hub` and `tokenizers` packages, and downloads about 350 MB once.
"""

import argparse
import logging
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

Array = NDArray[np.floating]

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).resolve().parent.parent / "LICENSE"
TOKENS = 512
HEADS = 12


def mlp_input(tensor: Callable[[str], Array], ids: list[int]) -> Array:
    """GPT-2 as far as its first MLP: embeddings, attention with its residual, and a norm."""

    def norm(x: Array, name: str) -> Array:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return np.asarray(x * tensor(f"h.0.{name}.weight") + tensor(f"h.0.{name}.bias"))

    def linear(x: Array, name: str) -> Array:
        return np.asarray(x @ tensor(f"h.0.{name}.weight") + tensor(f"h.0.{name}.bias"))

    length = len(ids)
    x = tensor("wte.weight")[ids] + tensor("wpe.weight")[:length]
    qkv = linear(norm(x, "ln_1"), "attn.c_attn")
    q, k, v = qkv.reshape(length, 3, HEADS, -1).transpose(1, 2, 0, 3)
    scores = np.where(np.tri(length, dtype=bool), q @ k.mT / q.shape[-1] ** 0.5, -np.inf)
    attention = np.exp(scores - scores.max(-1, keepdims=True))
    attention /= attention.sum(-1, keepdims=True)
    heads = (attention @ v).transpose(1, 0, 2).reshape(length, -1)
    return norm(x + linear(heads, "attn.c_proj"), "ln_2")


def download(filename: str, model: str = MODEL) -> Path:
    from huggingface_hub import hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it logs every retry
    try:
        return Path(hf_hub_download(model, filename)).resolve()
    except Exception as error:  # its errors and its HTTP client's have no common base
        cause = type(error).__name__
        sys.exit(f"error: cannot download {filename} of {model} ({cause}); check the network")


def load_tokenizer() -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(download("tokenizer.json")))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from release 1 on


def licence_ids(tokenizer: Any) -> list[int]:
    """Without the text's indentation, which would take a token for each space."""
    return list(tokenizer.encode(" ".join(TEXT.read_text("utf-8").split())).ids)[:TOKENS]


def write_inputs(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    ids, model = licence_ids(load_tokenizer()), download("model.safetensors")
    with safe_open(model, "numpy") as weights:
        x = mlp_input(lambda name: weights.get_tensor(f"transformer.{name}"), ids)

    draft = folder / ".draft.npy"
    draft.unlink(missing_ok=True)
    np.save(draft, x)
    draft.replace(folder / "x.npy")
    try:
        os.symlink(model, draft)
    except OSError:  # Windows, or a file system with no links
        shutil.copyfile(model, draft)
    draft.replace(folder / "model.safetensors")
    print(f"wrote {folder / 'x.npy'} ({x.dtype}, {x.shape}) and {folder / 'model.safetensors'}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Write real matmul operands from distilgpt2.")
    parser.add_argument("folder", type=Path, help="where to put x.npy and model.safetensors")
    folder = parser.parse_args().folder
    try:
        write_inputs(folder)
    except ImportError as error:
        sys.exit(f"error: {error}; run `pip install huggingface_hub tokenizers`")
    except OSError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
