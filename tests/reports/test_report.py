import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.helpers import evaluate, infer, picture, read_rows, write_arrays, write_rows

MARKUP = '<img src=x onerror="document.title=1">&<b>.npy'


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
    expect(viewer.locator("output")).to_have_text("Slice 1 of 4")
    pictures = {picture(viewer)}
    viewer.locator(".stage").dispatch_event("wheel", {"deltaY": 100})
    expect(viewer.locator("output")).to_have_text("Slice 2 of 4")
    viewer.get_by_label("Amplify").check()
    pictures.add(picture(viewer))
    viewer.get_by_label("Heatmap", exact=True).uncheck()
    assert len(pictures | {picture(viewer)}) == 3
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert not complaints and [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
    if workflow is evaluate:
        assert len(list(tmp_path.glob("out/figures/*.pdf"))) == page.locator("figure").count() == 6
