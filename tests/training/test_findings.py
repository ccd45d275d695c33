import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import mskmri
from mskmri.cli import main
from mskmri.config.workflows import open_workflow
from mskmri.datasets.findings import classes_in
from mskmri.datasets.splits import stratified_split
from mskmri.model.trained import Model
from mskmri.training.findings import FindingsLoss, as_tensor
from tests.helpers import KNEE, SHOULDER, evaluate, infer, read_rows, refusal, train, write_arrays, write_rows
from tests.training.test_run import fail_at, weights  # noqa: F401
from tests.training.test_step import one_step, trainer_for

FINDINGS = "Tear,Grade=none|small|large,Noise"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Noise is unrelated to the pixels. A fifth of the labels are unknown."""
    grades = [0, 1, 2, 0] * 20
    folder = write_arrays(tmp_path_factory.mktemp("findings"), grades, ["train"] * 36 + ["val"] * 28 + ["test"] * 16)
    rows = read_rows(folder / "labels.csv")
    for i, row in enumerate(rows):
        row |= {"Tear": int(grades[i] > 0), "Grade": ["none", "small", "large"][grades[i]], "Noise": i // 4 % 2}
        row |= {["Tear", "Grade", "Noise"][i % 3]: "?" if i % 2 else ""} if i % 5 == 0 else {}
        del row["label"]
    write_rows(folder / "labels.csv", rows)
    return folder


@pytest.fixture(scope="module")
def several(data, tmp_path_factory):
    return train(KNEE, data, tmp_path_factory.mktemp("several"), findings=FINDINGS, epochs=8, accept=None)


def test_the_loss_is_that_of_the_known_labels_with_soft_ones_weighed():
    scores, loss = torch.randn(3, 1, 5), FindingsLoss(torch.nn.CrossEntropyLoss(), [2, 3], torch.device("cpu"))
    first = F.cross_entropy(scores[:2, 0, :2], torch.tensor([[0, 1], [0.7, 0.3]]), reduction="sum")
    second = F.cross_entropy(scores[1:, 0, 2:], torch.tensor([2, 0]), reduction="sum")
    assert loss(scores, as_tensor([[1, None], [0.3, 2], [None, 0]])).item() == pytest.approx(
        (first + second).item() / 6
    )


@pytest.mark.parametrize("bundle", [KNEE, SHOULDER], ids=["knee", "shoulder"])
def test_a_blank_label_gives_no_gradient(bundle, data):
    still = {"optimizer": "$torch.optim.SGD(@network.parameters(), 0)", "augmentation": "null"}
    trainer, network = trainer_for(bundle, data, findings=FINDINGS, **still)
    one_step(trainer, [trainer.data_loader.dataset[1] | {"labels": [1, None, 0]}])
    moved = [any(parameter.grad.any() for parameter in head.parameters()) for head in network.head.heads]
    assert moved == [True, False, True]


def test_one_named_finding_gives_the_plain_result(knee, binary_data, tmp_path):
    rows = [row | {"image": binary_data / row["image"]} for row in read_rows(binary_data / "labels.csv")]
    write_rows(tmp_path / "labels.csv", [{"ACL" if key == "label" else key: v for key, v in r.items()} for r in rows])
    named = train(KNEE, tmp_path, tmp_path / "bundle", findings="ACL=intact|torn", epochs=6)
    torch.testing.assert_close(weights(named), weights(knee), rtol=0, atol=0)


def test_each_finding_has_its_own_figures(several, data, tmp_path):
    rows = evaluate(several, data, tmp_path, report=True)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    known = [row for row in rows if row["label_Tear"]]
    expected = roc_auc_score([row["label_Tear"] == "yes" for row in known], [float(row["p_Tear_yes"]) for row in known])
    assert metrics["findings"]["Tear"]["auc"] == pytest.approx(expected) and expected > 0.9
    assert metrics["findings"]["Tear"]["n_exams"] == len(known) < metrics["n_exams"] == 16
    assert metrics["auc"] == pytest.approx(np.mean([own["auc"] for own in metrics["findings"].values()]))
    assert sum(float(rows[0][f"p_Grade_{name}"]) for name in ("none", "small", "large")) == pytest.approx(1)
    assert all(
        f'href="{path.parent.name}/' in (tmp_path / "report.html").read_text() for path in tmp_path.glob("*/*.html")
    )
    assert len(list(tmp_path.glob("*/report.html"))) == 3


def test_an_unproven_finding_gets_no_answer_while_the_others_do(several, data, tmp_path):
    assert [finding.is_proven for finding in Model.in_bundle(several).findings] == [True, True, False]
    (row,) = infer(several, data / "0078.npy", tmp_path, accept="")
    assert (row["prediction_Tear"], row["prediction_Noise"], row["p_Noise_yes"]) == ("yes", "", "")
    result = mskmri.load(several).predict(data / "0078.npy")
    assert result["Tear"].prediction == "yes" and "Noise is unproven" in result.notes[0]
    assert "several findings" in refusal(lambda: result.prediction) and "no answer" in refusal(lambda: result["Noise"])


def test_starting_weights_for_findings_in_another_order_are_refused(several, data, tmp_path):
    swapped = "Noise,Grade=none|small|large,Tear"
    assert "in that order" in refusal(train, KNEE, data, tmp_path, start_from=several, findings=swapped)


def test_one_findings_threshold_changes_alone(several, data, tmp_path):
    bundle = train(KNEE, data, tmp_path, start_from=several, backbone=None, learning_rate=None)
    before = [finding.decision for finding in Model.in_bundle(bundle).findings]
    assert main(["threshold", str(bundle), "--operating_point", "sensitivity", "--finding", "tear"]) == 0
    after = [finding.decision for finding in Model.in_bundle(bundle).findings]
    assert after[0].rule == "sensitivity of 0.9" and after[1:] == before[1:]


@pytest.mark.parametrize(
    ("findings", "said"),
    [("Tear,Absent", "no column Absent"), ("Tear,split", "Give its classes in order"), ("Tear,tear", "twice")],
)
def test_a_wrong_finding_is_named(data, findings, said):
    assert said in refusal(open_workflow, KNEE, "train", dataset_dir=data, findings=findings)


@pytest.mark.parametrize("bundle", [KNEE, SHOULDER], ids=["knee", "shoulder"])
def test_no_default_swaps_medial_and_lateral(bundle, data):
    job = open_workflow(bundle, "train", dataset_dir=data, findings=FINDINGS).parser.get_parsed_content("job")
    image = torch.zeros(1, 2, 32, 32)
    image[0, 0, :, :10] = 1
    for seed in range(20):
        changed = job.augmentation(image, seed)[0]
        assert changed[0, :, :16].sum() > changed[0, :, 16:].sum() and changed[0].sum() > changed[1].sum()


@given(st.integers(0, 1000))
def test_rare_findings_are_in_every_part(seed):
    random = np.random.default_rng(seed)
    labels = np.zeros((90, 4), dtype=int)
    for finding in range(4):
        labels[2 * random.choice(45, 4 + finding, replace=False), finding] = 1
    classes, patients = [list(enumerate(row)) for row in labels.tolist()], np.arange(90) // 2
    parts = np.array(stratified_split(classes, patients.tolist(), {"a": 0.7, "b": 0.15, "c": 0.15}, seed))
    assert (parts[::2] == parts[1::2]).all() and all(labels[parts == part].any(axis=0).all() for part in "abc")


def test_the_fields_recipe_resumes_exactly_and_keeps_the_average(studies, tmp_path, fail_at):  # noqa: F811
    def interrupt(_):
        raise KeyboardInterrupt

    def run(name, **options):
        options |= {"backbone": "test_convnext", "image_size": 64, "findings": "ACL,Cyst", "epochs": 2, "batch_size": 8}
        return train(KNEE, studies, tmp_path / name, "whole_study", "convnext", series_dropout=0.5, **options)

    whole = run("whole")
    fail_at(5, interrupt)
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    run("broken", resume=True)
    first, second = (torch.load(max(tmp_path.glob(f"{name}/runs/*/last.pt"))) for name in ("whole", "broken"))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not torch.equal(first["weights"]["head.own.weight"], first["unaveraged"][-5])
    tuned = Model.in_bundle(train(KNEE, studies, tmp_path / "tuned", start_from=whole, backbone=None, image_size=None))
    assert tuned.description.preprocessing == Model.in_bundle(whole).description.preprocessing
    assert main(["export", str(whole), "--int8", "--dataset_dir", str(studies), "--max_auc_loss", "1"]) == 0


def test_compare_has_a_table_for_each_finding_and_an_ensemble(data, tmp_path):
    tiny = "--backbone test_resnet --pretrained false --image_size 32 --epochs 1 --folds 2 --ensemble"
    words = ["--bundle", str(KNEE), "--rows", "default", "--findings", FINDINGS, "-o", str(tmp_path), *tiny.split()]
    assert main(["compare", str(data), *words]) == 0
    assert len(list(tmp_path.glob("*/comparison.csv"))) == 3
    paths = [tmp_path / "ensembles/default", *tmp_path.glob("runs/default/fold*")]
    together, *each = (mskmri.load(p, accept="all").predict(data / "0079.npy").row["p_Grade_small"] for p in paths)
    assert together == pytest.approx(np.mean(each), abs=1e-5)


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        ("1,0,0.3,?,Yes,1e+00", "no,yes"),
        ("full,normal,partial,", "normal,partial,full"),
        ("abnormal,normal", "normal,abnormal"),
        ("10,2,0", "0,2,10"),
        ("Torn", "intact,torn"),
        ("normal,partial,normal.", None),
        ("left,right", None),
    ],
)
def test_a_columns_classes_are_taken_only_where_they_are_plain(cells, classes):
    arguments = "Cuff", cells.split(","), ["intact", "torn"], None
    if classes:
        assert classes_in(*arguments) == classes.split(",")
    else:
        assert "Give its classes in order" in refusal(classes_in, *arguments)
