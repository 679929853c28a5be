"""The examples in the README and the docs run: each page from top to bottom, in an empty folder.

The `python` blocks of a page share one namespace. In `sh` and `console` blocks, each line that
starts with `tpusim` or `$ tpusim` must exit with 0, unless it reads a file that the page has not
made. To opt out, a block names another language, such as `text`. The lines of a `text printed`
block, but for `...`, must be among those that the page has printed so far.
"""

import re
import shlex
import sys
import textwrap
from itertools import pairwise, takewhile
from pathlib import Path

import pytest

from tpusim.cli.app import exit_code

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

BLOCK = re.compile(r"^ *```([^\n]*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?tpusim (.*)", re.MULTILINE)
FILE = re.compile(r"[^:=]+\.(npy|npz|safetensors|py|toml)\b")


def run_page(page, capsys):
    printed = set()
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, source = block[1], textwrap.dedent(block[2])
        if language == "python":
            lines_above = "\n" * text.count("\n", 0, block.start(2))  # for a traceback's sake
            exec(compile(lines_above + source, page, "exec"), namespace)
        elif language == "text printed":
            printed.update(capsys.readouterr().out.splitlines())
            stale = set(block[2].splitlines()) - printed - {"..."}
            assert not stale, f"{page.name} does not print {stale}"
        elif language in ("sh", "console"):
            for line in COMMAND.findall(source.replace("\\\n", " ")):
                words = shlex.split(line, comments=True)
                arguments = list(takewhile(lambda word: word[:1] not in ("|", ">", "&"), words))
                if all(path.exists() for path in files_read(arguments)):
                    assert exit_code(arguments) == 0, f"{page.name}: tpusim {line}"


def files_read(arguments):
    given = (word for option, word in pairwise(arguments) if option != "--out")
    return [Path(file[0]) for word in given if (file := FILE.match(word))]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # `tpusim run file.py:f` adds to it


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, capsys):
    run_page(page, capsys)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```python\nx = 1\n```\n\n  ```python\n  assert x == 2, 'stale'\n  ```", "stale"),
        ("```console\n$ tpusim chips \\\n  v9  # no such chip\n```", "v9"),
        ("```python\nprint(41)\n```\n```text printed\n42\n```", "42"),
        ("```sh\ntpusim run matmul 8x8 9x9 --out y.npy\n```", "9x9"),
        ("```python\nopen('a.toml', 'w').close()\n```\n```sh\ntpusim chips a.toml\n```", "a.toml"),
    ],
)
def test_a_wrong_example_fails(tmp_path, capsys, text, cause):
    page = tmp_path / "page.md"
    page.write_text(f"```text\ntpusim WORD\n```\n```sh\ntpusim chips yours.toml\n```\n{text}")
    with pytest.raises(AssertionError, match=cause):
        run_page(page, capsys)
