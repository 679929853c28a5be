"""The page, in a real Chromium; the notebook card; and the figure."""

import re
from functools import partial

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tpusim
from tpusim import Shape, kernels
from tpusim import lang as tl
from tpusim.report.style import COLOURS

X = Shape((512, 512), bfloat16)
MARKUP = "</script><script>window.ran=1</script><!--<script><img src=x>$^$&amp;"
PIXELS = """(colour) => {
  const canvas = document.getElementById("tracks"), want = parseInt(colour.slice(1), 16);
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let count = 0;
  for (let i = 0; i < data.length; i += 4) count += (data[i] << 16 | data[i + 1] << 8 | data[i + 2]) === want;
  return count;
}"""  # noqa: E501


def shown_cycles(page):
    return [int(n.replace(",", "")) for n in re.findall(r"[\d,]+", page.inner_text("#range"))]


def hostile():
    def body(x_ref, out_ref):
        with tl.named_scope(MARKUP):
            out_ref[...] = np.exp(x_ref[...])  # </script><script>window.ran=1</script>

    x = Shape((512, 128), np.float32)
    return tpusim.run(tl.kernel(body, x, name=MARKUP), x, chip=tpusim.chip("v5e", name=MARKUP))


def test_the_page_shows_the_run_in_its_four_colours(opened):
    result = tpusim.run(partial(kernels.cmem_pipeline, bm=128, bh=512), X, X, X, chip="v4")
    page = opened(result)
    assert f"{result.cycles:,} cycles" in page.inner_text("#overview")
    assert result.accuracy in page.inner_text("#accuracy")
    assert result.advice[0].headline in page.inner_text("#advice")
    assert "estimate" in page.inner_text("#energy")
    intensity = result.flops / (result.traffic["hbm_read"] + result.traffic["hbm_write"])
    assert f"At {intensity:.4g} MXU FLOPs a byte" in page.inner_text("#roofline")
    assert "cmem_pipeline.py:" in page.inner_text("#profile")
    for colour in COLOURS.values():
        assert page.evaluate(PIXELS, colour) > 500


def test_zooming_panning_and_pointing(opened):
    result = tpusim.run(kernels.softmax, X)
    page = opened(result)
    whole = page.locator("#tracks").screenshot()
    assert shown_cycles(page) == [0, result.cycles]
    page.click("#zoom-in")
    first, last = shown_cycles(page)
    assert (first, last) == pytest.approx((result.cycles / 4, result.cycles * 3 / 4), abs=1)
    assert page.locator("#tracks").screenshot() != whole

    box = page.locator("#tracks").bounding_box()
    x, y = box["x"] + 300, box["y"] + 55  # on the grid steps
    page.mouse.move(x, y)
    assert "step [" in page.inner_text("#tip")
    page.mouse.down()
    page.mouse.move(x - 100, y)
    page.mouse.up()
    moved = shown_cycles(page)
    assert moved[0] > first
    assert moved[1] - moved[0] == pytest.approx(last - first, abs=2)

    with page.expect_console_message():
        page.evaluate("addEventListener('wheel', () => console.log('wheel'))")
        page.mouse.wheel(0, -400)
    low, high = shown_cycles(page)
    assert moved[0] < low < high < moved[1]
    page.click("#reset")
    assert shown_cycles(page) == [0, result.cycles]


def test_the_users_text_stays_text(opened):
    page = opened(hostile())
    found = page.evaluate("[window.ran, document.scripts.length, document.images.length]")
    assert found == [None, 2, 0]
    assert page.inner_text("h1") == f"{MARKUP} on {MARKUP}"
    assert MARKUP in page.inner_text("#profile")
    assert "# </script><script>window.ran=1</script>" in page.inner_text("#profile")
    page.hover("#tracks", position={"x": 600, "y": 55})
    assert MARKUP in page.inner_text("#tip")


def test_a_copy_has_a_page_and_a_figure_with_no_roofline(opened):
    x, in_hbm = Shape((8, 128), np.float32), tl.BlockSpec(memory_space=tl.HBM)
    copy = tl.kernel(lambda a, b: tl.sync_copy(a, b), x, in_specs=[in_hbm], out_specs=in_hbm)
    result = tpusim.run(copy, x)
    assert "no arithmetic" in opened(result).inner_text("#roofline")
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_million_grid_steps_give_a_small_page(opened, tmp_path):
    x = Shape((12800, 12800), bfloat16)
    result = tpusim.run(partial(kernels.matmul, bm=128, bk=128, bn=128), x, x)
    assert result.kernels[0].grid == (100, 100, 100)
    assert "averaged over bins" in opened(result).inner_text("#timeline")
    assert (tmp_path / "r.html").stat().st_size < 5e6


def test_the_notebook_card_has_the_figures_and_no_markup_of_the_users():
    result = hostile()
    card = result._repr_html_()
    assert f"{result.cycles:,} cycles" in card
    assert "Energy (estimate)" in card
    assert "&lt;/script&gt;" in card
    assert "<script" not in card


def test_the_figure_draws_and_takes_no_name_for_a_formula():
    figure = hostile().plot()
    assert figure.get_suptitle().startswith(f"{MARKUP} on ")
    titles = [axes.get_title("left").partition(":")[0] for axes in figure.axes]
    assert titles == ["Timeline", "Where the cycles went", "Roofline", "Energy (estimate)"]
    assert figure._repr_png_().startswith(b"\x89PNG")
