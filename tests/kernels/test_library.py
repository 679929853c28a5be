import ast
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tests.strategies import assert_engines_agree
from tpusim import kernels
from tpusim.cli.app import exit_code
from tpusim.io.inputs import find_input

# A small ragged call of each kernel: its inputs and its keywords.
CALLS = {
    "matmul": ("2x130x20 9x130 9", dict(transpose_a=True, transpose_b=True, activation="gelu")),
    "scaled_matmul": ("20x130:int8 130x9:int8 20:f32 1:f32", dict(bm=8, bk=128)),
    "conv2d": ("2x5x19x3 3x2x3x4", dict(stride=2, padding=1, bh=2, bw=8)),
    "softmax": ("2x11x130", dict(bm=8)),
    "layer_norm": ("11x130 130 130", dict(eps=0.1, bm=8)),
    "rms_norm": ("130:f32 130", dict(eps=0.1)),
    "flash_attention": ("1x2x20x16 1x1x27x16 1x1x27x16", dict(causal=True, bq=8, bk=16)),
    "paged_attention": ("2x4x16 2x6x4x16 2x6x4x16 lengths.npy pages.npy", dict(pages_per_block=2)),
    "grouped_matmul": ("30x130 3x130x9 sizes.npy", dict(bm=8, bk=128)),
    "cmem_pipeline": ("20x9 9x130 130x5", dict(bm=8, bh=128)),
    "all_gather": ("36x130", {}),
    "collective_matmul": ("64x20 20x36", dict(bm=8)),
}
ON_SLICES = {"all_gather": "2x2x1", "collective_matmul": "2x2x1"}


@pytest.fixture
def integer_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("lengths.npy", [9, 2])
    np.save("pages.npy", [[5, 0, 3], [1, -1, -1]])
    np.save("sizes.npy", [11, 0, 6])


def test_kernels_use_the_public_api_alone():
    public = {*tpusim.__all__, "lang", "pod"}
    for path in Path(kernels.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tpusim"):
                assert node.module == "tpusim", path
                assert {alias.name for alias in node.names} <= public, path


def test_each_kernel_carries_its_reference():
    assert all(callable(getattr(kernels, name).reference) for name in kernels.__all__)


@pytest.mark.parametrize("name", kernels.__all__)
def test_by_name_from_the_command_line(name, integer_files, capsys):
    inputs, keywords = CALLS[name]
    settings = " ".join(f"--set {key}={value}" for key, value in keywords.items())
    settings += f" --topology {ON_SLICES[name]}" if name in ON_SLICES else ""
    assert exit_code(f"run {name} {inputs} {settings} --chip v4 --check --json".split()) == 0
    check = json.loads(capsys.readouterr().out)["check"]
    assert check["ok"] and not check["unchecked"]


@pytest.mark.parametrize("name", kernels.__all__)
def test_the_engines_agree(name, integer_files):
    inputs, keywords = CALLS[name]
    arrays = [find_input(spec, seed).load().array for seed, spec in enumerate(inputs.split())]
    program = partial(getattr(kernels, name), **keywords)
    assert_engines_agree(program, *arrays, chip="v4", topology=ON_SLICES.get(name))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("matmul 2x4x5 3x5x6", "not (2, 4, 5) and (3, 5, 6)"),
        ("matmul 4x5 5x6 --set transpose_b=true", "(..., n, k)"),
        ("matmul 4x5 5x6 --set transpose_b=no", "must be true or false"),
        ("matmul 5x200 5x6 --set transpose_a=true --set bm=8", "multiple of 128"),
        ("matmul 4x5 5x6 4", "bias must have shape (6,)"),
        ("matmul 4x5 5x6 --set activation=elu", "choose from relu, gelu"),
        ("scaled_matmul 4x5 6x6 1 1", "not (4, 5) and (6, 6)"),
        ("scaled_matmul 4x5 5x6 1x4 1", "a_scale must be one number, or have shape (4,) or (4, 1)"),
        ("conv2d 1x4x4x3 3x3x2x5", "not (1, 4, 4, 3) and (3, 3, 2, 5)"),
        ("conv2d 1x2x4x3 3x3x3x5 --set padding=valid", "does not fit"),
        ("conv2d 1x4x4x3 3x3x3x5 --set padding=full", "padding must be"),
        ("conv2d 1x4x4x3 3x3x3x5 --set padding=-1", "0 or more"),
        ("conv2d 1x4x4x3 3x3x3x5 --set stride=0", "stride must be a positive"),
        ("softmax 4x4:int8", "x is int8"),
        ("softmax 40x4 --set bm=12", "bm=12 must be a multiple of 8"),
        ("layer_norm 4x5 5 4", "beta must have shape (5,)"),
        ("rms_norm 4x5 --set eps=-1", "eps must be"),
        ("flash_attention 2x8x4 2x8x4 2x8x4", "(batch, heads, seq, dim)"),
        ("flash_attention 1x3x8x4 1x2x8x4 1x2x8x4", "3 heads"),
        ("flash_attention 1x1x80x4 1x1x80x4 1x1x80x4 --set bk_inner=3", "bk_inner=3"),
        ("paged_attention 2x1x4 1x6x4x4 1x6x4x4 sizes.npy pages.npy", "shapes (2,) and (2, pages)"),
        ("paged_attention 2x1x4 1x6x4x4 1x6x4x4 2:f32 pages.npy", "lengths is float32"),
        ("paged_attention 2x1x4 1x5x4x4 1x5x4x4 lengths.npy pages.npy", "k_hbm"),
        ("grouped_matmul 8x4 2x4x4 sizes.npy", "(groups,)"),
        ("cmem_pipeline 8x4 4x4 4x4 --chip v5p", "needs CMEM, and v5p has none"),
        ("cmem_pipeline 8x4 4x4 4x4 --chip v4 --cores 1", "needs two cores"),
        ("cmem_pipeline 8x4 4x5 4x4 --chip v4", "(hidden, n)"),
    ],
)
def test_bad_arguments_are_refused(line, message, integer_files, capsys):
    assert exit_code(["run", *line.split()]) == 2
    assert message in capsys.readouterr().err


FITTED = [
    ("matmul", [(3, 3000, 1000), (4099, 3000), (4099,)], dict(transpose_a=True, transpose_b=True)),
    ("scaled_matmul", [(3000, 4099), (4099, 3000), (3000,), (3000,)], {}),
    ("conv2d", [(2, 224, 224, 3), (7, 7, 3, 64)], dict(stride=2)),
    ("conv2d", [(8, 14, 14, 256), (3, 3, 256, 256)], {}),
    ("conv2d", [(8, 7, 7, 1100), (3, 3, 1100, 600)], {}),
    ("softmax", [(64, 128_256)], {}),
    ("softmax", [(999, 30_000)], {}),
    ("layer_norm", [(4099, 12_288), (12_288,), (12_288,)], {}),
    ("flash_attention", [(1, 2, 4099, 256)] * 3, dict(causal=True)),
    ("cmem_pipeline", [(3000, 2048), (2048, 4099), (4099, 2048)], {}),
]


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("bf16", "default"), pytest.param("f32", "highest", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(("name", "shapes", "keywords"), FITTED)
def test_the_default_tiles_fit_large_arrays(name, shapes, keywords, dtype, precision):
    program = partial(getattr(kernels, name), **keywords)
    arrays = [tpusim.Shape(shape, dtype) for shape in shapes]
    result = tpusim.run(program, *arrays, chip="v4", precision=precision)
    assert result.vmem_bytes <= result.chip.vmem_limit_bytes
