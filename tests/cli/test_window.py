"""`tpusim run --window`."""

from pathlib import Path

import pytest


def test_the_page_has_the_cycles_asked_for(cli):
    assert not cli("run softmax 512x512 --timing-only --html r.html --window 1,000:1200").code
    assert "Cycles 1,000 to 1,199" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--window 0:10", "add --html"),
        ("--html r.html --window 10", "as in --window 0:2000"),
        ("--html r.html --window 1.5:9", "as in --window 0:2000"),
        ("--html r.html --window 9:9", "is empty"),
        ("--html r.html --out o.npy --window 999999:9999999", "starts outside the run"),
    ],
)
def test_a_bad_window_takes_one_line_and_leaves_no_file(refusal, options, cause):
    assert cause in refusal(f"run softmax 8x128 {options}")
    assert not list(Path().iterdir())
