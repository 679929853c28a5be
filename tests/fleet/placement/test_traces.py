"""Tables of nodes and jobs, as people save them."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpusim import Error
from tpusim.fleet.placement import Job, Node, place
from tpusim.fleet.placement.cluster_traces import read_jobs, read_nodes

NODES = "name,count,cpu_cores,ram_gib,accelerators\nsmall,2,48,1.5,4\n"
SMALL = Node(name="small", cpu_cores=48, ram_bytes=1.5 * 2**30, accelerators=4)
JOBS = (
    "name,cpu_milli,num_gpu,gpu_milli,gpu_spec,qos,creation_time,deletion_time,scheduled_time\n"
    "a,500,1,250,T4|P100,LS,10,100,30\n"
    "b,2000,2,1000,,BE,20,50,\n"
)


@pytest.mark.parametrize(
    "text",
    [
        NODES,
        NODES.replace(",", ";").replace(".", ","),
        NODES.replace(",", "\t").encode("utf-16"),
        "\ufeffOur cluster\r\n\r\n" + NODES.replace("\n", "\r\n,,,,\r\n"),
        "GPU Count,Memory (MiB),CPU_MILLI,Node,COUNT\n4,1536,48000,small,2",
    ],
)
def test_a_file_reads_like_a_clean_one(saved, text):
    assert read_nodes(saved(text)) == ([SMALL, SMALL], [])


@pytest.mark.parametrize(
    ("column", "bandwidth"),
    [
        ("network_gb_per_s", 8e9),
        ("NETWORK (GB/S)", 8e9),
        ("network (Gb/s)", 1e9),
        ("network_gbps", 1e9),
        ("NETWORK_GBPS", 1e9),
        ("network GBps", 8e9),
        ("network MBps", 8e6),
    ],
)
def test_bytes_are_told_from_bits(saved, column, bandwidth):
    (node,), _ = read_nodes(saved(f"gpus,{column}\n1,8"))
    assert node.network_bandwidth == bandwidth


def test_a_job_of_alibabas_runs_from_its_scheduling_to_its_deletion(saved):
    first = Job(
        name="a",
        cpu_cores=0.5,
        accelerators=0.25,
        models=("T4", "P100"),
        arrival_seconds=10,
        duration_seconds=70,
    )
    second = Job(name="b", cpu_cores=2, accelerators=2, arrival_seconds=20, duration_seconds=30)
    assert read_jobs(saved(JOBS), timed=True)[0] == [first, second]


def test_the_report_names_the_columns_that_it_ignores(saved):
    result = place([SMALL], saved(JOBS.replace("qos", "\x1b[2Jcards")))
    assert result.notes == [r"Columns of 'table.csv' ignored: '\x1b[2Jcards'."]
    assert result.notes[0] in repr(result)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (NODES + "b,1,many,1,1", "line 3, column 'cpu_cores': 'many' is not a number"),
        (NODES + "b,1,-1,1,1", "line 3, column 'cpu_cores': -1 is too small"),
        (NODES + "\nb,1,1,1,0.5", "line 4: a node has a whole number"),
        (NODES + "b,1,1", "line 3: it has 3 cells"),
        (NODES + "Total,2,96,3,8", "line 3: this looks like a row of totals"),
        (NODES + "b,1e9,1,1,1", "line 3: that makes more than 20,000 nodes"),
        (NODES.replace(",2,", ",0,"), "every count is 0"),
        (NODES.replace("ram_gib", "ram"), "'ram' is unknown, or lacks its unit"),
        (NODES.replace("accelerators", "acelerators"), "name it as in accelerators"),
        (NODES.replace("ram_gib", "cpu_milli"), "both give cpu_cores"),
        (NODES.splitlines()[0], "a header but no nodes"),
        (JOBS, "a column of jobs; give the file of nodes first"),
    ],
)
def test_bad_nodes_are_refused(saved, text, cause):
    with pytest.raises(Error, match=cause):
        read_nodes(saved(text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (JOBS + "c,1,1,1000,,LS,50,40,50", "line 4: the job ends before it starts"),
        (JOBS + "c,1,2,500,,LS,0,1,0", "line 4, column 'gpu_milli': a job can share only one"),
        (JOBS + "c,1,1,1000,,LS,0,,0", "line 4, column 'deletion_time': it is empty"),
        ("gpus,arrival_seconds\n1,5", "not when they leave"),
    ],
)
def test_bad_jobs_are_refused(saved, text, cause):
    with pytest.raises(Error, match=cause):
        read_jobs(saved(text), timed=True)


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_file_is_placed_or_refused(saved, data):
    text = original = data.draw(st.sampled_from([NODES, JOBS]))
    for _ in range(2):
        at, cut = data.draw(st.integers(0, len(text))), data.draw(st.integers(0, 3))
        text = text[:at] + data.draw(st.text(',;\t\n"#|-.019e² ', max_size=3)) + text[at + cut :]
    path = saved(text)
    with suppress(Error):
        result = place(path, [Job(accelerators=1)]) if original is NODES else place([SMALL], path)
        assert 0 <= result.allocation <= 1
        assert result.jobs == 1 or result.jobs <= len(text.splitlines())
