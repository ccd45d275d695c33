import json
import re
import shutil

import monai
import numpy as np
import pytest
import torch

import mskmri
from tests.helpers import ROOT, infer, oblique_study, refusal, stack, write_series


@pytest.mark.parametrize("file", ["", "models/model.ts", "models/model.onnx"])
def test_python_gives_the_command_lines_row(bundle, file, tmp_path):
    study = oblique_study(tmp_path / "study", mskmri.open_model(bundle).plane)
    (expected,) = infer(bundle, study, tmp_path / "out")
    path = shutil.copy(bundle / file, tmp_path) if file else bundle
    row = mskmri.load(path, accept="all").predict(study).row
    assert list(row) == list(expected)
    for key, value in row.items():
        assert value == (pytest.approx(float(expected[key]), abs=1e-4) if key.startswith("p_") else expected[key])


def test_a_refused_exam_has_no_answer(knee, tmp_path):
    result = mskmri.load(knee).predict(write_series(tmp_path, BodyPartExamined="BRAIN"))
    assert result.is_refused and result.row["p_torn"] is None and "brain" in result.notes[0]
    assert "--accept body_part" in refusal(lambda: result.probabilities)


def test_both_sides_need_a_choice(knee, tmp_path):
    for number, side in enumerate("RL"):
        write_series(tmp_path, stack(number), Laterality=side, origin=(160 * number - 80, 0, 0))
    model = mskmri.load(knee, accept="all")
    assert "both sides" in refusal(model.predict, tmp_path)
    left, right = model.predict_all(tmp_path)
    assert model.predict(tmp_path, side="left").probabilities == left.probabilities != right.probabilities


def test_a_notebook_shows_the_slices_and_names_stay_text(knee, tmp_path):
    write_series(tmp_path, SeriesDescription='PD "><script>x')
    page = mskmri.load(knee, accept="all").predict(tmp_path, explain=True)._repr_html_()
    assert page.count("data:image/jpeg") == 5 and "<script" not in page and "&lt;script&gt;x" not in page


def test_a_change_to_inference_json_holds_in_python(own_knee, binary_data):
    config = json.loads((path := own_knee / "configs/inference.json").read_text())
    path.write_text(json.dumps(config | {"inferer": "$lambda image, network: 0 * network(image)"}))
    assert mskmri.load(own_knee).predict(binary_data / "0001.npy").probabilities == {"intact": 0.5, "torn": 0.5}


def test_the_bare_network_raises_on_a_raw_exam(knee, binary_data):
    network = monai.bundle.load(knee.name, bundle_dir=knee.parent, source=None)
    exam = mskmri.read_exam(binary_data / "0001.npy")[None]
    for net, raw in (
        (network, exam),
        (network, exam / 255),
        (torch.jit.load(knee / "models/model.ts"), exam.as_tensor()),
    ):
        with pytest.raises((ValueError, torch.jit.Error), match=r"mskmri\.load"):
            net(raw)


def test_the_examples_of_the_python_page(knee, binary_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "knee").symlink_to(knee)
    write_series(tmp_path / "exams/0001", np.load(binary_data / "0001.npy").astype(np.uint16))
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)), names)
    assert names["logits"].softmax(1)[0, 1].item() == pytest.approx(names["rows"][0]["p_torn"], abs=1e-4)
