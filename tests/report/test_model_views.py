"""The page, the figure and the trace of a model, whose ops are in modules."""

import math

import numpy as np
import pytest

import tpusim
from tests.report.test_page import MARKUP
from tests.report.test_perfetto import traced
from tpusim import Shape
from tpusim import lang as tl
from tpusim.report import timeline_data
from tpusim.runtime.result_views import roofline_of, timeline_of

LONG = "vision_tower.a_backbone_with_a_long_name.hierarchical_transformer_encoder" * 2
# The words in tables that lie on two lines, and what sticks out sideways.
FAULTS = """() => {
  const broken = [], range = document.createRange();
  for (const cell of document.querySelectorAll("td, th")) {
    const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
    for (let node; (node = texts.nextNode()); ) {
      for (const word of node.data.matchAll(/[\\w.*]+/g)) {
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        if (new Set([...range.getClientRects()].map((box) => Math.round(box.top))).size > 1) broken.push(word[0]);
      }
    }
  }
  const boxes = [document.documentElement, ...document.querySelectorAll("section, .long")];
  return [...broken, ...boxes.filter((x) => x.scrollWidth > x.clientWidth).map((x) => x.id || x.parentNode.id)];
}"""  # noqa: E501


def run_model(stem):
    def tower(x, up, down):
        for layer in range(3):
            with tl.named_scope(f"{stem}.layer.{layer}.up"):
                hidden = np.tanh(x @ up).astype(x.dtype)
            with tl.named_scope(f"{stem}.layer.{layer}.down"):
                x = (hidden @ down).astype(x.dtype)
        with tl.named_scope("head"):
            return x, np.exp(up)

    shapes = (256, 128), (128, 512), (512, 128)
    return tpusim.run(tower, *(Shape(shape, "bf16") for shape in shapes))


@pytest.fixture(scope="module")
def model():
    return run_model("encoder")


def test_the_page_folds_layers_and_names_each_op(model, opened):
    page, run = opened(model), model.to_dict()
    assert page.inner_text("h1") == "tower on v5e"
    assert "tower on v5e" in model._repr_html_()
    rows = [" ".join(row.split()) for row in page.locator("#modules tr").all_inner_texts()]
    share = sum(op.cycles for op in model.ops if op.scope.endswith("up")) / model.cycles
    assert any(row.startswith(f"up ×3 {share:.1%}") for row in rows)
    for table in ("#ops", "#profile", "#kernels", "#timeline"):
        assert "encoder.layer.*.up" in page.inner_text(table)
        assert "layer.1" not in page.inner_text(table)

    width, start = page.locator("#tracks").bounding_box()["width"] - 104, model._starts[3]
    x, row = (
        104 + width * (start + model.kernels[3].cycles / 2) / model.cycles,
        model.ops[model.kernels[3].op],
    )
    tips = []
    for y in (77, 99, 121):
        page.hover("#tracks", position={"x": x, "y": y})
        tips.append(page.inner_text("#tip").splitlines()[0])
    assert tips[:2] == [row.scope.rpartition(".")[0], row.scope]
    assert tips[2].startswith(f"{row.scope}: dot_general")

    points = page.locator("#roofline .point")
    named = [point.get_attribute("aria-label").splitlines()[0] for point in points.all()]
    assert sorted(named) == sorted(op["label"] for op in run["ops"])
    points.last.hover()
    assert page.inner_text("#tip").startswith(named[-1])


@pytest.mark.parametrize("stem", [LONG, pytest.param(MARKUP, marks=pytest.mark.slow)])
def test_no_word_breaks_and_nothing_scrolls_sideways(stem, opened):
    page = opened(run_model(stem))
    assert stem in page.inner_text("#ops")
    assert page.evaluate(FAULTS) == []
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]
    page.add_style_tag(
        content="td, td * { overflow-wrap: anywhere; white-space: normal !important }"
    )
    assert page.evaluate(FAULTS)  # the check can fail


def test_each_op_has_its_own_point(model):
    roofline, hz = roofline_of(model), model.chip.clock_hz
    assert [point.op for point in roofline.points] == list(range(len(model.ops)))
    for point, op in zip(roofline.points, model.ops, strict=True):
        if op.flops:
            assert point.rate == pytest.approx(op.flops * hz / op.cycles)
            assert point.intensity == (op.flops / op.hbm_bytes if op.hbm_bytes else math.inf)
        else:
            assert point.unit == "op"
            assert 0 < point.rate < roofline.vpu_peak


def test_the_figure_labels_modules_and_ops(model):
    figure = model.plot()
    assert figure.get_suptitle().startswith("tower on v5e")
    axes = {each.get_title("left"): each for each in figure.axes}
    texts = {name: " ".join(x.get_text() for x in each.texts) for name, each in axes.items()}
    assert all(word in texts["Timeline"] for word in ("layer.0", "layer.2", "dot_general"))
    assert "encoder.layer.*.up: dot_general" in texts["The costliest ops"]
    assert len(axes["Roofline"].collections[0].get_offsets()) == len(model.ops)
    assert run_model(MARKUP).plot()._repr_png_().startswith(b"\x89PNG")


def test_the_trace_names_the_function_its_modules_and_its_ops(model, tmp_path):
    trace, tracks = traced(model, tmp_path)
    names = {
        name: [x["name"] for x in own]
        for (group, name), own in tracks.items()
        if group == "Program"
    }
    assert trace["otherData"]["title"] == "tower on v5e"
    assert names["Function"] == ["tower"]
    assert sorted(names["Modules 1"]) == ["encoder", "head"]
    assert names["Modules 2"] == ["layer.0", "layer.1", "layer.2"]
    assert names["Kernels"] == [op["label"] for op in model.to_dict()["ops"]]


def test_very_many_kernels_are_merged(model, monkeypatch):
    monkeypatch.setattr(timeline_data, "_MAX_BARS", 4)
    data = timeline_data.timeline_data(model.to_dict(), timeline_of(model, 100))
    assert len(data["stages"]) <= 4 < len(model.kernels)
    assert sum(end - start for _, start, _, end, _ in data["stages"]) == model.cycles
    assert "Ops" not in [track["name"] for track in data["tracks"]]


@pytest.mark.slow
def test_seven_hundred_kernels_and_the_longest_window_stay_under_5_mb(opened, tmp_path):
    def deep(x, w):
        for layer in range(350):
            with tl.named_scope(f"{LONG}.layers.{layer}.softmax"):
                x = tpusim.nn.softmax(x @ w).astype(x.dtype)
            with tl.named_scope(f"{LONG}.layers.{layer}.mlp"):
                x = tpusim.nn.gelu(x @ w).astype(x.dtype)
        return x

    result = tpusim.run(deep, Shape((1024, 512), "bf16"), Shape((512, 512), "bf16"), chip="v5p")
    result.__dict__["advice"] = ()  # which would run it dozens of times
    page = opened(result, (result.cycles // 2, result.cycles // 2 + 10_000))
    assert len(result.kernels) >= 700
    assert (tmp_path / "r.html").stat().st_size < 5e6
    assert page.evaluate(FAULTS) == []
