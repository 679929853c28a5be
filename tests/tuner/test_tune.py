import csv
import json
import random
import statistics
from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np
import pytest

import tpusim
from tpusim import Error, Shape, Trial, Tuning, kernels, tune
from tpusim import lang as tl
from tpusim.chips.model import FIGURES
from tpusim.tuner.search import search
from tpusim.tuner.search_space import _candidates
from tpusim.tuner.sweep_axes import Inputs, settings_of

X = Shape((512, 512), "bf16")
SPACE = {"bm": [128, 256], "bn": [128, 512]}


def double(x, *, block_rows):
    """As kernels are often written: the tile has no default, and is trusted to divide."""

    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] * 2

    spec = tl.BlockSpec((block_rows, x.shape[1]), lambda i: (i, 0))
    return tl.kernel(body, x, grid=(x.shape[0] // block_rows,), in_specs=[spec], out_specs=spec)(x)


def branching(x, *, bm=8):
    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...]

        @tl.when(np.sum(x_ref[...]) > 0)
        def _():
            out_ref[...] = np.exp(x_ref[...])

    spec = tl.BlockSpec((bm, 128), lambda i: (i, 0))
    return tl.kernel(body, x, grid=(x.shape[0] // bm,), in_specs=[spec], out_specs=spec)(x)


def test_each_trial_is_what_run_gives_and_they_are_ranked():
    found = tune(kernels.matmul, X, X, space=SPACE, chip="v4", cores=1)
    assert {tuple(t.params.values()) for t in found.trials} == set(product(*SPACE.values()))
    for trial in found.trials:
        result = tpusim.run(partial(kernels.matmul, **trial.params), X, X, chip="v4", cores=1)
        for name in ("cycles", "seconds", "utilization", "vmem_bytes", "bound"):
            assert getattr(trial, name) == getattr(result, name)
    assert [t.cycles for t in found.trials] == sorted(t.cycles for t in found.trials)
    assert found.best is found.trials[0]


def test_tiles_that_do_not_fit_say_why_and_are_never_lowered(monkeypatch):
    big = Shape((4096, 4096), "bf16")
    found = tune(kernels.matmul, big, big, space={"bm": [4096, 100, 256], "bn": 2048, "bk": 128})
    assert [t.cycles is None for t in found.trials] == [False, True, True]
    assert "multiple of 8" in found.trials[1].error
    assert "VMEM" in found.trials[2].error

    monkeypatch.delattr("tpusim.compiler.vliw.program.pipeline")
    found = tune(kernels.matmul, big, big, space={"bm": [4096], "bn": [4096]})
    with pytest.raises(Error, match=r"no choice fits.*bm=4096.*of VMEM"):
        _ = found.best
    assert found.to_dict()["best"] is None


def test_a_default_space_follows_the_shapes_and_lists_no_kernel_twice():
    a, b = Shape((64, 384), "bf16"), Shape((384, 128), "bf16")
    found = tune(kernels.matmul, a, b)
    assert {t.params["bk"] for t in found.trials} == {128, 256, 384}
    assert max(t.params["bm"] for t in found.trials) == 64
    graphs = {tpusim.compile(partial(kernels.matmul, **t.params), a, b).graph for t in found.trials}
    assert len(graphs) == len(found.trials)
    assert found.untuned[0].cycles == tpusim.run(kernels.matmul, a, b).cycles
    assert set(tune(partial(kernels.matmul, bm=64), a, b).best.params) == {"bk", "bn"}


def test_tiles_that_collapse_only_together_are_listed_once():
    def program(x, bm=64, bn=64):
        return double(x, block_rows=min(bm, bn))

    found = tune(program, Shape((64, 128), "f32"))
    assert sorted(min(t.params.values()) for t in found.trials if t.cycles) == [8, 16, 32, 64]


def test_a_default_space_offers_no_tile_that_would_drop_a_tail():
    rows = [t.params["block_rows"] for t in tune(double, Shape((768, 128), "f32")).trials]
    assert {128, 384, 768} <= set(rows)
    assert all(768 % size == 0 for size in rows)


def test_a_default_space_reaches_small_tiles_where_they_win():
    wide = tune(kernels.softmax, Shape((512, 32768), "bf16"))
    assert wide.best.cycles <= wide.untuned[0].cycles
    assert tune(kernels.matmul, X, X, space={"vmem_bytes": 200 << 10}).best.params["bm"] < 128


def bf16(*shapes):
    return [Shape(shape, "bf16") for shape in shapes]


PAGES = [np.array([20, 64]), np.arange(8).reshape(2, 4)]


@pytest.mark.parametrize(
    ("kernel", "arguments", "keywords"),
    [
        ("flash_attention", bf16(*[(1, 1, 128, 64)] * 3), "bq bk bk_inner"),
        ("softmax", bf16((64, 256)), "bm"),
        ("conv2d", bf16((2, 8, 8, 128), (1, 1, 128, 128)), "bb bh bw bk bn"),
        ("grouped_matmul", [*bf16((64, 128), (2, 128, 128)), np.array([24, 40])], "bm bk bn"),
        ("paged_attention", bf16((2, 2, 128), *[(1, 8, 16, 128)] * 2) + PAGES, "pages_per_block"),
    ],
)
def test_other_kernels_get_a_default_space(kernel, arguments, keywords):
    program = getattr(kernels, kernel)
    found = tune(program, *arguments, budget=4)
    assert list(found.best.params) == keywords.split()
    assert len(found.trials) > 1
    assert found.best.cycles == tpusim.run(partial(program, **found.best.params), *arguments).cycles


def test_values_are_computed_only_where_timing_needs_them(monkeypatch):
    x = np.repeat(np.float32([1, -1]), 16 * 128).reshape(32, 128)
    for trial in tune(branching, x, space={"bm": [8, 16]}).trials:
        assert trial.cycles == tpusim.run(partial(branching, **trial.params), x).cycles
    (blind,) = tune(branching, Shape(x.shape, x.dtype), space={"bm": [8]}).trials
    assert type(blind) is Trial
    assert blind.cycles is None

    monkeypatch.delattr("tpusim.engines.fast.value_pass.run_values")
    assert tune(double, x, space={"block_rows": [8]}).best.cycles


def test_a_sweep_ranges_over_shapes_dtypes_chips_and_figures():
    shapes = [[(128, 256), (256, 128)], [(256, 128), (128, 128)]]
    axes = {"shapes": shapes, "dtype": ["bf16", "int8"], "chip": ["v3", "v6e"], "mxus": [1, 2]}
    found = tune(kernels.matmul, X, X, space=axes | {"bm": [64, 128]})
    assert len(found.trials) == 32
    assert len(found.bests) == 12  # v3 takes no int8
    assert [t.seconds for t in found.bests] == sorted(t.seconds for t in found.bests)
    for best in found.bests:
        sizes = [map(int, text.split("x")) for text in best.setting["shapes"].split(",")]
        arguments = [Shape(shape, best.setting["dtype"]) for shape in sizes]
        chip = tpusim.chip(best.setting["chip"], mxus=best.setting["mxus"])
        runs = [tpusim.run(partial(kernels.matmul, bm=x), *arguments, chip=chip) for x in (64, 128)]
        assert best.seconds == min(run.seconds for run in runs)


def test_chips_are_ranked_by_time_and_not_by_cycles():
    found = tune(kernels.matmul, X, X, space={"bm": [256], "clock_hz": [1e8, 2e9]})
    assert found.best.setting == {"clock_hz": 2e9}
    assert found.best.cycles > found.trials[1].cycles


def chain(x, w):
    return np.tanh(np.tanh(x @ w) @ w) @ w


@pytest.mark.parametrize(
    "space",
    [
        {"vmem_bytes": [1 << 20, 16 << 20, 64 << 20]},
        {"vmem_limit_bytes": [1 << 20, 128 << 20]},
        {"mxus": [1, 8]},  # which other figures follow
    ],
    ids=lambda space: next(iter(space)),
)
def test_a_swept_figure_gives_what_run_does_on_that_chip(space):
    a, w = Shape((1024, 128), "bf16"), Shape((128, 128), "bf16")
    trials = tune(chain, a, w, space=space).trials
    for trial in trials:
        result = tpusim.run(chain, a, w, chip=tpusim.chip("v5e", **trial.setting))
        assert (trial.cycles, trial.vmem_bytes) == (result.cycles, result.vmem_bytes)
    assert trials[0].cycles < trials[-1].cycles


@pytest.mark.parametrize("name", ["v4", "v5e"])
def test_sweeping_any_figure_changes_what_an_override_does(name):
    for figure in FIGURES:
        value = getattr(tpusim.chip("v7" if name == "v4" else "v3"), figure)
        with suppress(Error):  # the figure does not suit the chip
            expected = tpusim.chip(name, **{figure: value})
            (setting,) = settings_of({figure: [value]}, name, lambda *_: Inputs([], None))
            assert setting.chip == expected, figure


def test_a_higher_vmem_limit_admits_larger_tiles():
    big = Shape((2048, 2048), "bf16")
    space = {"bm": 2048, "bn": 1024, "bk": 128, "vmem_limit_bytes": [2**24, 2**26]}
    (best,) = tune(kernels.matmul, big, big, space=space).bests
    assert best.setting == {"vmem_limit_bytes": 2**26}


def test_a_budget_comes_near_the_best_and_beats_chance():
    a, sizes = Shape((2048, 2048), "bf16"), [128, 256, 512, 1024, 2048]
    space = dict.fromkeys(("bm", "bk", "bn"), sizes)
    everything = tune(kernels.matmul, a, a, space=space)
    times = {tuple(map(sizes.index, t.params.values())): t.seconds for t in everything.trials}
    slowdown = {point: (x or np.inf) / everything.best.seconds for point, x in times.items()}
    searched, drawn = [], []
    for seed in range(30):
        seen = {}
        for batch in search([5, 5, 5], seen, 30, seed):
            seen |= {point: slowdown[point] for point in batch}
        assert np.isfinite([*seen.values()]).sum() == 30
        searched.append(min(seen.values()))
        drawn.append(min(random.Random(seed).sample(list(slowdown.values()), 30)))
    assert statistics.mean(searched) < min(1.01, statistics.mean(drawn))

    found = tune(kernels.matmul, a, a, space=space, budget=30, seed=3)
    assert [trial.error for trial in found.trials] == [None] * 30
    assert found.best.seconds / everything.best.seconds == searched[3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(space={"bn_": [1]}), "did you mean 'bn'"),
        (dict(space={"bm": []}), "bm has no values"),
        (dict(space=[128]), "space maps keywords"),
        (dict(space={"mxu_size": [0]}), "mxu_size is 0"),
        (dict(space={"shapes": [[(8, 8)]]}), "each of the 2 inputs"),
        (dict(space=dict.fromkeys(("bm", "bk", "bn"), range(1, 200))), "set a budget"),
        (dict(budget=0), "budget must be"),
        (dict(executor="tcp://host"), "executor is"),
        (dict(chips="v4"), "did you mean 'chip'"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(Error, match=cause):
        tune(kernels.matmul, X, X, **options)


def test_a_program_without_tiles_or_with_bad_shapes_is_refused():
    with pytest.raises(Error, match="space="):
        tune(lambda a, b, bias=None: kernels.matmul(a, b), X, X)
    with pytest.raises(Error, match="matmul takes shapes"):
        tune(kernels.matmul, X, Shape((8, 8), "bf16"))


def test_users_text_stays_text_in_every_view(tmp_path):
    def program(x, note):
        assert note != "bad", "<script>"
        return double(x, block_rows=128)

    chips = [tpusim.chip("v5e", name=name) for name in ("=1+1", r"<b>$\x$")]
    found = tune(program, X, space={"note": ["@SUM(A1)", -1, "bad"], "chip": chips})
    found.save_csv(tmp_path / "t.csv")
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert {row["note"] for row in rows} == {"'@SUM(A1)", "-1", "bad"}
    assert rows[0]["chip"] == "'=1+1"
    assert int(rows[0]["cycles"]) == found.best.cycles
    html = found._repr_html_()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "<b>$" not in html
    found.save_json(tmp_path / "t.json")
    assert json.loads((tmp_path / "t.json").read_text()) == found.to_dict()
    found.save_plot(tmp_path / "t.SVG")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t.SVG", "t.csv", "t.json"]


def test_the_heat_map_shows_the_best_of_each_cell():
    found = tune(kernels.matmul, X, X, space=SPACE | {"bk": [128, 512]})
    shown = found.plot(x="bn", y="bm").axes[0].images[0].get_array()
    for (row, bm), (column, bn) in product(*map(enumerate, SPACE.values())):
        least = min(t.cycles for t in found.trials if (t.params["bm"], t.params["bn"]) == (bm, bn))
        assert shown[row, column] == pytest.approx(least / found.best.cycles)


def test_a_record_cut_anywhere_resumes_to_the_same_answer(tmp_path):
    path = tmp_path / "r.jsonl"
    expected = tune(kernels.matmul, X, X, space=SPACE, resume=path).trials
    whole = path.read_bytes()
    header = whole.index(b"\n")
    for length in (0, 5, 100, header, header + 30, len(whole) - 9, len(whole) - 1, len(whole)):
        path.write_bytes(whole[:length])
        assert tune(kernels.matmul, X, X, space=SPACE, resume=path).trials == expected
        assert path.read_bytes().startswith(whole[:length])
        assert path.read_bytes().count(b'"digest"') <= 5  # only the torn one is written twice
        assert Tuning.load(path).trials == expected
    path.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    assert Tuning.load(path).trials == expected


def test_a_record_of_another_sweep_is_refused_and_left_alone(tmp_path):
    def sweep(x=X, bk=128, **options):
        options = {"space": SPACE, "resume": path} | options
        return tune(lambda a, b, **tiles: kernels.matmul(a, b, bk=bk, **tiles), x, X, **options)

    path = tmp_path / "r.jsonl"
    assert sweep().best.cycles
    before = path.read_bytes()
    for change, cause in [
        (dict(x=Shape((256, 512), "bf16")), "inputs was"),
        (dict(chip=tpusim.chip("v5e", mxus=1)), "mxus was 4"),
        (dict(space={"bm": [128], "bn": [128]}), "space was"),
        (dict(bk=256), "now gives another result"),
    ]:
        with pytest.raises(Error, match=f"different sweep.*{cause}"):
            sweep(**change)
    assert path.read_bytes() == before
    for text, cause in [
        (b"my notes", "not a tuning record"),
        (before.replace(b'"format": 1', b'"format": 2'), "upgrade tpusim"),
    ]:
        path.write_bytes(text)
        with pytest.raises(Error, match=cause):
            sweep()
        assert path.read_bytes() == text


def test_format_1_opens_in_every_release(tmp_path):
    """Never edit this record."""
    path = tmp_path / "r.jsonl"
    path.write_text(
        '{"kind": "tpusim tuning record", "format": 1, "sweep": {"default_space": false}}\n'
        '{"params": {"bm": 100}, "setting": {"chip": "v4"}, "cycles": null, "seconds": null, '
        '"utilization": null, "vmem_bytes": null, "bound": null, "error": "no", "digest": null}\n'
        '{"params": {"bm": 128}, "setting": {"chip": "v4"}, "cycles": 1050, "seconds": 1e-06, '
        '"utilization": 0.5, "vmem_bytes": 4096, "bound": "mxu", "error": null, "digest": "ab"}\n'
    )
    found = Tuning.load(path)
    assert [(t.params["bm"], t.cycles, t.error) for t in found.trials] == [
        (128, 1050, None),
        (100, None, "no"),
    ]
    assert "chip=v4" in found.table()


def test_rows_that_no_vreg_width_divides_are_still_cut_evenly():
    assert {120, 200, 600} <= {*_candidates({3000}, tpusim.chip("v5e"))}


def test_a_dtype_that_changes_no_input_is_refused():
    indices = np.zeros((8, 128), np.int32)
    with pytest.raises(Error, match="applies to no input"):
        tpusim.tune(kernels.matmul, indices, indices.T, space={"dtype": ["bf16"]})
