import numpy as np
from playwright.sync_api import expect

from mskmri.cli import main
from mskmri.model.trained import Model
from tests.apps.label.client import needs_label, ours
from tests.helpers import KNEE, picture, read_rows, train, write_series

pytestmark = needs_label
MARKUP = '<img src=x onerror="document.title=1">'
SMALL = ["--backbone", "test_resnet", "--pretrained", "false", "--image_size", "32", "--learning_rate", "2e-4"]


def write_study(folder, number):
    """Odd ones are torn. The top left corner of the sagittal picture, which is anterior and superior, is bright."""
    pixels = np.random.default_rng(number).integers(0, 90, (5, 32, 32)).astype(np.uint16)
    pixels[:, :6, :6] = 255
    pixels[2, 12:20, 12:20] += np.uint16(160 * (number % 2))
    tags = {"StudyInstanceUID": f"1.2.{number}", "PatientID": f"p{number}"}
    write_series(folder, pixels, SeriesNumber=2, SeriesDescription="SAG PD FS", **tags)
    write_series(folder, pixels[:3], "coronal", SeriesNumber=3, SeriesDescription=f"COR T1 {MARKUP}", **tags)


def brightness(viewer, x, y):
    script = """(canvas, [x, y]) => canvas.getContext("2d").getImageData(
        canvas.width / 2 + x * Math.min(canvas.width, canvas.height), canvas.height / 2 + y * Math.min(canvas.width, canvas.height), 1, 1).data[0]"""  # noqa: E501
    picture(viewer)
    return viewer.locator("canvas").evaluate(script, [x, y])


def test_from_an_unlabelled_folder_to_a_trained_model(browser, tmp_path):
    names = [f"{number}{MARKUP * (number == 3)}" for number in range(10)]
    for number, name in enumerate(names):
        write_study(tmp_path / "studies" / name, number)
    assert main(["init", "knee_acl_tslice", str(tmp_path / "knee")]) == 0
    page, requests, errors = browser.new_page(viewport={"width": 1400, "height": 850}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    viewer, press = page.locator(".viewer"), page.keyboard.press
    with ours(tmp_path, tmp_path / "studies", tmp_path / "knee", *SMALL, "--accept", "all") as client:
        page.goto(client.url)
        expect(viewer.locator("output")).to_have_text("Slice 3 of 5")
        assert viewer.locator(".letter").all_inner_texts() == ["S", "P", "I", "A"]
        assert brightness(viewer, -0.45, -0.45) == 255 > 130 > brightness(viewer, 0.45, -0.45)
        pictures = {picture(viewer)}
        for action in (
            lambda: press("ArrowDown"),
            lambda: press("+"),
            lambda: viewer.locator(".stage").drag_to(viewer.locator("output")),
        ):
            action()
            pictures.add(picture(viewer))
        assert len(pictures) == 4
        press("ArrowRight")
        expect(viewer.locator("output")).to_have_text("Slice 2 of 3")
        assert viewer.locator(".letter").all_inner_texts() == ["S", "L", "I", "R"]
        expect(page.locator("#series button").nth(1)).to_contain_text(MARKUP)

        press("1")
        expect(page.locator("#message")).to_contain_text("Give your name")
        page.get_by_label("Reader").fill("=AB")
        press("Enter")
        for done in range(10):
            page.wait_for_function("() => current.isReady")
            press("12"[int(page.locator("#exam").inner_text()[0]) % 2])
            expect(page.locator("#count")).to_have_text(f"{done + 1} of 10 exams labelled")
            page.wait_for_function("() => current.isReady && (!isDone(current.id) || !$('message').hidden)")
        page.locator("#worklist button").first.click()
        page.wait_for_function("() => current.isReady && current.id === '0'")
        press("u")
        expect(page.locator("#worklist button").first).to_contain_text("unsure")
        assert not any("/infer/" in url for url in requests) and not page.locator("#opinion").inner_text()

        page.get_by_label("epochs").fill("3")
        page.get_by_role("button", name="Train").click()
        expect(page.locator("#training")).to_contain_text("has taken its place", timeout=120_000)
        page.get_by_role("button", name=names[3]).first.click()
        page.wait_for_function("() => current.isReady && current.id[0] === '3'")
        before = picture(viewer)
        press("m")
        expect(page.locator("#opinion")).to_contain_text("ACL tear: ", timeout=60_000)
        page.get_by_label("Amplify").check()
        assert picture(viewer) != before
        for number in (0, 3):  # away, and back to the exam whose answer was shown
            page.locator("#worklist button").nth(number).click()
            page.wait_for_function(f"() => current.isReady && current.id[0] === '{number}'")
        press("2")
        page.wait_for_function("() => exams[current.id].labels.final.info.history.at(-1).saw_model")
        with page.expect_download() as download:
            page.get_by_role("link", name="Export the labels").click()
        download.value.save_as(table := tmp_path / "export/labels.csv")

    assert not errors and page.title() == "Review" and all(url.startswith((client.url, "data:")) for url in requests)
    assert len(Model.in_bundle(tmp_path / "knee").split) == 9
    rows = read_rows(table)
    assert [row["label"] for row in rows] == ["torn", "intact"] * 4 + ["torn"] and rows[2]["image"].endswith(MARKUP)
    assert {row["reader"] for row in rows} == {"'=AB"} and all(row["labelled_at"] for row in rows)
    assert len(Model.in_bundle(train(KNEE, table, tmp_path / "again")).split) == 9
