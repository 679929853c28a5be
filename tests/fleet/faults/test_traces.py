import json
import math
from itertools import repeat

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpusim import Error
from tpusim.fleet import goodput
from tpusim.fleet.faults.fault_traces import read_trace

CLEAN = "host,start_hours,end_hours\na,0,1.5\nb,24,36\na,48,48\n"
FAULTS = [(0, 0, 5400), (1, 86_400, 43_200), (0, 172_800, 0)]  # host, start and length
EVENTS = [
    {"node_id": host, "event_time": day, "event_type": f"fault_{edge}", "fault_type": {"x": 1}}
    for host, *days in (("a", 0, 0.0625), ("b", 1, 1.5), ("a", 2, 2))
    for edge, day in zip(("start", "end"), days, strict=True)
]


def faults_of(source):
    return list(zip(*(column.tolist() for column in read_trace(source)), strict=True))


@pytest.fixture(scope="module")
def read(saved):
    return lambda content: faults_of(saved(content))


def dated(*times):
    return "node;start;end\na;{0};{1}\nb;{2};{3}\na;{4};{4}\n".format(*times)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.upper(),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        "\ufeffFaults in May\n\n" + CLEAN + ",,\n",
        "Downtime (min),Why,Node ID,Start (days)\n0,fan,A,2\n720,,b,1\n90,disk,a,0\n",
        "time_h,event,node\n48,up,a\n48,down,a\n0,down,a\n1.5,UP,a\n24,down,b\n36,up,b\n",
        dated(
            "2025-01-12", "2025-01-12T02:30+01:00", "2025/01/13", "2025-01-13 12:00Z", "2025-01-14"
        ),
        dated("12/01/2025", "12/01/2025 1:30", "13/01/2025", "13/01/2025 12:00:00", "14/01/2025"),
        dated("1/12/2025", "1/12/2025 1:30 AM", "1/13/2025", "1/13/2025 12:00 PM", "1/14/2025"),
        dated("01.02.2025", "01.02.2025 01:30", "02.02.2025", "02.02.2025 12:00", "03.02.2025"),
        dated(
            "1 Feb 2025", "1-Feb-2025 1:30", "Feb 2, 2025", "2 February 2025 12:00", "2025-02-03"
        ),
        "host,start_s,length_s\na,1700000000,5400\nb,1700086400,43200\na,1700172800,0\n",
        json.dumps(EVENTS, indent=2),
        json.dumps(EVENTS[::-1]).upper(),
        "\n".join(map(json.dumps, EVENTS)),
    ],
)
def test_every_spelling_reads_the_same(read, content):
    assert read(content) == FAULTS


def test_python_lists_read_the_same():
    tuples = [(host, start, start + length) for host, start, length in FAULTS]
    assert faults_of(tuples) == faults_of(np.array(tuples)) == faults_of(EVENTS) == FAULTS


def test_a_fault_without_its_end_event_lasts(read):
    assert read(json.dumps(EVENTS[:3]))[-1] == (1, 86_400, math.inf)


def test_unknown_lengths_are_drawn_and_noted():
    trace = [(0, day * 86_400) for day in range(100)]
    found = goodput(chips=4, spare_chips=0, trace=trace, repair_seconds=8640, days=100)
    assert found.lost["repair"] == pytest.approx(0.1, rel=0.1)
    assert any("no end for 100 faults" in note for note in found.notes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "c,soon,3\n", "line 5, column 'start_hours': 'soon' is not a number"),
        (CLEAN + "c,5,3\n", "line 5: the fault ends before it starts"),
        (CLEAN + "c,-5,3\n", "line 5.*out of range"),
        (CLEAN + "c,1,1e9\n", "line 5: this is over 3,650 days"),
        (CLEAN + ",1,2\n", "line 5: it names no host"),
        (CLEAN + "c,,2\n", "line 5: it has no start"),
        (CLEAN + "c,1\n", "line 5: it has 2 cells"),
        (CLEAN + "Total,72,85.5\n", "line 5: this looks like a row of totals"),
        ("host,start\na,5\n", "line 2.*unit of '5' is not known.*start_hours"),
        ("host,start\na,01/02/2025\n", "line 2.*do not tell day from month"),
        ("host,start\na,13/02/2025\nb,02/13/2025\n", "line 2.*do not tell day from month"),
        ("host,start\na,2025-02-30\n", "line 2.*no clear date"),
        ("host,start_h,start_min\na,1,60\n", "line 2: it gives its start twice"),
        ("host,time_h,event\na,1,up\n", "line 2: a fault ends that has not started"),
        ("host,time_h,event\na,1,smoke\n", "line 2.*'smoke' is no event"),
        ("start_hours\n1\n", "line 1: the header needs a column host"),
        ("host,start_hours\n", "holds no faults"),
        ('[\n{"node": 1, "start_s": 0},\n{"node": 1, "start_s": true}]', "line 3, start_seconds"),
        ('[\n{"node": 1, "start_s": 0},\n7]', "line 3: this is no object"),
        ('[\n{"node": 1, "start_s": 0},\n{"node"', "line 3: it is not JSON"),
        ('[{"node": 1, "start_s": 0}', "does not end"),
        pytest.param(CLEAN + "a,1,2\n" * 500_000, "has over 500,000 rows", id="long"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
    ],
)
def test_a_bad_row_is_named(read, content, message):
    with pytest.raises(Error, match=message):
        read(content)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (7, "give a file"),
        ({"a": 1}, "give a file"),
        ("no/such.csv", "cannot read"),
        ([], "no faults"),
        ([(0, 1), 5], r"trace\[1\] is 5"),
        ([np.array(1)], r"trace\[0\]"),
        ([(0, math.nan)], r"trace\[0\].*not a number"),
        pytest.param(repeat((0, 1)), "may have 500,000 rows", marks=pytest.mark.slow),
    ],
)
def test_a_bad_source_is_refused(source, message):
    with pytest.raises(Error, match=message):
        read_trace(source)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(*[st.integers(0, 999)] * 3), min_size=1, max_size=8),
    st.permutations(range(3)),
    st.sampled_from(",;\t| "),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_any_layout_gives_the_faults_that_were_written(read, faults, order, separator, case):
    rows = [("node", "start_minutes", "duration_seconds"), *faults]
    found = read("\n".join(case(separator.join(str(row[n]) for n in order)) for row in rows))
    names = sorted({str(fault[0]) for fault in faults})
    assert sorted(found) == sorted((names.index(str(x)), 60 * y, z) for x, y, z in faults)


@settings(max_examples=200)
@given(
    st.sampled_from([CLEAN, json.dumps(EVENTS[:4]), dated(*["13/01/2025 1:30"] * 5)]),
    st.integers(0, 400),
    st.integers(0, 6),
    st.text('019.,;:-+/"e[]{}\n\0٣', max_size=6),
)
def test_a_damaged_file_gives_sound_faults_or_an_error(read, text, place, cut, inserted):
    place %= len(text)
    try:
        faults = read(text[:place] + inserted + text[place + cut :])
    except Error as error:
        assert "table.csv" in str(error)
    else:
        assert all(0 <= start < math.inf and not length < 0 for _, start, length in faults)
