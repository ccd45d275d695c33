"""What a model's training exams were like by their headers, and how an exam departs from that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mskmri.datasets.prepared import MEASURES, Facts
from mskmri.errors import Cause, Objection
from mskmri.io.series.contrast import CONTRASTS, stand_ins
from mskmri.io.vocabulary import Role

FAR = 1.5  # an exam is far outside when it is this many times beyond the training range
_ENOUGH_EXAMS, _ENOUGH_SHARE = 5, 0.05  # with fewer of one kind, a model has not learned it

Profile = Mapping[str, Any]  # each measure's [least, most], and the lists "contrasts" and "roles"


def _learned(kinds: Iterable[str | None], total: int) -> set[str]:
    counts = Counter(filter(None, kinds))
    return {kind for kind, count in counts.items() if count >= min(_ENOUGH_EXAMS, _ENOUGH_SHARE * total)}


def profile_of(exams: Sequence[Facts], *earlier: Profile) -> dict[str, Any]:
    """The profile of these exams together with those of any `earlier` profiles."""
    profile: dict[str, Any] = {}
    for key in MEASURES:
        values = [value for exam in exams if (value := getattr(exam, key)) is not None]
        values += [value for other in earlier for value in other.get(key, [])]
        if values:
            profile[key] = [min(values), max(values)]
    for key in ("contrasts", "roles"):
        kinds = _learned((kind for exam in exams for kind in set(getattr(exam, key))), len(exams))
        profile[key] = sorted(kinds.union(*(other.get(key, []) for other in earlier)))
    return profile


def ranked_contrasts(ranking: Sequence[str], profile: Profile, *, named: bool) -> list[str]:
    """The bundle's `ranking`, with what the model has learned ahead of what it would note or refuse.

    Args:
        named: the user named the training series, so their contrasts come first even if the bundle ranks none of them.
    """
    everything = list(dict.fromkeys([*ranking, *(name for name in CONTRASTS if name in profile["contrasts"])]))
    scorable = {other for name in profile["contrasts"] for other in stand_ins(name)}

    def place(name: str) -> int:
        if name in profile["contrasts"]:
            return 0 if named or name in ranking else 2
        return 1 if name in scorable else 3

    return sorted(everything, key=place)


def objections(exam: Facts, profile: Profile, ranking: Sequence[str]) -> list[Objection]:
    """`ranking` stands in for the contrasts of a model whose training exams did not say theirs."""
    found = []
    learned = profile.get("contrasts") or ranking
    for contrast in exam.contrasts:
        if learned and set(stand_ins(contrast)).isdisjoint(learned):
            text = f"its contrast is {contrast}, and the model is for {', '.join(learned)}"
            found.append(Objection(Cause.CONTRAST, text))
    for role in set(exam.roles) - {Role.REFORMAT, *profile.get("roles", [])}:
        found.append(Objection(Cause.CONTRAST, f"the series is {role}, unlike the model's training exams"))
    fewest, thinnest = profile.get("slices", [0])[0], profile.get("slice_spacing", [0])[0]
    covers_enough = thinnest and exam.slices * (exam.slice_spacing or 0) >= fewest * thinnest / FAR
    if exam.slices < fewest / FAR and not covers_enough:
        text = f"it has {exam.slices} slices, and no training exam had fewer than {fewest}"
        found.append(Objection(Cause.INCOMPLETE, text))
    return found


def departures(exam: Facts, profile: Profile) -> list[str]:
    """What is worth a note."""
    notes = []
    for key, (name, unit) in MEASURES.items():
        if (value := getattr(exam, key)) is not None and key in profile:
            low, high = profile[key]
            if not low / FAR <= value <= high * FAR:
                notes.append(
                    f"the {name}, {value:g}{unit}, is far outside the training range of {low:g} to {high:g}{unit}"
                )
    learned = profile.get("contrasts", [])
    for contrast in exam.contrasts:
        if contrast not in learned and not set(stand_ins(contrast)).isdisjoint(learned):
            notes.append(f"the model was trained on {', '.join(learned)}, for which {contrast} stands in")
    return notes
