import gzip
import logging

import pytest

from tpusim import Error
from tpusim.io.text_files import read_text


@pytest.fixture
def read(saved):
    return lambda data: read_text(saved(data), 1000)


# A statistical guesser misreads the short ones, and an XML parser obeys the last.
@pytest.mark.parametrize("text", ["a", "é", "°C", "“€5”\r\n", "<?xml encoding='koi8-r'?>É\xa0é"])
def test_every_usual_encoding_gives_the_same_text(read, text):
    marked = ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    files = [text.encode(), text.encode("cp1252"), *map(f"\ufeff{text}".encode, marked)]
    assert list(map(read, files)) == [text] * len(files)


@pytest.mark.parametrize("data", [b"", "\ufeff".encode()])
def test_an_empty_file_is_read_without_a_warning(read, data, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # as outside pytest
    assert read(data) == ""
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(b"a", mtime=0),
        b"a\x81",
        "ab".encode("utf-16-le"),
        "ab".encode("utf-16")[:-1],
        "、名前".encode("shift-jis"),
    ],
    ids=["gzip", "not cp1252", "no mark", "cut off", "Shift JIS"],
)
def test_other_bytes_are_refused(read, data):
    with pytest.raises(Error, match="is not text in a known encoding"):
        read(data)
