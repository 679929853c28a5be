"""PROGRAM may be from JAX, Flax, Equinox or PyTorch, with no importer in its file."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

JAX = """import jax, jax.numpy as jnp, numpy as np
def plain(x, axis=0): return jax.nn.softmax(x, axis)
jitted = jax.jit(plain)
def updates(x): return x.at[0].set(1)
def numpys(x): return np.exp(x).astype(jnp.bfloat16)
def broken(x): return np.fft.rfft(x)
"""
MODELS = """import jax, equinox as eqx, flax.linen as nn
from flax import nnx
linen = nn.Dense(4)
embed = nnx.Embed(100, 8, rngs=nnx.Rngs(0))
conv = eqx.nn.Conv1d(4, 4, 3, key=jax.random.key(0))
"""
TORCH = """import torch
linear = torch.nn.Linear(8, 4)
embed = torch.nn.Embedding(100, 8)
def function(x): return torch.relu(linear(x))
def methods(x): return x.unsqueeze(0).softmax(dim=-1)
state, Class = linear.state_dict(), torch.nn.Linear
"""


def write(source, *packages):
    for package in packages:
        pytest.importorskip(package)
    Path("p.py").write_text(source)


def test_a_jax_function_needs_no_importer(cli, cli_json, refusal):
    write(JAX, "jax")
    for line in ("plain 4x8 --set axis=1", "jitted 4x8", "updates 4x8"):
        assert "run by JAX, agrees" in cli_json(f"run p.py:{line} --check")["check"]["end_to_end"]
    assert "run by NumPy" in cli_json("run p.py:numpys 4x8 --check")["check"]["end_to_end"]
    assert "np.fft.rfft" in refusal("run p.py:broken 4x8")
    assert cli("tune p.py:plain 4x8 --space axis=0,1").code == 0


@pytest.mark.slow
def test_a_model_gets_random_inputs_that_suit_it(cli, cli_json):
    write(MODELS, "flax", "equinox")
    assert cli_json("run p.py:linen 2x8")["flops"] == 2 * 2 * 8 * 4
    assert cli_json("run p.py:conv 4x8")["cycles"]
    for ids in ("2x50", "2x50:int32", "2x50:0..99"):
        assert cli(f"run p.py:embed {ids} --out y.npy").code == 0
        assert np.isfinite(np.load("y.npy")).all()


@pytest.mark.slow
def test_pytorch_needs_no_importer(cli_json, refusal):
    write(TORCH, "torch")
    np.save("ids.npy", np.int64([[3, 1, 4]]))
    lines = "linear 2x8", "function 2x8", "methods 2x8", "embed 1x9", "embed ids.npy"
    for line in (*lines, "embed 1x9:int32"):
        assert cli_json(f"run p.py:{line} --check")["check"]["ok"], line
    assert "state_dict has weights but no code" in refusal("run p.py:state 2x8")
    assert "from_torch(Linear(...))" in refusal("run p.py:Class 2x8")


@pytest.mark.parametrize(
    ("name", "fix"),
    [("m.onnx", "call_onnx_model"), ("m.pt2", "from_torch"), ("model.bin", "from_torch")],
)
def test_a_models_file_is_refused_with_the_right_way(name, fix, refusal):
    Path(name).write_bytes(b"PK\3\4")
    assert fix in refusal(f"run {name} 4x8")


@pytest.mark.slow
def test_a_numpy_program_imports_no_framework(cli):
    write("def double(x): return 2 * x")
    code = (
        "import sys; from tpusim.cli.app import exit_code; exit_code(['run', 'p.py:double', '8'])"
    )
    code += "; assert not {'jax', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
