"""Ids as people save them."""

import io
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpusim import Error
from tpusim.io import ids as reader

RAGGED, SQUARE, FLAT = [[5, 1200, 7], [3], [9, 9]], [[5, 1200], [3, 9]], [[5], [1200], [3]]
WITH_EMPTY = [[5, 1200, 7], [], [9, 9]]
IDS = [5, 1200, 7, 9, 9]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content):
    """Text, bytes, an array or a dict of arrays, as the bytes of a file."""
    if isinstance(content, str | bytes):
        return content.encode() if isinstance(content, str) else content
    stream = io.BytesIO()
    if isinstance(content, dict):
        np.savez(stream, **content)
    else:
        np.save(stream, content)
    return stream.getvalue()


def read(content, key="", rows=None, padding=None, bag_size=None):
    Path("ids").write_bytes(saved(content))
    return reader.read_ids(f"ids{key}").within(rows, padding, bag_size)


def bags(*given, **options):
    found = read(*given, **options)
    return [each.tolist() for each in np.split(found.ids, found.offsets[1:-1])]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("5,1200,7\n3\n9,9", RAGGED),
        ("5;1200;7\r\n3;;\r\n;;\r\n9;9;\r\n".encode("utf-16"), RAGGED),
        ("\ufeffClicks\n\n5 1200 7\n3\n9  9\n", RAGGED),
        ("[5, 1200, 7]\n[]\n[9, 9]\n", WITH_EMPTY),
        ("Bag,Item ID,Weight\na,5,.5\nb,3,1\na,1200,2\na,7,1\nc,9,1\nc,9,1\n", RAGGED),
        (',tokens\n0,"[5, 1200, 7]"\n1,[]\n2,[9 9]\n', WITH_EMPTY),
        ("name,ids\nann,5|1200|7\nbo,\ncy,9|9\n", WITH_EMPTY),
        ("name,ids\nann,\nbo,3\n", [[], [3]]),
        (",0,1\n0,5,1200\n1,3,9\n", SQUARE),
        ("id_0,id_1\n5,1200\nid_0,id_1\n3,9\n", SQUARE),
        ("# ids\n5.000000000000000000e+00 1.200000000000000000e+03\n3.0 9.0\n", SQUARE),
        ("Export\nitem id\n5\n1200\n3\n", FLAT),
        ("id;remark\n5;ok\n1 200;ok\n3;no\n", FLAT),
        (np.array(SQUARE, ">u2"), SQUARE),
        (np.asfortranarray(SQUARE, float), SQUARE),
        (np.array(FLAT), FLAT),
        (np.ravel(FLAT), FLAT),
        ({"anything": SQUARE}, SQUARE),
        ({"ids": IDS, "offsets": [0, 3, 3, 5]}, WITH_EMPTY),
        ({"Indices": IDS, "Offsets": np.uint8([0, 3, 3])}, WITH_EMPTY),
        ({"values": IDS, "lengths": [3, 0, 2]}, WITH_EMPTY),
        ({"indices": IDS, "indptr": [0, 3, 3, 5], "data": IDS, "format": b"csr"}, WITH_EMPTY),
    ],
)
def test_the_forms(content, expected):
    assert bags(content) == expected


def test_picking_a_key_or_a_column():
    arrays = {"user": [1], "user_lengths": [1], "ad_ids": IDS, "ad_lengths": [3, 0, 2]}
    assert bags(arrays, ":ad_ids") == WITH_EMPTY
    text = "userId,movieId\n5,1200\n3,9\n"
    assert bags(text, ":movie_id") == bags("5,1200\n3,9\n", ":2") == [[1200], [9]]
    assert bags(text, ":all") == SQUARE


def test_padding_and_bag_size():
    assert bags([[5, 1200, 7], [-1, -1, -1], [9, -1, 9]], padding=-1) == WITH_EMPTY
    assert bags(np.uint8([[1, 0], [2, 3]]), padding=-1) == [[1, 0], [2, 3]]
    for content in (IDS, "5\n1200\n7\n9\n9\n", "5,1200,7,9,9"):
        assert bags(content, bag_size=3) == [[5, 1200, 7], [9, 9]]
    with pytest.raises(Error, match="in bags already"):
        read(SQUARE, bag_size=3)


def test_weights_are_noticed():
    assert read({"ids": IDS, "weights": IDS}).weighted
    assert read("id,weight\n1,0.5\n").weighted
    assert not read("id\n1\n").weighted


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("id\n5\n", ""),
        ("0,1\n5,7\n", "line 1 is read as ids; delete it if it is a header"),
        ("id\nab12\n5\n", "the header is line 2"),
        ("bag,id\n1,5\nTotal\n", "lines with no id: 1, from line 3"),
        ({"ids": IDS, "starts": [0]}, "no key gives offsets or lengths; unused: starts"),
    ],
)
def test_a_doubt_is_noted(content, note):
    assert read(content).note == note


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2\n\n3,-4\n", "ids, line 3, column 2: the id -4 is negative"),
        ("bag,id\n1,5\n2,2000\n1,6\n", "ids, line 3, column 2: the id 2000 is not below"),
        ([[1, 2], [2000, 3]], "ids[1, 0]: the id 2000 is not below the table's 2,000 rows"),
        ({"ids": [1, -1]}, "ids:ids[1]: the id -1 is negative; correct it or, if it fills"),
        (np.uint64([1, 2**64 - 1]), "ids[1]: the id 18446744073709551615 is past the limit"),
        ("1\n" + "9" * 30, "line 2, column 1: " + "9" * 30 + " is too large"),
        ("1\n2.5\n", "line 2, column 1: 2.5 is a fraction"),
        ("1\n68fd1e64\n68fd\n", "line 2, column 1: '68fd1e64' is not a number"),
        ('1\n"2,500"\n', "is ambiguous"),
        ("1,2\r#N/A,3\r", "line 2: #N/A is a spreadsheet's error"),
        ("user,item\n1,2\n", "end its name with :COLUMN"),
        ("C1,C2\n1,2\n", "end its name with :COLUMN"),
        ("bag,id\n1,2\n1,3,4\n", "line 3: it has more cells than the header"),
        ("bag,id\n1,2\n,3\n", "name the bag of every line"),
        ("", "holds no ids"),
        ("id\n[]\n", "holds no ids"),
        ([1, np.nan], "[1] is nan, no exact id"),
        (np.float32([2**24]), "no exact id"),
        ([True], "save ids as integers"),
        (np.zeros((2, 2, 2), int), "flat or a bag a row"),
        (np.array([[1], [2, 3]], object), "pickled"),
        ({"a": [1], "b": [2]}, "end its name with :KEY"),
        ({"ids": IDS, "offsets": [0, 3, 2, 5]}, "offsets must rise from 0 to the 5 ids"),
        ({"ids": IDS, "lengths": [3, 1]}, "add up to the 5 ids"),
        ({"ids": SQUARE, "lengths": [2, 1]}, "flatten it"),
        ({"indices": IDS, "indptr": [0, 5], "format": b"csc"}, "save matrix.tocsr()"),
        ({}, "a zip file with no arrays"),
    ],
)
def test_a_refusal_names_the_place(content, message):
    with pytest.raises(Error, match=re.escape(message)):
        read(content, rows=2000)


def test_the_limits(monkeypatch):
    monkeypatch.setattr(reader, "MAX_IDS", 3)
    monkeypatch.setattr(reader, "MAX_LINES", 3)
    for content, message in ((IDS, "at most 3 ids"), ("1\n" * 4, "over 3 lines")):
        with pytest.raises(Error, match=message):
            read(content)


@given(
    st.lists(st.lists(st.integers(0, 2**39), min_size=1, max_size=5), min_size=1, max_size=6),
    st.sampled_from([",", ", ", ";", "\t", " ", "|"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
@settings(max_examples=60)
def test_any_bags_read_back(expected, separator, end):
    assert bags(end.join(separator.join(map(str, bag)) for bag in expected)) == expected


SAMPLES = [
    saved(content)
    for content in (
        'bag,ids,weight\n0,"[5, 7]",1\n1,3,2\n',
        "5,1200,7\n3\n9,9\n",
        SQUARE,
        {"ids": IDS, "offsets": [0, 3, 5], "format": b"csr"},
    )
]
EDITS = st.tuples(st.integers(0, 999), st.sampled_from(b'\0\xff\n\r ,;"[]-.#e019'))


@given(st.sampled_from(SAMPLES), st.lists(EDITS, max_size=4), st.sampled_from(["", ":ids", ":1"]))
@settings(max_examples=200)
def test_a_damaged_file_gives_sound_bags_or_an_error(sample, edits, key):
    data = bytearray(sample)
    for at, byte in edits:
        data[at % len(data)] = byte
    with suppress(Error):
        found = read(bytes(data), key)
        assert found.ids.min() >= 0
        assert (found.offsets[0], found.offsets[-1]) == (0, len(found.ids))
        assert (np.diff(found.offsets) >= 0).all()
