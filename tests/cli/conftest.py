import json
import sys
from typing import NamedTuple

import pytest

from tpusim.cli.app import exit_code


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("COLUMNS", "80")
    return lambda line: Outcome(exit_code(line.split()), *capsys.readouterr())


@pytest.fixture
def cli_json(cli):
    """What a command line prints with --json. It must succeed, and print nothing on stderr."""

    def run(line):
        code, out, err = cli(f"{line} --json")
        assert (code, err) == (0, "")
        return json.loads(out)

    return run


@pytest.fixture
def refusal(cli):
    """The one line with which a command line is refused."""

    def run(line):
        code, out, err = cli(line)
        assert (code, out) == (2, "")
        assert err.startswith("error: ")
        assert err.count("\n") == 1
        return err

    return run
