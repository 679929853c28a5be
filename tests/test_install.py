"""As a user installs it: into a fresh environment, with no extras, and run from elsewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import tpusim

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
MAIN_JOB = "run matmul 256x256 256x256 --dtype bf16 --check --json"


def test_every_package_is_listed_for_the_wheel():
    found = {
        ".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("tpusim/**/__init__.py")
    }
    assert found | {"tpusim.kernels"} == set(PROJECT["tool"]["setuptools"]["packages"])


def test_the_stubs_that_list_the_public_names_go_into_the_wheel():
    assert "*.pyi" in PROJECT["tool"]["setuptools"]["package-data"]["*"]


class Install:
    def __init__(self, folder, *requirements):
        self.folder = folder
        self.env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        self.env["NUMBA_CACHE_DIR"] = str(folder / "cache")
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        pip = [folder / "env/bin/pip", "install", "--quiet", "--no-compile", *requirements]
        subprocess.run(pip, check=True, cwd=folder, env=self.env)

    def start(self, line):
        command = [self.folder / "env/bin/tpusim", *line.split()]
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        return subprocess.Popen(command, cwd=self.folder, env=self.env, **pipes)

    def run(self, line, code=0):
        out, err = (process := self.start(line)).communicate()
        assert process.returncode == code, err
        return out + err


def expected_cycles():
    a = tpusim.Shape((256, 256), "bf16")
    return tpusim.run(tpusim.kernels.matmul, a, a).cycles


@pytest.fixture
def source(tmp_path):
    """What git tracks, as it is now, in a repository of its own."""
    listing = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode or os.name != "posix":
        pytest.skip("needs a git checkout and POSIX paths")
    folder = tmp_path / "source"
    for name in (name for name in listing.stdout.splitlines() if (ROOT / name).exists()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in ("init", "add .", "commit -m source"):
        subprocess.run([*git, *words.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.slow
def test_a_read_only_wheel_with_the_newest_dependencies_from_two_processes(source, tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, source]
    subprocess.run(build, check=True)
    install = Install(tmp_path, *tmp_path.glob("*.whl"))
    (package,) = tmp_path.glob("env/lib/*/site-packages/tpusim")
    install.env["PYTHONDONTWRITEBYTECODE"] = "1"
    subprocess.run(["chmod", "-R", "a-w", package], check=True)
    files = set(package.rglob("*"))
    try:
        outputs = [process.communicate() for process in [install.start(MAIN_JOB) for _ in range(2)]]
        assert [json.loads(out)["cycles"] for out, _ in outputs] == [expected_cycles()] * 2
        assert any("compiling the simulator" in err for _, err in outputs)
        assert "compiling" not in install.run(MAIN_JOB)
        assert "softmax on v7" in install.run("run softmax 8x128 --chip v7 --html run.html")
        assert (
            set(package.rglob("*")) == files
        )  # which holds even for a user who can write anywhere
    finally:
        subprocess.run(["chmod", "-R", "u+w", package], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", "pytest"], check=True)
    plugin = [tmp_path / "env/bin/pytest", "--tpusim=v5e"]
    assert b"emulate needs JAX" in subprocess.run(plugin, cwd=tmp_path, capture_output=True).stderr
    (tmp_path / "model.mlir").write_text("module {}")
    assert "pip install" in install.run("run model.mlir", 2)
    assert "pip install 'dask[distributed]'" in install.run(
        "tune matmul 8x8 8x8 --scheduler none", 2
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the oldest have no wheels for this Python")
def test_a_git_url_with_the_oldest_dependencies(source, tmp_path):
    oldest = [re.sub(r">=([\d.]+).*", r"==\1", line) for line in PROJECT["project"]["dependencies"]]
    install = Install(tmp_path, f"git+{source.as_uri()}", *oldest)
    assert f'"cycles": {expected_cycles()}' in install.run(
        f"{MAIN_JOB} --out y.safetensors --html r.html"
    )
    install.run("tune matmul 256x256 256x256 --plot tiles.png")
    install.run("pod collective all_reduce 1MiB --topology 4x4 --plot links.png")
    install.run("fleet goodput --chips 64 --days 1 --plot goodput.png")
    assert "v5e" in install.run("chips")
