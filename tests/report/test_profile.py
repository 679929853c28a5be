"""The profile's table."""

import io

import numpy as np
import pytest
from rich.console import Console

import tpusim
from tpusim import lang as tl
from tpusim.report.profile import profile_table


def body(x_ref, o_ref):
    bold = 0
    with tl.named_scope("[/red]"):
        raised = np.exp(x_ref[bold])
    o_ref[bold] = raised * 2  # a comment that is long enough to run past the edge of the console


@pytest.fixture(scope="module")
def profile():
    x = tpusim.Shape((1, 64, 128), "f32")
    return tpusim.run(tl.kernel(body, x), x).profile


def rows(profile, width=100, **options):
    console = Console(file=io.StringIO(), width=width)
    console.print(profile_table(profile, **options))
    return console.file.getvalue().splitlines()


def test_each_line_has_a_row_and_the_costliest_come_first(profile):
    shown, lines = rows(profile), sorted(profile.lines, key=lambda x: -x.cycles - x.stalls)
    assert shown[1] == "test_profile.py"
    assert lines != list(profile.lines)
    for table in (shown[2 : shown.index("By scope")], str(profile).splitlines()[1:]):
        for line, row in zip(lines, table, strict=True):
            place, _, cycles, stalls, *_ = row.replace(",", "").replace(" - ", " 0 ").split()
            assert (int(cycles), int(stalls)) == (line.cycles, line.stalls)
            assert place in (line.location, str(line.number))


def test_source_text_is_not_markup(profile):
    shown = rows(profile, 120)
    assert any(row.endswith("[[/red]] raised = np.exp(x_ref[bold])") for row in shown)
    assert any(row.endswith("  [/red]") for row in shown)


@pytest.mark.parametrize("width", [40, 100])
def test_long_rows_are_cut_and_not_wrapped(profile, width):
    shown = rows(profile, width, bundles=True)
    assert max(map(len, shown)) == width
    assert len(shown) == len(rows(profile, 1000, bundles=True))


def test_the_first_bundles_follow_their_line(profile):
    bundles = profile.ranked().lines[0].bundles
    beneath = [row.strip() for row in rows(profile, 1000, bundles=True)[3:8]]
    assert beneath == [*bundles[:4], f"and {len(bundles) - 4} more"]
    assert not any("basic_block" in row for row in rows(profile))
