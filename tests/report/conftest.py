"""A real Chromium, for the tests of the page."""

import os
import shutil

import pytest

OFFLINE = ("background-networking", "component-update", "sync", "quic")
SCREEN = {"width": 1300, "height": 900}


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("TPUSIM_CHROMIUM") or shutil.which("chromium")
    if not path:
        pytest.skip("needs chromium on PATH, or its path in TPUSIM_CHROMIUM")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = [*(f"--disable-{feature}" for feature in OFFLINE), "--no-first-run"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def opened(browser, tmp_path):
    """Open a result's page, which must raise no error and ask for nothing but itself."""
    page, file, errors, requests = browser.new_page(viewport=SCREEN), tmp_path / "r.html", [], []
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))

    def show(result, window=None):
        result.save_html(file, window)
        page.goto(file.as_uri())
        return page

    yield show
    page.close()
    assert (errors, requests) == ([], [file.as_uri()])
