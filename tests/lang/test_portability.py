"""Mosaic's rules, on both sides of each edge. A kernel that breaks one still runs."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tpusim import PortabilityWarning, Shape, kernels
from tpusim import lang as tl
from tpusim.cli.app import exit_code

pytestmark = pytest.mark.filterwarnings("ignore::tpusim.PortabilityWarning")

LINES = Path(__file__).read_text().splitlines()
INDEX = np.int32([0])


def said(program, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always") as shown:
        tpusim.compile(program, *arguments, **options)
    return [str(each.message) for each in shown if each.category is PortabilityWarning]


def assert_says(found, words):
    assert [words in warning for warning in found] == [True] * bool(words), found


def reading(read):
    """A kernel that gives `read(x_ref, i)`, for an `i` that is known only as it runs."""

    def body(index_ref, x_ref, out_ref):
        out_ref[...] = np.broadcast_to(read(x_ref, index_ref[0]).astype(np.float32).sum(), (1, 1))

    return tl.kernel(body, Shape((1, 1), "f32"), num_scalar_prefetch=1)


@pytest.mark.parametrize(
    ("dtype", "shape", "read", "words"),
    [
        (
            "bf16",
            (64, 128),
            lambda x, i: x[i],
            "row index of x_ref (bf16[64,128]) is a multiple of 8",
        ),
        ("bf16", (64, 128), lambda x, i: x[3], ""),
        ("bf16", (64, 8, 128), lambda x, i: x[i], ""),
        ("bf16", (64, 128), lambda x, i: x[tl.ds(i * 4, 8)], "E2003"),
        ("bf16", (64, 128), lambda x, i: x[tl.ds(i * 8, 8)], ""),
        ("bf16", (64, 128), lambda x, i: x[tl.ds(i * 8 + 1, 8)], "E2003"),
        ("bf16", (64, 128), lambda x, i: x[tl.ds(i * 2 * 12 - 16, 8)], ""),
        ("bf16", (64, 128), lambda x, i: x[tl.ds(i // 8 * 8, 8)], ""),
        ("bf16", (64, 128), lambda x, i: x[tl.ds(i * 16 // 2, 8)], ""),
        ("bf16", (64, 128), lambda x, i: x[tl.ds(i * 16 // 4, 8)], "E2003"),
        ("bf16", (64, 128), lambda x, i: x[tl.ds(np.minimum(i << 3, 56), 8)], ""),
        ("bf16", (64, 128), lambda x, i: x[tl.ds(np.where(i, 8, 12), 8)], "E2003"),
        ("bf16", (64, 128), lambda x, i: x[tl.ds(i & -8, 8)], ""),
        ("bf16", (64, 128), lambda x, i: x[tl.ds(tl.multiple_of(i, 8), 8)], ""),
        (
            "bf16",
            (64, 128),
            lambda x, i: x[tl.ds(tl.multiple_of(i, 4), 8)],
            "multiple_of(index, 8)",
        ),
        ("bf16", (4, 128), lambda x, i: x[tl.ds(i * 2, 2)], "a multiple of 4"),
        ("f32", (64, 128), lambda x, i: x[tl.ds(i, 8)], ""),
        ("f32", (64, 256), lambda x, i: x[tl.ds(i, 8)], "E2003"),
        ("f32", (64, 256), lambda x, i: x[i], ""),
        ("f32", (8, 512), lambda x, i: x[:, tl.ds(i * 64, 128)], "column index"),
        ("f32", (8, 512), lambda x, i: x[:, tl.ds(i * 128, 128)], ""),
        ("f32", (8, 128), lambda x, i: x[0, i], "a multiple of 128"),
        ("f32", (8, 128), lambda x, i: x[0, 5], ""),
        ("bf16", (8, 128), lambda x, i: x[0, 5], "only 32-bit scalars"),
        ("f16", (8, 128), lambda x, i: x[...], "use bf16 or f32"),
        ("int8", (8, 128), lambda x, i: x[...] + x[...], "cannot add values of int8"),
        ("int16", (8, 128), lambda x, i: x[...] + x[...], ""),
        ("f32", (32,), lambda x, i: (x[...] > 0)[:, None], "mask from (32,) to (32, 1)"),
        ("f32", (32,), lambda x, i: (x[...] > 0)[None, :], ""),
        ("f32", (32,), lambda x, i: x[...][:, None] > 0, ""),
        ("f32", (32, 128), lambda x, i: (x[...].sum(1) > 0)[:, None], ""),
        ("f32", (32, 128), lambda x, i: (x[...].sum(0) > 0)[:, None], "mask"),
    ],
)
def test_loads_and_values(dtype, shape, read, words):
    found = said(reading(read), INDEX, Shape(shape, dtype))
    assert_says(found, words)
    assert all("lambda x, i" in LINES[int(warning.split(":")[1]) - 1] for warning in found)


@pytest.mark.parametrize(
    ("dtype", "shape", "part", "words"),
    [
        ("f32", (64, 128), lambda i: (tl.ds(i, 5),), ""),
        ("f32", (64, 256), lambda i: (tl.ds(i, 1),), ""),
        (
            "f32",
            (64, 256),
            lambda i: (tl.ds(0, 5),),
            "tiles of 8 rows of x_ref (f32[64,256]), not 5",
        ),
        ("f32", (61, 256), lambda i: (tl.ds(56, 5),), ""),
        ("f32", (64, 256), lambda i: (tl.ds(3, 8),), "starts at 3"),
        ("bf16", (64, 128), lambda i: (tl.ds(i, 8),), "cannot prove that this copy is aligned"),
        ("bf16", (64, 128), lambda i: (tl.ds(i * 8, 8),), ""),
        ("bf16", (64, 256), lambda i: (tl.ds(i * 4, 4),), ""),
        ("bf16", (64, 256), lambda i: (tl.ds(i, 1),), "tiles of 2 rows"),
        ("bf16", (64, 2, 128), lambda i: (tl.ds(i, 3),), ""),
        ("bf16", (64, 2, 128), lambda i: (slice(None), tl.ds(0, 1)), "tiles of 2 rows"),
        ("f32", (8, 256), lambda i: (slice(None), tl.ds(0, 64)), "tiles of 128 columns"),
        ("f32", (8, 256), lambda i: (slice(None), tl.ds(i * 128, 128)), ""),
        ("bool", (8, 128), lambda i: (...,), "hold them as int32"),
    ],
)
def test_copies(dtype, shape, part, words):
    def body(index_ref, x_ref, out_ref):
        tl.sync_copy(x_ref.at[part(index_ref[0])], out_ref)

    sizes = [getattr(item, "size", n) for item, n in zip([*part(0), ..., ...], shape, strict=False)]
    in_hbm = [tl.BlockSpec(memory_space=tl.HBM)]
    program = tl.kernel(body, Shape(sizes, dtype), in_specs=in_hbm, num_scalar_prefetch=1)
    assert_says(said(program, INDEX, Shape(shape, dtype)), words)


@pytest.mark.parametrize(("rows", "words"), [(8, ""), (4, "this copy's size")])
def test_a_copy_of_run_time_size(rows, words):
    def body(count_ref, x_ref, out_ref):
        part = tl.ds(0, count_ref[0] * rows)
        tl.sync_copy(x_ref.at[part], out_ref.at[part])

    x = Shape((64, 128), "bf16")
    found = said(tl.kernel(body, x, num_scalar_prefetch=1), INDEX, x)
    assert [words in warning for warning in found] == [True, True] * bool(words)  # for each end


@pytest.mark.parametrize(
    ("dtype", "size", "buffers", "words"),
    [
        ("f32", 128, 2, ""),
        ("f32", 128, 3, "at most 2 buffers"),
        ("f32", 384, 2, "block shape (384,)"),
        ("f32", 3072, 2, ""),
        ("bf16", 128, 2, "a power of two from 256 up"),
        ("bf16", 256, 2, ""),
    ],
)
def test_blocks(dtype, size, buffers, words):
    def body(out_ref):
        out_ref[...] = np.zeros(size, out_ref.dtype)

    spec = tl.BlockSpec((size,), lambda i: i, pipeline_mode=tl.Buffered(buffers))
    assert_says(said(tl.kernel(body, Shape(2 * size, dtype), grid=2, out_specs=spec)), words)


@pytest.mark.parametrize(
    ("chip", "left", "right", "words"),
    [
        ("v4", "int8", "int8", "on a real v4 cannot multiply int8 by int8"),
        ("v4", "bf16", "int8", ""),
        ("v5e", "int8", "int8", ""),
        ("v5e", "int4", "int4", ""),
        ("v5e", "int8", "int4", "E2001"),
        (tpusim.chip("v7", dtypes={"int8": "widened"}), "int8", "int8", ""),  # Mosaic casts them
    ],
)
def test_dots(chip, left, right, words):
    def body(a_ref, b_ref, out_ref):
        out_ref[...] = (a_ref[...] @ b_ref[...]).astype(np.float32)

    a, b = Shape((128, 128), left), Shape((128, 128), right)
    assert_says(said(tl.kernel(body, Shape(a.shape, "f32")), a, b, chip=chip), words)


def test_the_compilers_own_kernels_are_exempt():
    a, rows = Shape((128, 128), "int8"), np.int32([5, 3])
    assert not said(lambda a, b: a @ b, a, a, chip="v4")
    assert not said(lambda x, rows: (x[rows], x.sum()), Shape((64, 256), "bf16"), rows)


def total(x):
    def body(x_ref, out_ref):
        out_ref[0, 0] = x_ref[...].sum()

    return tl.kernel(body, Shape((1, 1), "f32"))(x)


@pytest.mark.parametrize("engine", ["fast", "stepped"])
def test_a_scalar_store_to_vmem_still_runs(engine):
    result = tpusim.run(total, np.ones((8, 128), np.float32), engine=engine)
    assert result.output == 1024
    assert_says(result.warnings, "put it in SMEM")


@pytest.mark.filterwarnings("always::tpusim.PortabilityWarning")
def test_the_command_lists_a_warning_and_fails_on_it_with_strict(capsys):
    line = ["run", f"{__file__}:total", "8x128:f32"]
    assert exit_code(line) == 0
    assert "\nWarning      test_portability.py:" in capsys.readouterr().out
    assert exit_code([*line, "--strict"]) == 2
    assert capsys.readouterr().err.startswith("error: test_portability.py:")


PAGES = [np.int32([500, 20]), np.arange(64, dtype=np.int32).reshape(2, 32)]
LIBRARY = {
    "matmul": [(1000, 768), (768, 3072), (3072,)],
    "scaled_matmul": [Shape((512, 1024), "int8"), Shape((1024, 4096), "int8"), (512,), (4096,)],
    "conv2d": [(2, 28, 28, 256), (3, 3, 256, 256)],
    "softmax": [(1000, 4096)],
    "layer_norm": [(1000, 768), (768,), (768,)],
    "rms_norm": [(1000, 768), (768,)],
    "flash_attention": [(1, 4, 2048, 128)] * 3,
    "paged_attention": [(2, 8, 128), (2, 64, 16, 128), (2, 64, 16, 128), *PAGES],
    "grouped_matmul": [(512, 1024), (2, 1024, 1024), np.int32([100, 412])],
    "cmem_pipeline": [(512, 256), (256, 1024), (1024, 256)],
    "all_gather": [(1024, 256)],
    "collective_matmul": [(1024, 256), (256, 1024)],
}


@pytest.mark.parametrize("name", kernels.__all__)
def test_the_library_draws_none(name):
    arguments = [Shape(x, "bf16") if isinstance(x, tuple) else x for x in LIBRARY[name]]
    chip = "v4" if name == "cmem_pipeline" else "v5e"
    topology = "2x2" if name in ("all_gather", "collective_matmul") else None
    assert not said(getattr(kernels, name), *arguments, chip=chip, topology=topology)
