"""What a model was trained on, and how an exam departs from that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mskmri.datasets.prepared import Facts

FAR = 1.5  # an exam is far outside when it is this many times beyond the training range
MEASURES = {
    "slices": ("slice count", ""),
    "slice_spacing": ("slice spacing", " mm"),
    "pixel_spacing": ("pixel spacing", " mm"),
    "field_of_view": ("field of view", " mm"),
}


def profile_of(exams: Sequence[Facts], *earlier: Mapping[str, Any]) -> dict[str, Any]:
    """The range of each measure that is known, and the contrasts, together with those of any `earlier` profiles."""
    profile: dict[str, Any] = {}
    for key in MEASURES:
        values = [value for exam in exams if (value := getattr(exam, key)) is not None]
        values += [value for other in earlier for value in other.get(key, [])]
        if values:
            profile[key] = [min(values), max(values)]
    contrasts = {exam.contrast for exam in exams if exam.contrast}
    return profile | {"contrasts": sorted(contrasts.union(*(other.get("contrasts", []) for other in earlier)))}


def departures(exam: Facts, profile: Mapping[str, Any]) -> list[str]:
    notes = []
    for key, (name, unit) in MEASURES.items():
        if (value := getattr(exam, key)) is not None and key in profile:
            low, high = profile[key]
            if not low / FAR <= value <= high * FAR:
                notes.append(
                    f"the {name}, {value:g}{unit}, is far outside the training range of {low:g} to {high:g}{unit}"
                )
    if exam.contrast and profile.get("contrasts") and exam.contrast not in profile["contrasts"]:
        notes.append(f"the model was trained on {', '.join(profile['contrasts'])}, not on {exam.contrast}")
    return notes
