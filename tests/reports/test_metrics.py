import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk

from mskmri.reports.metrics import Outcomes, paired_test, summarise


def outcomes_of(labels, probabilities, predicted=None, patients=None):
    labels, classes = np.asarray(labels), list("abcd"[: probabilities.shape[1]])
    predicted = probabilities.argmax(axis=1) if predicted is None else np.asarray(predicted)
    return Outcomes(classes, labels, predicted, probabilities, np.arange(len(labels)) if patients is None else patients)


def binary(labels, scores, **options):
    p = 1 / (1 + np.exp(-scores))
    return outcomes_of(labels, np.column_stack([1 - p, p]), **options)


@pytest.mark.parametrize(
    ("tn", "tp", "published"),
    [
        (52, 43, (0.7917, 0.7899, 0.7921, 0.7879, 0.7905)),
        (61, 42, (0.8583, 0.8646, 0.8510, 0.9242, 0.8547)),
        (61, 46, (0.8917, 0.8930, 0.8880, 0.9242, 0.8899)),
    ],
)
def test_the_knee_papers_rows(tn, tp, published):
    called = np.repeat([0, 1, 1, 0], [tn, 66 - tn, tp, 54 - tp])
    summary = summarise(binary(np.repeat([0, 1], [66, 54]), called - 0.5), count=0)
    found = [summary[key] for key in ("accuracy", "precision_macro", "recall_macro", "specificity", "f1_macro")]
    assert found == pytest.approx(published, abs=6e-5)


def test_the_shoulder_papers_f1_is_the_weighted_one():
    confusion = np.array([[308, 7, 10], [9, 16, 6], [10, 3, 119]])  # the paper's diagonal and row sums
    labels, predicted = (np.repeat(index.ravel(), confusion.ravel()) for index in np.indices((3, 3)))
    summary = summarise(outcomes_of(labels, np.eye(3)[predicted]), count=0)
    assert summary["f1_macro"] < 0.87 and round(summary["f1_weighted"], 2) == round(summary["accuracy"], 2) == 0.91


@given(st.integers(0, 999), st.integers(2, 4))
def test_every_metric_equals_scikit_learns(seed, classes):
    random = np.random.default_rng(seed)
    y = np.concatenate([np.arange(classes), random.integers(0, classes, 40)])
    counts = random.integers(1, 5, (len(y), classes)) + 2 * np.eye(classes)[y]  # with ties
    p = counts / counts.sum(axis=1, keepdims=True)
    called, truth = p.argmax(axis=1), np.eye(classes)[y]
    expected = {"accuracy": sk.accuracy_score(y, called), "log_loss": sk.log_loss(y, p)}
    expected["brier_score"] = sk.brier_score_loss(y, p[:, 1]) if classes == 2 else ((p - truth) ** 2).sum(axis=1).mean()
    for mean in ("macro", "weighted"):
        values = sk.precision_recall_fscore_support(y, called, average=mean, zero_division=0)
        expected |= dict(zip((f"precision_{mean}", f"recall_{mean}", f"f1_{mean}"), values, strict=False))
        expected[f"auc_{mean}"] = sk.roc_auc_score(truth, p, average=mean)
        expected[f"average_precision_{mean}"] = sk.average_precision_score(truth, p, average=mean)
    expected["auc"] = sk.roc_auc_score(y, p[:, 1]) if classes == 2 else sk.roc_auc_score(y, p, multi_class="ovr")
    summary = summarise(outcomes_of(y, p), count=0)
    if classes > 2:
        expected |= {f"kappa_{w}": sk.cohen_kappa_score(y, called, weights=w) for w in ("linear", "quadratic")}
        assert summary["any_tear"]["auc"] == pytest.approx(sk.roc_auc_score(y > 0, 1 - p[:, 0]))
        assert summary["any_tear"]["recall"] == pytest.approx(sk.recall_score(y > 0, called > 0))
    assert {key: summary[key] for key in expected} == pytest.approx(expected)
    assert summary["confusion_matrix"] == sk.confusion_matrix(y, called).tolist()


def test_calibration_error_by_hand():
    p = np.array([0.15, 0.15, 0.85, 0.85])
    summary = summarise(outcomes_of([0, 1, 1, 1], np.column_stack([1 - p, p])), count=0)
    assert summary["calibration_error"] == pytest.approx((0.35 + 0.15) / 2)


def test_intervals_cover_the_truth_when_patients_have_several_exams():
    """Scores are N(label, 1), four fifths of whose variance is the patient's own."""
    random, covered = np.random.default_rng(0), []
    truth = {"auc": stats.norm.cdf(2**-0.5), "accuracy": stats.norm.cdf(0.5)}
    for _ in range(300):
        patients = np.repeat(np.arange(80), 2)
        labels = random.integers(0, 2, 80)[patients]
        scores = labels - 0.5 + 0.8**0.5 * random.normal(size=80)[patients] + 0.2**0.5 * random.normal(size=160)
        intervals = summarise(binary(labels, scores, patients=patients), count=400)["intervals"]
        covered.append([intervals[key][0] <= value <= intervals[key][1] for key, value in truth.items()])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.03)


def test_an_absent_class_is_undefined_with_its_reason():
    summary = summarise(outcomes_of([0, 0, 2, 2], np.eye(3)[[0, 1, 2, 2]] * 0.7 + 0.1))
    assert summary["auc"] is summary["f1_macro"] is summary["per_class"]["b"]["recall"] is None
    assert "no exam is of the class b" in summary["undefined"]["auc"]
    assert summary["accuracy"] == 0.75 and summary["per_class"]["c"]["auc"] == 1
    assert summary["intervals"]["per_class"]["c"]["auc"] == pytest.approx([0.025**0.5, 1])  # not a misleading [1, 1]


def test_the_paired_test_tells_a_gain_from_chance():
    random = np.random.default_rng(0)
    labels, noise = np.arange(200) % 2, random.normal(size=(3, 200))
    base = binary(labels, labels + noise[0])
    assert paired_test(binary(labels, 1.3 * labels + noise[0]), base)["p"] < 0.01
    assert paired_test(binary(labels, labels + noise[0] + 0.1 * noise[1]), base)["p"] > 0.05
    assert paired_test(base, base)["p"] == 1
