"""Choosing the one series of a study that a model should see."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mskmri.errors import Cause, Objection, UserError
from mskmri.io import geometry
from mskmri.io.dicom.headers import Stack
from mskmri.io.series import anatomy, contrast
from mskmri.io.series.completeness import missing_slices
from mskmri.io.series.contrast import CONTRASTS, FLUID_SENSITIVE
from mskmri.io.vocabulary import Role, plain
from mskmri.io.volume import BothSides
from mskmri.spelling import canonical

_HOW_TO_NAME = "Name one by number or description, with --series or a series column in the table"
_SAME_COVERAGE = 0.95


@dataclass(frozen=True)
class SeriesRules:
    """What a bundle asks of a series, besides its plane.

    Args:
        body_part: series of another are passed over, or objected to. Shoulders are taken to be oblique.
        contrasts: best first. They only rank the candidates; the model decides which it can score.
        exclude: any of "localiser" and "derived". An ABER series is read only if it is named.
    """

    body_part: str | None = None
    contrasts: Sequence[str] = FLUID_SENSITIVE
    exclude: Sequence[str] = ("localiser", "derived")

    def __post_init__(self) -> None:
        for given, allowed in ((self.contrasts, CONTRASTS), (self.exclude, ("localiser", "derived"))):
            if unknown := sorted(set(given) - set(allowed)):
                raise UserError(f"series_rules names {', '.join(unknown)}; the choices are {', '.join(allowed)}.")

    @property
    def oblique(self) -> bool:
        return self.body_part in (None, "shoulder")

    def excludes(self, role: Role | None) -> bool:
        if role is None or role == Role.ABER:
            return role is not None
        return ("localiser" if role == Role.LOCALISER else "derived") in self.exclude


@dataclass(eq=False)
class Series:
    """A stack, and what all the evidence says that it is."""

    stack: Stack
    contrast: str | None
    role: Role | None
    other_part: str | None
    missing: str | None  # what shows that slices were lost
    side: str | None = None
    side_is_stated: bool = False
    plane: str = ""
    slice_axis: int | None = None
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        facts = [self.plane, self.contrast, self.role, self.other_part, f"{len(self.stack.frames)} images"]
        return f"{self.stack.label} [{', '.join(filter(None, facts))}]"

    def objections(self, rules: SeriesRules) -> list[Objection]:
        found = []
        if self.other_part:
            text = (
                f"its headers name another body part, the {self.other_part}, and the model is for the {rules.body_part}"
            )
            found.append(Objection(Cause.BODY_PART, text))
        if self.missing:
            found.append(Objection(Cause.INCOMPLETE, f"series {self.stack.label} is incomplete: {self.missing}"))
        return found


def describe(stacks: Sequence[Stack], rules: SeriesRules) -> list[Series]:
    """Each MR series of a study."""
    study = [stack for stack in stacks if stack.first.get("Modality") in ("MR", None)]
    if not study:
        raise UserError(f"its modality is {stacks[0].first.get('Modality')}, not MR. Give an MRI exam")
    for key in ("PatientName", "PatientBirthDate", "StudyDate"):  # some anonymisers give all the same UID and id
        if len({plain(stack.first.text(key)) for stack in study} - {""}) > 1:
            raise UserError(f"its series share a study UID but differ in {key}. Give each study's own folder")
    described = [
        Series(
            stack,
            contrast.contrast_of(stack, study),
            contrast.role_of(stack, study),
            anatomy.other_part(stack, study, rules.body_part) if rules.body_part else None,
            missing_slices(stack, study),
        )
        for stack in study
    ]
    joint = [series.stack for series in _preferably(described, _is_of_the_joint)]
    each, stated = anatomy.sides_of(joint), anatomy.stated_side(joint)
    side = stated or anatomy.apparent_side(joint, oblique=rules.oblique)
    for series in described:
        if each:
            series.side = each.get(series.stack)
            series.side_is_stated = anatomy.own_side(series.stack) == series.side
        else:
            series.side, series.side_is_stated = side, bool(stated)
        series.plane = anatomy.plane_of(series.stack, series.side, oblique=rules.oblique)
    return described


def _is_of_the_joint(series: Series) -> bool:
    return series.role != Role.LOCALISER and not series.other_part and len(series.stack.frames) > 1


def sides_in(study: Sequence[Series]) -> set[str]:
    return {series.side for series in _preferably(study, _is_of_the_joint) if series.side}


def _preferably(found: Sequence[Series], test: Callable[[Series], Any]) -> list[Series]:
    return [series for series in found if test(series)] or list(found)


def _refusal(reason: str, found: Sequence[Series], advice: str) -> UserError:
    return UserError(f"{reason}. Found: {'; '.join(map(str, found))}. {advice}")


def _named(study: Sequence[Series], name: str) -> list[Series]:
    name = canonical(name)

    def names(stack: Stack) -> tuple[str, ...]:
        return stack.number, stack.description.lower(), stack.label.lower(), stack.first.text("SeriesInstanceUID")

    exact = [series for series in study if name in names(series.stack)]
    return exact if exact or name.isdigit() else [series for series in study if name in series.stack.label.lower()]


def choose_series(
    study: Sequence[Series], plane: str | None, rules: SeriesRules, name: str | None = None, side: str | None = None
) -> list[Series]:
    """The series that the rules single out, followed by any that only their pixels could tell from it.

    A `name` overrides the rules' ranking and exclusions, but not a plainly wrong plane.

    Raises:
        BothSides: it has series of both sides, and no `side` is given.
        UserError: no series fits, or it would be a guess which.
    """
    found = list(study)
    if name:
        if not (found := _named(study, name)):
            raise _refusal(f"no series is called {name!r}", study, _HOW_TO_NAME)
    elif plane or len(study) > 1:
        found = [series for series in study if not rules.excludes(series.role)]
        if not found:
            reason = "it has only localisers, derived images or ABER series"
            raise _refusal(reason, study, f"If one is diagnostic: {_HOW_TO_NAME}")
    found = _of_side(_preferably(found, lambda series: not series.other_part), side, sides_in(study))

    in_plane = [series for series in found if plane is None or _fit_to_plane(series, plane, rules, bool(name))]
    if not in_plane:
        part = f", and its headers name the {found[0].other_part}" if found[0].other_part else ""
        raise _refusal(
            f"it has no {plane} series{part}", found if name else study, f"Export the {plane} series with it"
        )
    unsure = [series for series in in_plane if series.plane == geometry.OBLIQUE and series.slice_axis == 2]
    if unsure and not name and len(found) > 1:
        raise _refusal("neither the side nor a description tells coronal from sagittal", unsure, _HOW_TO_NAME)
    return _best(in_plane, rules)


def usable_series(study: Sequence[Series], rules: SeriesRules, names: str | None, side: str | None) -> list[Series]:
    """Every diagnostic series of one side, or those that `names` gives, separated by `|`."""
    found = [series for series in study if not rules.excludes(series.role) and series.contrast != "diffusion"]
    if names:
        found = list(dict.fromkeys(series for name in names.split("|") for series in _named(study, name.strip())))
    if not found:
        reason = f"no series is called {names!r}" if names else "it has only localisers, derived images or ABER series"
        raise _refusal(reason, study, _HOW_TO_NAME)
    own = [series for series in found if not series.other_part]
    found = _of_side(own or found, side, sides_in(study)) + [series for series in found if own and series.other_part]
    return found if names else _preferably(found, lambda series: not _is_spare_copy(series, found))


def _is_spare_copy(series: Series, study: Sequence[Series]) -> bool:
    """Whether the scanner has also stored it after distortion correction."""
    corrected = [other for other in study if not contrast.is_uncorrected(other.stack)]
    is_alike = ((other.plane, other.contrast) == (series.plane, series.contrast) for other in corrected)
    return contrast.is_uncorrected(series.stack) and any(is_alike)


def _of_side(found: list[Series], side: str | None, present: set[str]) -> list[Series]:
    if len(present) < 2:
        stated = next((series.side for series in found if series.side_is_stated), None)
        if side and stated and side != stated:
            raise UserError(f"its headers say that it is of the {stated} side, not the {side}. Correct the side")
        return found
    if side is None and len({series.side for series in found}) > 1:
        raise BothSides("it has series of both the left and the right side. Say which, as in a side column")
    if not (own := [series for series in found if side in (None, series.side)]):
        raise _refusal(f"it has no such series of the {side} side", found, "Export that side's series")
    return own


def _fit_to_plane(series: Series, plane: str, rules: SeriesRules, named: bool) -> bool:
    """Whether it shows `plane`. If so, this sets the axis to slice it along."""
    stack, series.slice_axis = series.stack, 2
    if series.plane == plane:
        return True
    if geometry.can_reslice(stack.affine, stack.shape):
        series.slice_axis = geometry.axis_across(stack.affine, plane, oblique=rules.oblique, side=series.side)
        if series.slice_axis != 2:
            series.notes.append(f"resliced to {plane} from a 3D acquisition")
        return True
    if named and geometry.tilt(geometry.normal_of(stack.affine, 2), plane) < geometry.MAX_TILT_DEGREES:
        return True
    if series.plane == geometry.OBLIQUE and plane != "axial":
        series.notes.append(geometry.unconfirmed(plane))
        return True
    return False


def _highest(found: Sequence[Series], merit: Callable[[Series], Any]) -> list[Series]:
    best = max(map(merit, found))
    return [series for series in found if merit(series) == best]


def _best(found: list[Series], rules: SeriesRules) -> list[Series]:
    ranking = [*rules.contrasts, None, *CONTRASTS]
    found = _preferably(found, lambda series: len(series.stack.frames) > 1)
    found = _preferably(found, lambda series: series.contrast in rules.contrasts)
    found = _preferably(found, lambda series: series.slice_axis in (2, None))
    found = _preferably(found, lambda series: contrast.is_vouched_for(series.stack))
    rivals = found = _highest(found, lambda series: -ranking.index(series.contrast))
    names = {series.stack.description for series in rivals}
    if len(rivals) > 1 and rivals[0].contrast is None and (len(names) > 1 or "" in names):
        raise _refusal(f"nothing tells the contrasts of {len(rivals)} series", rivals, _HOW_TO_NAME)

    found = _preferably(found, lambda series: not series.missing and not series.stack.faults)
    found = _preferably(found, lambda series: not contrast.is_3d(series.stack))
    fullest = max(map(_coverage, found))
    found = _preferably(found, lambda series: _coverage(series) >= _SAME_COVERAGE * fullest)
    found = _preferably(found, lambda series: not contrast.is_uncorrected(series.stack))
    found = _preferably(found, lambda series: not {"DIS2D", "DIS3D"}.isdisjoint(series.stack.first.image_type))
    found = _preferably(found, lambda series: series.stack.first.text("LossyImageCompression") != "01")
    found = _latest(found)
    if others := [series.stack.label for series in rivals if series is not found[0]]:
        found[0].notes.append(f"series {' and '.join(others)} has the same plane and contrast, and was not read")
    return found


def _coverage(series: Series) -> float:
    return series.stack.step * len(series.stack.frames)


def _latest(found: list[Series]) -> list[Series]:
    """A series is repeated because the first was spoilt. A header counts only if all of them have it."""
    clocks = ("SeriesDate", "SeriesTime", "AcquisitionTime", "SeriesNumber", "EchoTime", "EffectiveEchoTime")
    for key in clocks:
        values = {series: series.stack.first.number(key) for series in found}
        if None not in values.values():
            found = _highest(found, values.get)
    return found


def tie(found: Sequence[Series]) -> UserError:
    return _refusal(f"{len(found)} series fit equally well", found, _HOW_TO_NAME)
