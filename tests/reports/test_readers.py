import json

import numpy as np
import pytest
from sklearn.metrics import cohen_kappa_score, roc_curve

from mskmri.reports.intervals import exact_interval
from mskmri.reports.metrics import Outcomes, kappa, roc_band, summarise
from mskmri.reports.readers import fleiss_kappa, mcnemar
from tests.helpers import evaluate, read_rows, refusal, write_arrays, write_rows


def outcomes_with(tp, fn, fp, tn, per_patient=1):
    labels, called = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [tp, fn, fp, tn], axis=1)
    p = 0.1 + 0.8 * called
    return Outcomes(["no", "yes"], labels, called, np.column_stack([1 - p, p]), np.arange(len(p)) // per_patient)


@pytest.mark.parametrize(
    ("right", "count", "expected"),  # Newcombe 1998, Statistics in Medicine 17:857, Table I, method 5
    [(81, 263, (0.2527, 0.3676)), (15, 148, (0.0578, 0.1617)), (0, 20, (0, 0.1684)), (1, 29, (0.0009, 0.1776))],
)
def test_exact_intervals_equal_published_ones(right, count, expected):
    assert exact_interval(np.arange(count) < right, np.arange(count)) == pytest.approx(expected, abs=6e-5)


def test_nine_of_nine_has_an_interval_and_a_patient_counts_once():
    summary = summarise(outcomes_with(9, 0, 3, 9))
    assert summary["intervals"]["sensitivity"] == pytest.approx([0.66, 1], abs=0.005)
    assert "sensitivity" in summary["exact_intervals"] and "specificity" not in summary["exact_intervals"]
    assert summarise(outcomes_with(18, 0, 0, 18, 2))["intervals"]["auc"] == pytest.approx([0.025 ** (1 / 9), 1])


def test_predictive_values_equal_altman_and_blands_liver_scans():
    summary = summarise(outcomes_with(231, 27, 32, 54), count=0)  # BMJ 1994, 309:102
    assert [round(summary[key], 2) for key in ("sensitivity", "specificity", "ppv", "npv")] == [0.90, 0.63, 0.88, 0.67]


def test_mcnemar_equals_fagerlands_airway_example():
    before, after = np.repeat([[1, 1, 0, 0], [1, 0, 1, 0]], [1, 1, 7, 12], axis=1).astype(bool)
    assert mcnemar(before, after) == pytest.approx(0.070, abs=5e-4)  # BMC Medical Research Methodology 2013, 13:91


def test_kappas_equal_worked_values_and_scikit_learn():
    counts = [
        [0, 0, 0, 0, 14], [0, 2, 6, 4, 2], [0, 0, 3, 5, 6], [0, 3, 9, 2, 0], [2, 2, 8, 1, 1],
        [7, 7, 0, 0, 0], [3, 2, 6, 3, 0], [2, 5, 3, 2, 2], [6, 5, 2, 1, 0], [0, 2, 2, 3, 7],
    ]  # fmt: skip
    assert fleiss_kappa(np.array(counts), np.ones((1, 10)))[0] == pytest.approx(0.210, abs=5e-4)  # Wikipedia's example
    for classes in (2, 4):
        a, b, weights = np.random.default_rng(classes).integers(0, classes, (3, 60))
        expected = cohen_kappa_score(a, b, weights="quadratic", sample_weight=weights)
        assert kappa(a, b, weights[None].astype(float))[0] == pytest.approx(expected)


def test_the_band_holds_the_curve_and_narrows_with_more_patients():
    widths = []
    for count in (60, 600):
        truth = np.arange(count) % 2 == 0
        scores = np.random.default_rng(0).normal(truth)
        rates, (low, high) = roc_band(truth, scores, np.arange(count))
        own = np.interp(rates + 1e-9, *roc_curve(truth, scores)[:2])
        assert (low <= own + 1e-9).all() and (own <= high + 1e-9).all()
        widths.append((high - low).mean())
    assert 2 < widths[0] / widths[1] < 5


def test_a_reader_study_from_table_to_tables(knee, tmp_path):
    data = write_arrays(tmp_path / "data", [0, 1] * 10, seed=6)
    rows = read_rows(data / "labels.csv")
    for i, row in enumerate(rows):
        row |= {"Dr A": ["intact", "torn"][(i % 2) ^ (i < 3)], "B": "" if i < 4 else i % 2, "C": 1}
        row |= {"Age": 20 + i, "Name": f"Secret{i}"}
    write_rows(data / "labels.csv", [*rows, rows[0] | {"image": "absent.npy", "patient_id": "z"}])
    options = {"readers": "Dr A,B,C", "group_by": "age", "report": True}
    assert "1 refused" in refusal(evaluate, knee, data, tmp_path / "out", **options)

    summary = json.loads((tmp_path / "out/metrics.json").read_text())
    a, b, c = read_rows(tmp_path / "out/tables/readers.csv")
    assert [float(a[key]) for key in ("sensitivity", "specificity")] == [0.9, 0.8]
    assert (b["n_exams"], float(b["accuracy"]), float(c["specificity"])) == ("16", 1, 0)
    called = [row["prediction"] for row in read_rows(tmp_path / "out/predictions.csv")[:20]]
    agreement = {(row["first"], row["second"]): row for row in read_rows(tmp_path / "out/tables/agreement.csv")}
    assert float(agreement["Dr A", "model"]["kappa"]) == pytest.approx(
        cohen_kappa_score([r["Dr A"] for r in rows], called)
    )
    assert list(summary["groups"]["age"]) == ["20 to 23", "24 to 28", "29 to 33", "34 to 39"]  # of all 21 rows
    assert summary["flow"] == {"listed": 21, "refused: unreadable": 1, "analysed": 20}
    assert ["age, median (quartiles)", "29.5 (24.75 to 34.25)", "29 (24.5 to 33.5)", "30 (25.5 to 34.5)"] in summary[
        "cohort"
    ]
    page = (tmp_path / "out/report.html").read_text()
    assert "McNemar" in page and "NPV" in page and "Secret" not in page

    assert "no column D" in refusal(evaluate, knee, data, tmp_path / "out", readers="D")
    assert "row 2 (0000.npy), reader Name" in refusal(evaluate, knee, data, tmp_path / "out", readers="Name")
