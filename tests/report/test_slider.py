"""The page's slider, in a real Chromium, against the stepped machine at the same cycles."""

import pickle
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tpusim
from tests.debugger.test_seek import QUICK, relay
from tests.report.test_page import MARKUP, hostile
from tpusim import Shape, kernels
from tpusim.report import page as page_module
from tpusim.report.style import PE_COLOURS

# What the page shows once the slider is at a cycle. A canvas is a string, with a digit for each PE.
SHOWN = """([cycle, colours]) => {
  const slider = document.getElementById("slider");
  slider.value = cycle;
  slider.dispatchEvent(new Event("input"));
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const parts = new Map(colours.flatMap((shades, at) => shades.map((x) => [parseInt(x.slice(1), 16), at + 1])));
  const pes = (canvas) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height), found = [];
    for (let i = 0; i < data.length; i += 4) found.push(parts.get(data[i] << 16 | data[i + 1] << 8 | data[i + 2]) ?? 0);
    return found.join("");
  };
  return all(document, ".core").map((core) => ({
    bundle: all(core, ".now > .line").flatMap((line) => all(line, ".instruction code").map(
      (x) => [x.textContent, line.querySelector(".place").textContent, line.querySelector("code").textContent])),
    stall: core.querySelector(".stall b")?.textContent,
    mxus: all(core, ".mxu").map((mxu) => [mxu.innerText, ...[".array", ".shadow", ".results"].map((x) => pes(mxu.querySelector(x)))]),
  }));
}"""  # noqa: E501
ROWS, WEIGHTS, SHADOW, RESULTS = range(1, 5)


def transposed(a, b):
    return a @ b.T


def twice(a, b):
    return kernels.matmul(kernels.matmul(a, b, bm=16, out_dtype="bf16"), b)


# The operands fill whole tiles and have no zeros, so a PE's weight is zero only if it has none.
CASES = {
    "two cores and two kernels": (twice, (32, 32), (32, 32), "bf16", "v4", dict(mxu_size=16)),
    "transposed weights": (transposed, (32, 64), (64, 64), "bf16", "v5e", dict(mxu_size=32)),
    "several rows a cycle": (kernels.matmul, (64, 64), (64, 64), "int8", "v6e", dict(mxu_size=32)),
    "128x128": (kernels.matmul, (64, 640), (640, 256), "bf16", "v5e", {}),
    "256x256": (kernels.matmul, (64, 512), (512, 512), "bf16", "v6e", {}),
}
SLOW = list(CASES)[1:]


def shown_at(page, cycle):
    return page.evaluate(SHOWN, [cycle, list(PE_COLOURS.values())])


def assert_mxu_agrees(shown, debugger):
    text, *pictures = shown
    unit, inside, to_pop = (
        int(re.search(x, text)[1]) for x in (r"MXU (\d+)", r"(\d+) inside", r"(\S+) to pop")
    )
    mxu, machine = debugger.mxu[unit], debugger._machine
    side, passing = len(mxu.weights), mxu.valid.any(axis=0)
    array, shadow, results = (
        (np.frombuffer(x.encode(), "u1") - ord("0")).reshape(-1, side) for x in pictures
    )
    np.testing.assert_array_equal(array, np.where(passing, ROWS, (mxu.weights != 0) * WEIGHTS))
    np.testing.assert_array_equal(shadow, (mxu.shadow != 0) * SHADOW)
    np.testing.assert_array_equal(results, passing[-1:] * RESULTS)
    port = machine.mxus.ports[debugger.core * len(debugger.mxu) + unit]
    assert (inside, to_pop) == (
        port["entered"] - port["emerged"],
        port["emerged"] - port["released"],
    )
    assert ("loading" in text) >= (debugger.cycle < port["weights_free"])
    return {*array.flat, *shadow.flat, *results.flat}


@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in CASES]
)
def test_the_page_shows_the_stepped_machine(case, opened):
    program, left, right, dtype, chip, figures = CASES[case]
    chip, args = tpusim.chip(chip, **QUICK, **figures), (Shape(left, dtype), Shape(right, dtype))
    result = tpusim.run(program, *args, chip=chip)
    debugger = tpusim.debug(program, *(np.ones(x.shape, x.dtype) for x in args), chip=chip)
    # The window starts while rows are in the array, so it needs what was issued before it.
    debugger.run_until(lambda d: d.mxu[0].valid[0, -1, 0])
    cycles = range(debugger.cycle, result.cycles)
    page, seen = opened(result, (cycles.start, cycles.stop)), set()
    for cycle in cycles[:: len(cycles) // 45 | 1]:
        debugger.step(cycle - debugger.cycle)
        for debugger.core, core in enumerate(shown_at(page, cycle)):
            bundle = [[x.text, f"{Path(x.file).name}:{x.line}", x.code] for x in debugger.bundle]
            assert sorted(core["bundle"]) == sorted(bundle)
            assert bool(core["stall"]) == bool(debugger.stall)
            if debugger.stall:
                assert core["stall"].replace(",", "").endswith(f" {debugger.stall.split()[-1]}.")
            busy = {
                f"MXU {n}" for n, x in enumerate(debugger.mxu) if x.valid.any() or x.shadow.any()
            }
            assert busy <= {text.splitlines()[0] for text, *_ in core["mxus"]}
            for mxu in core["mxus"] if debugger.mxu else ():
                seen |= assert_mxu_agrees(mxu, debugger)
    assert seen == {0, ROWS, WEIGHTS, SHADOW, RESULTS}


def test_keys_buttons_and_play(opened):
    x = Shape((64, 256), "bf16")
    page = opened(pickle.loads(pickle.dumps(tpusim.run(transposed, x, x))), (0, 1500))

    def now():
        assert page.input_value("#cycle") == page.input_value("#slider")
        return int(page.input_value("#slider"))

    assert now() == 0
    page.focus("#slider")
    for key, cycle in (("ArrowLeft", 0), ("ArrowRight", 1), ("End", 1499), ("ArrowLeft", 1498)):
        page.keyboard.press(key)
        assert now() == cycle
    page.click("#next-stall")
    stalled = now()
    assert "Cycle 1 of" in page.inner_text(".stall")
    assert "of latency" in page.inner_text(".stall")
    assert "HBM to VMEM" in page.inner_text(".copy.awaited")
    until = int(re.search(r"until cycle (\d+)", page.inner_text(".stall").replace(",", ""))[1])
    page.keyboard.press("Shift+ArrowRight")
    assert now() == until > stalled
    assert "dma.wait" in page.inner_text(".listing .current")

    page.fill("#cycle", "1490")
    page.keyboard.press("Enter")
    page.click("#play")
    page.wait_for_selector("#play:text('Play')")
    assert now() == 1499
    page.click("#zoom-in")
    assert re.fullmatch(r"--window [1-9]\d*:\d+", page.inner_text("#window-of-view"))


@pytest.mark.slow
def test_a_wait_for_another_core_with_no_mxu_at_work(opened):
    page = opened(tpusim.run(relay, Shape((64, 256), "f32"), chip="v4"), (500, 600))
    assert "the semaphore ready" in page.locator(".core").nth(1).inner_text()
    assert "No MXU works" in page.inner_text("#cycles")


@pytest.mark.slow
def test_the_users_text_stays_text(opened):
    page = opened(hostile())
    for _ in range(12):
        page.click("#next-bundle")
    assert MARKUP in page.inner_text(".where")
    assert "# </script><script>window.ran=1</script>" in page.inner_text(".now")
    assert page.evaluate("[window.ran, document.images.length]") == [None, 0]


def test_a_page_gives_up_its_slices_and_then_its_window_to_stay_small(tmp_path, monkeypatch):
    x, file = Shape((512, 512), "bf16"), tmp_path / "r.html"
    save = partial(tpusim.run(kernels.softmax, x).save_html, file, (0, 2000))
    save()
    monkeypatch.setattr(page_module, "MAX_BYTES", file.stat().st_size)
    save()
    assert "averaged over bins" in file.read_text("utf-8")
    monkeypatch.setattr(page_module, "MAX_BYTES", file.stat().st_size)
    with pytest.raises(tpusim.Error, match="try 0:1000"):
        save()
