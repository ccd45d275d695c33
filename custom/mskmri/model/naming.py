"""The name of what a model assesses, where its user gave none."""

from __future__ import annotations

import re
from collections.abc import Sequence

OWN_FINDINGS = {
    "knee_acl_tslice": ("ACL tear", ["intact", "torn"]),
    "shoulder_rct_pavit": ("Rotator cuff tear", ["normal", "partial", "full"]),
}
_MRNET_FINDINGS = {"meniscus": "Meniscal tear", "abnormal": "Any abnormality"}
_SAYS_NOTHING = re.compile(
    r"(?i)(label|class|diagnos[ei]s?|dx|result|outcome|target|truth|ground|gt|reference|grade|status|finding|final|tear"
    r"|category|y|reader|rater|radiologist|consensus|arthroscopy|surgery|report|befund|[\W\d_])*"
)


def finding_name(bundle: str, classes: Sequence[str], task: str = "acl", column: str | None = None) -> str:
    """The bundle's own finding, unless MRNet's task, the label column's name or the classes speak of another."""
    own, own_classes = OWN_FINDINGS.get(bundle, ("", []))
    if task in _MRNET_FINDINGS:
        return _MRNET_FINDINGS[task]
    if column and not _SAYS_NOTHING.fullmatch(column):
        return column
    return own if list(classes) == own_classes else f"Unnamed finding ({' or '.join(classes)})"
