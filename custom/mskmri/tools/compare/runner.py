"""`mskmri compare` and `mskmri crossvalidate`."""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any

from mskmri.console import log
from mskmri.datasets.cohort import Cohort
from mskmri.errors import UserError, bullets, user_error_behind
from mskmri.model.description import Finding
from mskmri.outputs import OutputFolder
from mskmri.tools.compare import pooled
from mskmri.tools.compare.ensemble import save_ensemble
from mskmri.tools.compare.experiment import READING, Experiment, only_from
from mskmri.tools.compare.pooled import PooledWriter
from mskmri.tools.compare.rows import Row
from mskmri.tools.compare.table import FILES, Result, write_tables


def cross_validate(
    dataset_dir: Path, bundle: Path, row: Row, output_dir: Path, folds: int, overrides: Mapping[str, Any]
) -> None:
    output = OutputFolder(output_dir)
    output.require_free(*pooled.FILES, "metrics.json", "report.html")
    experiment = Experiment(dataset_dir, bundle, row, folds, "test", overrides)
    _, predictions = experiment.run(row, output, "runs")
    log.info("")
    PooledWriter(output, predictions, experiment.analysis, report=True).finish()
    log.info(f"Labels to look at again, the most doubtful first: {output_dir / 'doubtful_labels.csv'}")
    save_ensemble(output_dir / "ensemble", list(predictions), experiment.outcomes(predictions), experiment.job)


def compare(
    dataset_dir: Path,
    bundle: Path,
    rows: Sequence[Row],
    output_dir: Path,
    *,
    folds: int | None = None,
    split: str = "test",
    ensemble: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> list[Result]:
    """Writes `comparison.csv`, `.md` and `.html` after every row, and raises `UserError` at the end if any failed."""
    if ensemble and not folds:
        raise UserError("--ensemble needs --folds.")
    if shared := sorted({key for row in rows for key in row.settings} & {*READING, "classes", "task"} - {"series"}):
        raise UserError(
            f"all rows have the same exams, labels and splits, so give --{shared[0]} once, outside the rows."
        )
    output = OutputFolder(output_dir)
    output.require_free(*FILES)
    experiment = Experiment(dataset_dir, bundle, rows[0], folds, split, overrides or {})
    job, findings = experiment.job, experiment.cohort.findings
    is_papers = job.listing.layout == "Kim shoulder" or (job.listing.layout == "MRNet" and job.settings.task == "acl")
    scheme = f"{folds}-fold cross-validation by patient" if folds else f"the {split} split"

    results: list[list[Result]] = []  # by row and finding
    for row in rows:
        result, outcomes = Result(row, row.published if is_papers else {}), list[Any]([None] * len(findings))
        try:
            result.runs, predictions = experiment.run(row, output, f"runs/{row.folder}")
            outcomes = experiment.outcomes(predictions)
            if folds:
                with only_from():
                    own = OutputFolder(output_dir / "out_of_fold" / row.folder)
                    PooledWriter(own, predictions, experiment.analysis, report=False).finish()
            if ensemble:
                save_ensemble(output_dir / "ensembles" / row.folder, list(predictions), outcomes, job)
        except Exception as error:  # whatever stops one row must not stop the rest
            result.error = str(user_error_behind(error) or f"{type(error).__name__}: {error}")
            log.info(f"{row.name} failed: {shorten(result.error, 200)}")
        results.append([result.of(finding.column, own) for finding, own in zip(findings, outcomes, strict=True)])
        text = _write_tables(output, results, experiment.cohort, scheme)
        gc.collect()
    log.info(f"\n{text}\nTable and ROC curves: {output_dir / ('*' * (len(findings) > 1)) / 'comparison.html'}")
    if failed := [f"{result.row.name}: {result.error}" for result, *_ in results if result.error]:
        raise UserError(
            bullets(f"{len(failed)} of {len(rows)} rows failed. The same command tries only those again:", failed)
        )
    return [result for each in results for result in each]


def _write_tables(output: OutputFolder, results: list[list[Result]], cohort: Cohort, scheme: str) -> str:
    """With several findings, each has its tables in a folder of its own."""
    if len(cohort.findings) == 1:
        return write_tables(output, [result for (result,) in results], scheme, cohort.shortcuts[0])
    texts = []
    for finding, own, shortcuts in zip(cohort.findings, zip(*results, strict=True), cohort.shortcuts, strict=True):
        folder = OutputFolder(output.path / Finding(str(finding.column), finding.classes).stem)
        texts.append(f"{finding.column}\n{write_tables(folder, own, scheme, shortcuts)}")
    return "\n".join(texts)
