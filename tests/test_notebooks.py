"""The notebooks hold their outputs, and still run. `make notebooks` renews them from here."""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def executed(path, folder):
    """Without what differs from one computer to the next: times, versions and progress bars."""
    options = dict(timeout=900, record_timing=False, coalesce_streams=True)
    client = NotebookClient(nbformat.read(path, as_version=4), **options)
    notebook = client.execute(cwd=folder, env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})
    notebook.metadata.pop("language_info")
    for cell in code_cells(notebook):
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def kinds_of_output(notebook):
    return [
        {kind for output in cell.outputs for kind in output.get("data", [output.output_type])}
        for cell in code_cells(notebook)
    ]


@each_notebook
def test_it_can_be_read_without_running(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1)), "run `make notebooks`"
    assert not any("error" in kinds for kinds in kinds_of_output(notebook))
    assert "image/" in str([cell.outputs for cell in code_cells(notebook)])
    assert not re.search(r"""[\s"'(]/(tmp|home|root|work|Users)/""", path.read_text("utf-8"))


@pytest.mark.slow
@each_notebook
def test_it_runs_and_gives_the_kinds_of_output_that_it_shows(path, tmp_path):
    stored = nbformat.read(path, as_version=4)
    assert kinds_of_output(executed(path, tmp_path)) == kinds_of_output(stored)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        with tempfile.TemporaryDirectory() as folder:
            nbformat.write(executed(path, folder), path)
