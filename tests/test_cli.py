import json
import re

import pytest

from mskmri import cli
from mskmri.cli import main
from mskmri.tools import demo
from mskmri.tools.wheels import requirements
from tests.helpers import KNEE, OVERLAYS, ROOT, SHOULDER, TINY, shell


def test_help_imports_nothing_heavy():
    done = shell("-X", "importtime", "-m", "mskmri", "--help")
    assert "compare" in done.stdout and not re.search(r"\b(torch|monai|numpy)\b", done.stderr)


def test_init_copies_the_overlays_and_overwrites_nothing(tmp_path, capsys):
    assert main(["init", "knee_acl_tslice", str(tmp_path)]) == 0
    assert {path.name for path in OVERLAYS.iterdir()} < {path.name for path in (tmp_path / "configs").iterdir()}
    (tmp_path / "configs/train.json").write_text("mine")
    assert main(["init", "knee_acl_tslice", str(tmp_path)]) == 1 and "already holds" in capsys.readouterr().err
    assert (tmp_path / "configs/train.json").read_text() == "mine"


@pytest.mark.parametrize(
    "words",
    [
        ["export", "absent"],
        ["export", str(KNEE)],
        ["check", "absent", "--bundle", "knee_acl_tslice"],
        ["check", ".", "--bundle", "absent"],
        ["compare", ".", "--bundle", "knee_acl_tslice", "--rows", "absent"],
        ["compare", ".", "--bundle", "knee_acl_tslice", "--set", "shoulder_systems"],
        ["threshold", str(KNEE), "--operating_point", "youden"],
    ],
)
def test_a_mistake_gets_one_message(words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 1 and capsys.readouterr().err.startswith("\nerror: ")


def test_the_demo_trains_and_reports_on_both_bundles(tmp_path, monkeypatch, capsys):
    tiny = {"image_size": 32, "epochs": 1, "pretrained": False}
    monkeypatch.setattr(demo, "COUNTS", {"knee": (14, 14), "shoulder": (3, 3, 3)})
    monkeypatch.setattr(
        demo, "SETTINGS", {"knee": TINY[KNEE] | tiny, "shoulder": TINY[SHOULDER] | tiny, "study": TINY[KNEE] | tiny}
    )
    assert main(["demo", str(tmp_path)]) == 0
    assert "workflow only" in capsys.readouterr().out
    assert json.loads((tmp_path / "shoulder_eval/metrics.json").read_text())["n_exams"] == 3
    assert "synthetic phantoms" in (tmp_path / "knee_eval/report.html").read_text()


def test_the_docs_links_lead_somewhere_and_name_every_overlay():
    pages = {path: path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
    for path, text in pages.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            assert (path.parent / target).exists(), (path.name, target)
            headings = re.findall(r"^#+ (.*)", pages.get(path.parent / target, text), re.MULTILINE)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                anchor
            )
    assert not [path.stem for path in OVERLAYS.iterdir() if f"`{path.stem}`" not in "".join(pages.values())]


def test_a_setting_may_come_before_the_folder():
    words = ["check", "--labels", "t.csv", "DATA", "--skip-unusable", "--bundle", "knee", "--augmentation#shift=0"]
    arguments = cli._parse(words)
    assert arguments.data.name == "DATA"
    assert arguments.overrides == {"labels": "t.csv", "skip_unusable": "true", "augmentation#shift": 0}


def test_an_extra_brings_only_what_this_platform_needs():
    assert len(requirements("xgboost")) == 1 and not set(requirements("xgboost")) & set(requirements())
