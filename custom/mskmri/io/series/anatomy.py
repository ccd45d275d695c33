"""Where a series lies: its body part, side and plane. No one header is trusted alone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mskmri.io import geometry
from mskmri.io import vocabulary as words
from mskmri.io.dicom.headers import Frame, Stack
from mskmri.io.vocabulary import meanings, plain

_STUDY_TEXTS = ("StudyDescription", "RequestedProcedureDescription", "PerformedProcedureStepDescription")
_SIDE_TAGS = ("FrameLaterality", "ImageLaterality", "Laterality")
_LATERALITY = {"L": "left", "R": "right"}
_REGION_CODES = {"72696002": "knee", "T-D9200": "knee", "16982005": "shoulder", "T-D2220": "shoulder"}
_APART_MM = 30  # from the midline, in opposite directions: two joints


def _cleaned(text: str) -> str:
    text = re.sub(r"(?i)\bdx\s*:|\b[ld]['`\u2019\u00b4]", " ", text)  # a diagnosis, and French articles
    return words.without(plain(text), words.NEITHER_SIDE_NOR_PART)


def _series_text(stack: Stack) -> str:
    return _cleaned(f"{stack.first.text('ProtocolName')} . {stack.first.text('SeriesDescription')}")


def _parts_in(text: str) -> set[str]:
    return set(meanings(text, words.BODY_PARTS))


def _tagged_parts(frame: Frame) -> set[str]:
    regions = frame.get("AnatomicRegionSequence") or []
    names = [_REGION_CODES.get(region.get("CodeValue"), region.get("CodeMeaning") or "") for region in regions]
    return _parts_in(_cleaned(" ".join([frame.text("BodyPartExamined"), *names])))


def other_part(stack: Stack, study: Sequence[Stack], wanted: str) -> str | None:
    """The body part that the headers name, if on balance they speak against `wanted`."""
    votes = _votes(stack, study)
    support = sum(weight for parts, weight in votes if parts == {wanted})
    against = [(weight, min(parts)) for parts, weight in votes if parts and wanted not in parts]
    return max(against)[1] if against and sum(weight for weight, _ in against) >= support else None


def names_part(stack: Stack, study: Sequence[Stack], wanted: str) -> bool:
    return any(wanted in parts for parts, _ in _votes(stack, study)) and not other_part(stack, study, wanted)


def _votes(stack: Stack, study: Sequence[Stack]) -> list[tuple[set[str], float]]:
    """A description weighs twice a tag, because the tag is often left as the last protocol had it."""
    described, tagged = _parts_in(_series_text(stack)), _tagged_parts(stack.first)
    votes = [(described, 2.0), (tagged, 1.0)]
    if not described & tagged:
        votes.append((_parts_in(_cleaned(" . ".join(stack.first.text(key) for key in _STUDY_TEXTS))), 2.0))
        others = [_parts_in(_series_text(other)) or _tagged_parts(other.first) for other in study if other is not stack]
        dissent = Counter(frozenset(parts) for parts in others if parts and parts != tagged)
        votes += [(set(parts), min(1.2, 0.6 * count)) for parts, count in dissent.items()]
    return votes


def _sides_in(text: str) -> set[str]:
    text, joint = _cleaned(text), words.pattern(",".join(words.BODY_PARTS.values()))
    short = meanings(text, words.SHORT_SIDES, after=rf"(?:$| {joint}\b)")
    short += meanings(text, words.SHORT_SIDES, before=rf"\b{joint} ")
    return {*meanings(text, words.SIDES), *short}


def _only(sides: set[str]) -> str | None:
    return next(iter(sides)) if len(sides) == 1 else None


def _series_sides(stack: Stack) -> set[str]:
    tags = [stack.first.text(key).upper() for key in _SIDE_TAGS]
    sides = {_LATERALITY[tag] for tag in tags if tag in _LATERALITY} | _sides_in(stack.description)
    return sides or _sides_in(stack.first.text("ProtocolName"))


def _study_sides(stack: Stack) -> set[str]:
    return {side for key in (*_STUDY_TEXTS, "BodyPartExamined") for side in _sides_in(stack.first.text(key))}


def sides_named(stack: Stack) -> set[str]:
    return _series_sides(stack) | _study_sides(stack)


def own_side(stack: Stack) -> str | None:
    """By the series' own tag and description. If they disagree, its position decides."""
    sides = _series_sides(stack)
    return geometry.side_from_position(stack.affine, stack.shape) if len(sides) > 1 else _only(sides)


def _named_plane(stack: Stack) -> str | None:
    return _only(set(meanings(plain(stack.description), words.PLANES)))


def sides_of(study: Sequence[Stack]) -> dict[Stack, str]:
    """The side of each series of a study of both sides, where it can be told. Empty for a study of one joint."""
    centres = {stack: geometry.centre_of(stack.affine, stack.shape) for stack in study}
    stated = {stack: side for stack in study if (side := own_side(stack))}
    if len(set(stated.values())) < 2:
        placed = {stack: "right" if c[0] > 0 else "left" for stack, c in centres.items() if abs(c[0]) > _APART_MM}
        return placed if len(set(placed.values())) == 2 else {}
    sides = dict(stated)
    for stack in study:  # one that names no side belongs with those that it lies among
        near = {side for other, side in stated.items() if np.linalg.norm(centres[stack] - centres[other]) < _APART_MM}
        if stack not in stated and (side := _only(near)):
            sides[stack] = side
    return sides


def stated_side(study: Sequence[Stack]) -> str | None:
    """Of a study of one joint. None if its series and its own description disagree."""
    sides = {side for stack in study if (side := own_side(stack))}
    described = _study_sides(study[0])
    is_tagged = any(stack.first.text(*_SIDE_TAGS).upper() in _LATERALITY for stack in study)
    return _only(sides if is_tagged or len(described) > 1 else sides | described)


def apparent_side(study: Sequence[Stack], *, oblique: bool) -> str | None:
    """From the slant of a shoulder's series that names its plane, or else from where the joint lay in the scanner."""
    for other in study if oblique else []:
        normal, named = geometry.normal_of(other.affine, 2), _named_plane(other)
        fitting = {side for side in geometry.SIDES if geometry.plane_of(normal, oblique=True, side=side) == named}
        if side := _only(fitting):
            return side
    return _only({side for stack in study if (side := geometry.side_from_position(stack.affine, stack.shape))})


def plane_of(stack: Stack, side: str | None, *, oblique: bool) -> str:
    return geometry.plane_of(geometry.normal_of(stack.affine, 2), oblique=oblique, side=side, named=_named_plane(stack))
