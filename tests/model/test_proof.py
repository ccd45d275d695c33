import json

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from mskmri.model.decision import OperatingPoint
from mskmri.model.proof import LEVEL, p_against_chance
from mskmri.model.trained import Model
from mskmri.model.verdicts import verdicts
from tests.helpers import KNEE, evaluate, infer, read_rows, refusal, train, write_arrays, write_rows


def logits_of(scores):
    return np.stack([np.zeros_like(scores), scores], axis=-1)


@pytest.mark.parametrize("gain", [0.3, 1, 2])
def test_one_epoch_gives_the_mann_whitney_p(gain):
    labels = np.arange(20) % 2
    scores = np.random.default_rng(1).normal(size=20) + gain * labels
    exact = mannwhitneyu(scores[labels == 1], scores[labels == 0], alternative="greater", method="exact").pvalue
    assert p_against_chance(logits_of(scores[None]), labels, range(20)) == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_best_of_many_epochs_of_noise_on_repeated_patients_is_rarely_proven(classes):
    random, patients, proven = np.random.default_rng(0), np.repeat(np.arange(12), 4), []
    labels = patients % classes
    for _ in range(100):
        logits = random.normal(size=(20, 12, classes))[:, patients]
        best = np.argmax([epoch[np.arange(48), labels].mean() - epoch.mean() for epoch in logits])
        proven.append(p_against_chance(np.roll(logits, -best, axis=0), labels, patients) <= LEVEL)
    assert np.mean(proven) <= 0.06


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    data = write_arrays(tmp_path_factory.mktemp("noise"), [0] * 12, seed=4)
    write_rows(data / "labels.csv", [row | {"label": i % 2} for i, row in enumerate(read_rows(data / "labels.csv"))])
    return data


def test_an_unproven_model_is_evaluated_and_scores_nothing_else(noise, tmp_path):
    bundle = train(KNEE, noise, tmp_path / "bundle", epochs=4, accept=None)
    said = verdicts(Model.in_bundle(bundle))
    assert "UNPROVEN" in said and "AUC" not in said
    assert "--accept unproven" in refusal(infer, bundle, noise, tmp_path / "out", accept="unfamiliar")
    assert not (tmp_path / "out").exists()
    assert all("unproven" in row["message"] for row in infer(bundle, noise, tmp_path / "out"))
    assert {row["status"] for row in evaluate(bundle, noise, tmp_path / "eval", accept="unfamiliar")} == {"ok"}
    assert json.loads((tmp_path / "eval/metrics.json").read_text())["proven"] is False


def test_an_unproven_model_replaces_no_model(own_knee, knee, noise):
    assert "is unchanged" in refusal(train, KNEE, noise, own_knee, accept=None)
    assert Model.in_bundle(own_knee).identity == Model.in_bundle(knee).identity
    assert (own_knee / "models/model.onnx").exists()
    (aside,) = own_knee.glob("runs/*/bundle")
    train(KNEE, noise, own_knee, resume=True, accept="unproven")
    assert Model.in_bundle(own_knee).identity == Model.in_bundle(aside).identity


def test_the_verdict_counts_what_the_threshold_finds(knee, binary_data, tmp_path):
    rows = evaluate(knee, binary_data, tmp_path, split="val")
    found, cleared = (sum(row["label"] == row["prediction"] == name for row in rows) for name in ("torn", "intact"))
    said = verdicts(Model.in_bundle(knee))
    assert f"sensitivity {found / 8:.2f} ({found} of 8), specificity {cleared / 8:.2f} ({cleared} of 8)" in said


@pytest.mark.parametrize("shares", [(0.97, 0.03), (0.67, 0.03, 0.3)])
def test_the_default_threshold_finds_a_rare_class(shares):
    """Probabilities by Bayes' rule, for Gaussian classes."""
    random, centres = np.random.default_rng(0), np.eye(len(shares))

    def sample(count):
        labels = random.choice(len(shares), count, p=shares)
        odds = shares * np.exp(random.normal(centres[labels]) @ centres)
        return odds / odds.sum(axis=1, keepdims=True), labels

    validation, (probabilities, labels), classes = sample(600), sample(20_000), list("abc"[: len(shares)])
    called = OperatingPoint(classes).fit(*validation)(probabilities)
    assert min((called[labels == k] == k).mean() for k in range(len(shares))) > 0.55
    assert (OperatingPoint(classes, "accuracy").fit(*validation)(probabilities)[labels == 1] == 1).mean() < 0.2


@pytest.mark.parametrize(("p", "is_proven"), [(0.02, False), (0.008, True)])
def test_one_lucky_finding_of_three_proves_no_model(reader, p, is_proven):
    model = Model.in_bundle(reader)
    for finding, own in zip(model.findings, (p, 0.5, 0.5), strict=True):
        finding.validation.p_against_chance = own
    assert model.is_proven == is_proven != ("all the same" in verdicts(model))
