import ctypes
import mmap
import os
import runpy
import subprocess
import sys
from math import inf, nan

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.oracles import exact_dot
from tpusim.jit import jit
from tpusim.numerics import gemm as gemm_module
from tpusim.numerics import microkernel
from tpusim.numerics.gemm import gemm, workspace_words

GUARD = 0x7FABCDEF  # a NaN, so it spoils any sum that it enters

# Between them: ragged rows and columns, short and tall tiles, and several blocks each way.
SHAPES = [
    (1, 1, 1, 1),
    (7, 300, 70, 128),
    (8, 513, 33, 256),
    (13, 290, 1100, 100),
    (5, 2100, 150, 1024),
    (3, 140, 2100, 7),
    (12, 260, 64, 1),
]

run_gemm = jit(gemm)


def multiply(a, b, pass_rows, run=run_gemm, words_needed=workspace_words):
    """The words of `a @ b`, after a check that nothing around them or the workspace was written."""
    (m, k), n = a.shape, b.shape[1]
    out = np.full(m * n + 130, GUARD, np.int32)
    workspace = np.full(words_needed(m, k, n, pass_rows) + 130, GUARD, np.int32)
    operands = [x.view(np.int32).ravel() for x in (a, b)]
    run(out[65:], *operands, m, k, n, pass_rows, a.dtype == np.int32, workspace[65:])
    for array in (out, workspace):
        assert (array[:65] == GUARD).all()
        assert (array[-65:] == GUARD).all()
    return out[65:-65].reshape(m, n)


def check_shapes(*implementation):
    """Operands of 8 bits have exact products, so NumPy's float32 add gives each PE's rounding."""
    rng = np.random.default_rng(0)
    for m, k, n, pass_rows in SHAPES:
        a, b = (rng.integers(-128, 128, shape, np.int32) for shape in ((m, k), (k, n)))
        np.testing.assert_array_equal(multiply(a, b, pass_rows, *implementation), a @ b)
        a, b = (np.ldexp(x, rng.integers(-9, 9, x.shape)).astype(np.float32) for x in (a, b))
        total = np.zeros((m, n), np.float32)
        for start in range(0, k, pass_rows):
            partial = np.zeros_like(total)
            for i in range(start, min(start + pass_rows, k)):
                partial += np.outer(a[:, i], b[i])
            total += partial
        words = multiply(a, b, pass_rows, *implementation)
        np.testing.assert_array_equal(words, total.view(np.int32))


def test_blocks_and_edges():
    check_shapes()


@pytest.mark.parametrize("columns", sorted({8, 16, 64} - {microkernel.TILE_COLUMNS}))
def test_other_cpus_tiles_give_the_same_bits(monkeypatch, columns):
    monkeypatch.setattr(microkernel, "TILE_COLUMNS", columns)
    module = runpy.run_path(gemm_module.__file__, run_name=gemm_module.__name__)
    check_shapes(numba.njit(module["gemm"], _nrt=False), module["workspace_words"])


@pytest.mark.slow
def test_a_generic_cpu_gives_the_same_bits():
    """On x86 that has no FMA instruction, and no masked loads."""
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not other_cpus"]
    subprocess.run(command, env={**os.environ, "NUMBA_CPU_NAME": "generic"}, check=True)


@pytest.mark.parametrize(
    ("machine", "features", "columns"),
    [
        ("x86_64", "+avx,+avx2,+avx512f,+fma", 64),
        ("AMD64", "+avx,+avx2,-avx512f,+fma", 16),
        ("x86_64", "", 8),
        ("arm64", "", 16),
        ("aarch64", "+neon", 16),
    ],
)
def test_tile_follows_the_cpu(machine, features, columns):
    assert microkernel.tile_columns(machine, features) == columns


@st.composite
def operands(draw):
    m, k, n = draw(st.integers(1, 8)), draw(st.integers(1, 9)), draw(st.integers(1, 18))
    # Scales at which products are ordinary, underflow, and overflow.
    scale = draw(st.sampled_from([1.0, 2.0**-70, 2.0**63]))
    elements = st.floats(-2 * scale, 2 * scale, width=32)
    if draw(st.booleans()):
        elements |= st.floats(width=32)
    return [draw(arrays(np.float32, shape, elements=elements)) for shape in ((m, k), (k, n))]


@given(operands(), st.integers(1, 10))
def test_floats_match_the_exact_reference(pair, pass_rows):
    expected = exact_dot(*pair, pass_rows).view(np.int32)
    np.testing.assert_array_equal(multiply(*pair, pass_rows), expected)


@settings(max_examples=20)
@given(st.integers(1, 1100), st.integers(1, 1024), st.integers(0, 99))
def test_long_sums_match_the_exact_reference(k, pass_rows, seed):
    rng = np.random.default_rng(seed)
    a, b = rng.standard_normal((1, k), np.float32), rng.standard_normal((k, 2), np.float32)
    expected = exact_dot(a, b, pass_rows).view(np.int32)
    np.testing.assert_array_equal(multiply(a, b, pass_rows), expected)


@pytest.mark.parametrize(
    ("row", "column", "pass_rows", "expected"),
    [
        ([2**24, 0, 1, 1], [1, 1, 1, 1], 4, 2**24),  # each 1 is rounded away
        ([2**24, 0, 1, 1], [1, 1, 1, 1], 2, 2**24 + 2),  # they meet in their own pass
        ([-1, 1 + 2**-12], [1, 1 + 2**-12], 2, 2**-11 + 2**-24),  # the product is not rounded
        ([-(2.0**127), 2.0**127], [1, 2], 2, 2.0**127),  # nor does it overflow
        ([-(2.0**127), 2.0**127], [1, 2], 1, inf),
        ([2.0**-100], [2.0**-49], 1, 0.0),
        ([2.0**-100] * 2, [2.0**-27] * 2, 2, 2.0**-126),  # subnormals last within a pass
        ([2.0**-100] * 2, [2.0**-27] * 2, 1, 0.0),
        ([2.0**-100] * 2, [2.0**-26, -1.5 * 2.0**-26], 1, -0.0),
        ([-(2.0**-100)], [2.0**-100], 1, 0.0),  # the pass is -0, and the total starts at +0
        ([inf], [0], 1, nan),
        ([inf, -inf], [1, 1], 1, nan),
        ([-nan, 1], [1, 1], 1, nan),
    ],
)
def test_worked_examples(row, column, pass_rows, expected):
    a, b, word = np.float32([row]), np.float32([column]).T, np.float32(expected).view(np.int32)
    assert multiply(a, b, pass_rows).item() == word
    assert exact_dot(a, b, pass_rows).view(np.int32).item() == word


@settings(max_examples=25)
@given(st.integers(140_000, 300_000), st.integers(1, 1024) | st.just(1024))
def test_integers_wrap(k, pass_rows):
    a = np.repeat(np.int32([[-128], [127]]), k, axis=1)
    b = np.random.default_rng(k).integers(-128, [-127, -125, 128], (k, 3), np.int32)
    exact = a.astype(np.int64) @ b.astype(np.int64)
    assert exact.max() >= 2**31
    np.testing.assert_array_equal(multiply(a, b, pass_rows), exact.astype(np.int32))


def before_a_locked_page(count):
    """Words that end where readable memory does."""
    memory = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.int32)
    end = ctypes.c_void_p(memory.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[: mmap.PAGESIZE // 4][-count:]


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (5, 17, 3), (7, 3, 17), (6, 16, 16)])
def test_nothing_past_the_operands_is_read(m, k, n):
    out, a, b = (before_a_locked_page(count) for count in (m * n, m * k, k * n))
    a[:], b[:] = 2, 3
    run_gemm(out, a, b, m, k, n, 2, True, np.empty(workspace_words(m, k, n, 2), np.int32))
    assert (out == 6 * k).all()
