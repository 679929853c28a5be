"""How portability warnings are listed, shown and raised, whichever stage gives them."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tpusim import PortabilityWarning, Shape
from tpusim import lang as tl
from tpusim.engines import fast
from tpusim.ir import Source
from tpusim.ir.source_locations import cache_with_warnings, collected_warnings, warn_portability
from tpusim.report.summary import summary

X = np.ones((256, 128), np.float32)
TRACED, RAN = "mine.py:3: seen <while> tracing", "mine.py:5: seen while running"


@tl.with_reference(lambda x: x)
def copy(x, bm=128):
    def body(x_ref, out_ref):
        for _ in range(2):
            warn_portability("seen <while> tracing", Source("mine.py", 3))
        out_ref[...] = x_ref[...]

    spec = tl.BlockSpec((bm, 128), lambda i: (i, 0))
    return tl.kernel(body, x, grid=x.shape[0] // bm, in_specs=[spec], out_specs=spec)(x)


@pytest.fixture
def engine_warns(monkeypatch):
    def run(launch, real=fast.run):
        warn_portability("seen while running", Source("mine.py", 5))
        return real(launch)

    monkeypatch.setattr(fast, "run", run)


def test_every_run_lists_each_warning_once_whatever_python_has_shown(engine_warns):
    with warnings.catch_warnings(record=True) as shown:
        results = []
        for action in ("always", "ignore"):
            warnings.simplefilter(action, PortabilityWarning)
            results.append(tpusim.run(lambda x: copy(copy(x)), X))
    assert [(w.category, str(w.message)) for w in shown] == [
        (PortabilityWarning, text) for text in (TRACED, RAN)
    ]
    assert [result.warnings for result in results] == [(TRACED, RAN)] * 2


def test_the_reports_list_them_and_give_no_more(tmp_path, engine_warns):
    with pytest.warns(PortabilityWarning) as shown:
        result = tpusim.run(copy, X)
        result.save_html(tmp_path / "run.html")  # which runs it again, for advice
    assert len(shown) == 2
    assert json.loads(json.dumps(result.to_dict()))["warnings"] == [TRACED, RAN]
    assert f"Warning      {TRACED}\nWarning      {RAN}" in summary(result.to_dict())
    for page in ((tmp_path / "run.html").read_text(), result._repr_html_()):
        assert "seen &lt;while&gt; tracing" in page


def test_a_stored_result_without_the_list_is_still_shown():
    stored = json.loads((Path(__file__).parents[1] / "released/result_1.json").read_text())
    assert "Warning" not in summary(stored)


def test_the_compilers_trial_kernels_give_none(engine_warns):
    a = Shape((1024, 1152), "bf16")
    tpusim.compile(lambda a: np.tanh(a @ a.T), a, strict=True)


@pytest.mark.parametrize("tool", [tpusim.run, tpusim.compile, tpusim.validate, tpusim.debug])
def test_strict_makes_an_error(tool):
    with pytest.raises(tpusim.Error, match=f"^{TRACED}$"):
        tool(copy, X, strict=True)


def test_strict_makes_an_error_of_an_engines_warning(engine_warns):
    with pytest.raises(tpusim.Error, match=f"^{RAN}$"):
        tpusim.run(np.negative, X, strict=True)


@pytest.mark.filterwarnings("ignore::tpusim.PortabilityWarning")
def test_the_debugger_lists_them_once_however_it_moves(engine_warns):
    debugger = tpusim.debug(lambda x: copy(copy(x)), X)
    assert debugger.seek_step(1, kernel=1).seek(5).result.warnings == (TRACED, RAN)


def test_a_cache_hit_repeats_the_warnings():
    calls = []

    @cache_with_warnings(maxsize=2)
    def compiled(name):
        calls.append(name)
        warn_portability(name, Source("mine.py", 1))

    with collected_warnings() as found:
        compiled("a"), compiled("a")
    assert calls == ["a"] and list(map(str, found)) == ["mine.py:1: a"] * 2
