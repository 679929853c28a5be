"""Numba's disk cache: whatever happens to a file costs one compilation, which also repairs it."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numba
import pytest

from tpusim import jit
from tpusim.jit import cache_key

DAMAGES = {
    "empty": lambda content: b"",
    "cut off": lambda content: content[: len(content) // 2],
    "a byte short": lambda content: content[:-1],
    "zeroed": lambda content: bytes(len(content)),
    "a flipped bit": lambda content: flipped(content, len(content) // 3),
    "text": lambda content: b"not a cache\n",
}


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def triple(x):
    return 3 * x


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "cache_folder", lambda module: str(tmp_path))
    assert compilations(2) == 1
    return tmp_path


def compilations(x):
    """How many a new process would need."""
    function = jit.jit(triple)
    assert function(x) == 3 * x
    return sum(function.stats.cache_misses.values())


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_file_is_compiled_again_once(folder, pattern, damage):
    (path,) = folder.rglob(pattern)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [compilations(2), compilations(2)] == [1, 0]


def test_a_data_file_of_another_signature_is_not_run(folder):
    (data,) = folder.rglob("*.nbc")
    for_integers = data.read_bytes()
    next(folder.rglob("*.nbi")).unlink()
    assert compilations(0.5) == 1
    data.write_bytes(for_integers)
    assert [compilations(0.5), compilations(0.5)] == [1, 0]


def test_a_file_that_cannot_be_replaced_only_costs_time(folder):
    (index,) = folder.rglob("*.nbi")
    index.unlink()
    index.mkdir()
    assert compilations(2) == 1


def test_the_folder_changes_with_a_module_that_is_imported_indirectly(tmp_path, monkeypatch):
    def folder_with(**sources):
        for name, source in sources.items():
            (tmp_path / f"{name}.py").write_text(source)
        cache_key._read_source.cache_clear()
        return cache_key.cache_folder.__wrapped__("entry")

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache_key, "_PACKAGE", tmp_path)
    monkeypatch.setitem(sys.modules, "entry", SimpleNamespace(__file__=tmp_path / "entry.py"))
    first = folder_with(entry="from tpusim import near", near="from tpusim.far import x", far="x=1")
    assert folder_with(unrelated="x=1") == first != folder_with(far="x=2")
    cache_key._read_source.cache_clear()


def test_an_entry_point_says_that_it_needs_the_jit(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(jit.Error, match="NUMBA_DISABLE_JIT"):
        jit.jit(triple)(2)


@pytest.mark.slow
@pytest.mark.parametrize("line", ["run matmul 8x8 8x8", "tune matmul 8x8 8x8 --space bm=8"])
def test_a_command_says_that_it_needs_the_jit(line):
    command = [sys.executable, "-m", "tpusim", *line.split()]
    env = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 2
    assert "needs Numba's JIT" in done.stderr and "Traceback" not in done.stderr
