import shutil

import numpy as np
import pytest

from tests.helpers import evaluate, infer, read_rows, write_arrays, write_rows

MARKUP = '<img src=x onerror="document.title=1">&<b>.npy'


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.mark.parametrize("workflow", [evaluate, infer])
def test_the_viewer_works_in_a_browser(browser, knee, tmp_path, workflow):
    data = write_arrays(tmp_path / "data", [0, 1] * 3, seed=4)
    rows = read_rows(data / "labels.csv")
    np.save(data / MARKUP, np.load(data / "0001.npy")[:, ::-1])
    write_rows(data / "labels.csv", [*rows, rows[1] | {"image": MARKUP, "label": 0, "patient_id": "x"}])
    workflow(knee, data, tmp_path / "out", **({"report": True} if workflow is evaluate else {"explain": True}))
    alone = shutil.copy(tmp_path / "out/report.html", tmp_path / "alone.html")

    page, complaints, requests = browser.new_page(), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(alone.as_uri())
    viewer = page.locator(".viewer", has_text=MARKUP)
    assert viewer.locator("h3").inner_text() == MARKUP and page.title() != "1"
    viewer.locator("input[type=range]").fill("0")
    first = viewer.locator(".slice").get_attribute("src")
    viewer.locator(".stage").dispatch_event("wheel", {"deltaY": 100})
    assert viewer.locator("output").inner_text() == "Slice 2 of 4"
    assert viewer.locator(".slice").get_attribute("src") != first and viewer.locator(".heat").is_visible()
    viewer.get_by_label("Heatmap", exact=True).and_(page.locator("input")).uncheck()
    assert not viewer.locator(".heat").is_visible()
    page.wait_for_load_state()
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert not complaints and [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
    if workflow is evaluate:
        assert len(list(tmp_path.glob("out/figures/*.pdf"))) == page.locator("figure").count() == 6
