"""Delimited text reads the same however it was saved, or the message says where it is wrong."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpusim import Error
from tpusim.io.tables import read_rows, read_table

CLEAN = "name,cpu_cores,share\nrené,12,0.5\nb,3000,1.25\n"
COLUMNS = {"name": (), "cpu_cores": ("cpus",)}, {"share": (), "absent": ()}


def values(path):
    rows = read_table(path, *COLUMNS).rows
    return [(row.text("name"), row.integer("cpu_cores"), row.number("share")) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")),
        *(CLEAN.replace(",", mark) for mark in (";", "\t", "|", "   ", " , ", ",\t", ",\xa0")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",,\n", "\n,,\n")),
        CLEAN.replace(",", ";").replace(".", ",").replace("3000", "3.000"),
        CLEAN.replace("3000", '"3,000"'),
        CLEAN.replace("3000", "3\u202f000").replace("12", "1.2E+01"),
        CLEAN.replace("cpu_cores", "CPU Cores"),
        CLEAN.replace("cpu_cores", "CPUs"),
        CLEAN.replace("b,", "name,cpu_cores,share\nb,"),
        "sep=:\n" + CLEAN.replace(",", ":"),
        "Our jobs; by name\n\n" + CLEAN,
        "Our jobs, by name\n" + CLEAN.replace(",", " "),
        '# a 5" disk\n' + CLEAN + "  # the end",
        'Share,note,Name,CPU-cores\n"0.5","a,\nb", "rené" ,12\n1.25,,b,3000',
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(saved, content):
    assert values(saved(content)) == [("rené", 12, 0.5), ("b", 3000, 1.25)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            CLEAN.replace("3000", "many"),
            r"table.csv, line 3, column 'cpu_cores': 'many' is not a num",
        ),
        ("\n# x\n" + CLEAN.replace("12", "1.5"), "line 4, .* is a fraction"),
        (CLEAN.replace("0.5", "nan"), "line 2, column 'share'"),
        (CLEAN.replace("0.5", "1e999"), "too large"),
        (CLEAN.replace("0.5", ""), "line 2, column 'share': it is empty"),
        (CLEAN.replace("12,", ""), "line 2: it has 2 cells, but the header on line 1 has 3"),
        (CLEAN.replace("0.5", "0,5"), "line 2: it has 4 cells"),
        (CLEAN.replace("b,", '"b,'), "line 3: a cell does not end"),
        (CLEAN.replace("cpu_cores", "x"), "line 1: .* cpu_cores or cpus. It has: name, x, share"),
        (CLEAN.replace("share", "cpus"), "'cpu_cores' and 'cpus' both give"),
        ("name;cpus;share\na;1;1,234", "line 2, .* ambiguous; write 1234, or 1.2340"),
        ("name;cpus;share\na;12.000;1", "ambiguous"),
        ("\n\n", "is empty"),
        (b"PK\x03\x04\0\0", "not text"),
    ],
)
def test_a_bad_table_is_named_by_line_and_column(saved, content, message):
    with pytest.raises(Error, match=message):
        values(saved(content))


def test_a_table_says_which_columns_it_found(saved):
    table = read_table(saved("CPUs,note,name\n1,x,a"), *COLUMNS)
    assert (table.columns, table.unused) == ({"cpu_cores": "CPUs", "name": "name"}, ["note"])
    assert table.rows[0].number("absent", default=7) == 7


def test_rows_by_position_keep_their_lines(saved):
    rows = read_rows(saved("A title\nLayer, M,\n\nconv 1, 9007199254740993,\nfc,,-4"))[2:]
    assert [(row.line, row.cells) for row in rows] == [
        (4, ["conv 1", "9007199254740993"]),
        (5, ["fc", "", "-4"]),
    ]
    assert rows[0].integer(1) == 2**53 + 1
    with pytest.raises(Error, match=r"line 5, column 3 \(stride\): -4 is too small"):
        rows[1].integer(2, least=1, name="stride")
    with pytest.raises(Error, match="at most 1,000"):
        rows[0].number(1, most=1000)


def test_a_missing_or_oversized_file_is_refused(saved, tmp_path):
    with pytest.raises(Error, match="No such file"):
        read_rows(tmp_path / "none.csv")
    with pytest.raises(Error, match="limit of 10 B"):
        read_rows(saved(CLEAN), max_bytes=10)


@pytest.mark.parametrize(
    ("filler", "count", "cause"),
    [("1\n", 2**20, "1,048,576 lines"), (",", 2**24, "16,777,216 cells"), (",", 2**14, "line 4")],
)
def test_too_many_lines_or_cells_are_refused(saved, filler, count, cause):
    with pytest.raises(Error, match=cause):
        values(saved(f"{CLEAN}c,1,1{filler * count}"))


@settings(max_examples=150)
@given(st.integers(0, len(CLEAN)), st.binary(max_size=6) | st.text(',;"\n\t .e-1#').map(str.encode))
def test_damage_gives_values_or_an_error(saved, position, noise):
    clean = CLEAN.encode()
    with suppress(Error):
        for _, cores, share in values(saved(clean[:position] + noise + clean[position:])):
            assert (type(cores), type(share)) == (int, float)


def test_only_rows_of_data_count_towards_the_limit(saved):
    header, _, rows = CLEAN.partition("\n")
    padded = f'Nodes\n{header}\n\n# remark\n,,\n"a\nb",1,1\n{header}\n{rows}'
    assert len(read_table(saved(padded), *COLUMNS, max_rows=3).rows) == 3
    with pytest.raises(Error, match="over 2 rows"):
        read_table(saved(padded), *COLUMNS, max_rows=2)


def test_a_row_of_too_many_cells_is_refused_far_below_the_header(saved):
    with pytest.raises(Error, match="line 304: it has over 16,384 cells"):
        values(saved(CLEAN + "c,1,1\n" * 300 + "d,1,1" + "," * 20_000))
