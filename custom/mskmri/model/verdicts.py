"""What validation says of a model, in words, with the counts behind it."""

from __future__ import annotations

import numpy as np

from mskmri.model.description import Finding
from mskmri.model.proof import LEVEL
from mskmri.model.trained import Model


def verdicts(model: Model) -> str:
    if len(model.findings) == 1:
        return _verdict(model.finding)
    lines = [f"{finding.name}: {_verdict(finding)}" for finding in model.findings]
    if not model.is_proven and any(finding.is_proven for finding in model.findings):
        lines.append(
            f"The model is UNPROVEN all the same: of {len(model.findings)} findings, one may do this well by chance. "
            "Add exams, or train for longer."
        )
    return "\n".join(lines)


def _verdict(finding: Finding) -> str:
    probabilities, labels = finding.validation.arrays()
    called, lines = finding.decision(probabilities), []
    if finding.is_proven:
        lines.append(f"On {len(labels)} validation exams its AUC is {finding.validation.auc:.3f}.")
        if (no_anatomy := finding.validation.no_anatomy_auc) is not None:
            lines[0] += f" With no anatomy, this cohort allows {no_anatomy:.3f}."
    else:
        lines.append(
            f"It is UNPROVEN: on {len(labels)} validation exams, shuffled labels do as well in "
            f"{finding.validation.p_against_chance:.0%} of tries, and proof needs {LEVEL:.1%} or fewer. It can be "
            "evaluated, but scores nothing else without --accept unproven. "
            + ("Add exams." if finding.validation.auc == 1 else "Add exams, or train for longer.")
        )
    lines.append(f"It predicts {finding.rule}. On validation:")
    for number, name in enumerate(finding.classes):
        if number == 0 and len(finding.classes) == 2:  # its rates are the other's, swapped
            continue
        right = (called == number) == (labels == number)
        rates = [_counted(right[(labels == number) == present]) for present in (True, False)]
        lines.append(f"  {name}: sensitivity {rates[0]}, specificity {rates[1]}")
    return "\n".join(lines)


def _counted(right: np.ndarray) -> str:
    return f"{right.mean():.2f} ({right.sum()} of {len(right)})"
