"""Choosing the one series of a study that a model should see."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mskmri.datasets.records import canonical
from mskmri.errors import UserError
from mskmri.io import geometry
from mskmri.io.dicom.headers import Stack

CONTRASTS = ("t2_fs", "pd_fs", "stir", "t2", "pd", "t1", "t1_fs", "flair", "gradient_echo")

_BODY_PARTS = {
    "knee", "shoulder", "hip", "ankle", "foot", "elbow", "wrist", "hand", "finger", "brain", "head", "skull", "neck",
    "orbit", "spine", "cspine", "tspine", "lspine", "chest", "heart", "breast", "abdomen", "liver", "kidney", "pelvis",
    "prostate",
}  # fmt: skip
_LOCALISER_WORDS = {"loc", "localizer", "localiser", "scout", "survey", "scanogram", "calibration", "plane", "aascout"}
_FAT_SUPPRESSION_WORDS = {"fs", "sfs", "fat", "fatsat", "spair", "spir", "water", "chess"}
_PLANE_WORDS = {
    "sagittal": {"sag", "sagittal", "sagital", "parasag", "parasagittal"},
    "coronal": {"cor", "coro", "coronal", "paracor", "paracoronal"},
}
_SIDE_WORDS = {"R": {"r", "rt", "right"}, "L": {"l", "lt", "left"}}


@dataclass(frozen=True)
class SeriesRules:
    """What a bundle asks of a series, besides its plane.

    Args:
        body_part: a study that names a clearly different one is refused. Shoulders are taken to be oblique.
        contrasts: best first. They only rank candidates: another contrast is scored with a note.
        exclude: any of "localiser" and "derived".
    """

    body_part: str | None = None
    contrasts: Sequence[str] = CONTRASTS[:5]
    exclude: Sequence[str] = ("localiser", "derived")

    def __post_init__(self) -> None:
        for given, allowed in ((self.contrasts, CONTRASTS), (self.exclude, ("localiser", "derived"))):
            if unknown := sorted(set(given) - set(allowed)):
                raise UserError(f"series_rules names {', '.join(unknown)}; the choices are {', '.join(allowed)}.")

    @property
    def oblique(self) -> bool:
        return self.body_part in (None, "shoulder")


@dataclass
class Choice:
    stack: Stack
    contrast: str | None
    slice_axis: int | None
    notes: list[str]


def _words(*texts: object) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", " ".join(str(text or "") for text in texts).lower()))


def contrast_of(stack: Stack) -> str | None:
    """One of `CONTRASTS`, from the timings or else the description."""
    description = re.sub(
        r"\b(non?|w/?o|without)[ _-]?(fs|fat[ _-]?sat\w*)\b", "", stack.description.lower().replace("_", " ")
    )
    frame, words = stack.first, _words(re.sub(r"(t1|t2|pd)w?", r" \1 ", description))
    echo, repetition = frame.echo_time, frame.number("RepetitionTime")
    inversion = frame.number("InversionTime", "InversionTimes")
    options = _words(*frame.words("ScanOptions"), frame.get("SpectrallySelectedSuppression"), *frame.image_type[2:])
    suffix = "_fs" if (words | options) & _FAT_SUPPRESSION_WORDS else ""
    sequence = frame.words("ScanningSequence", "EchoPulseSequence")
    if words & {"stir", "tirm"} or (inversion and 80 < inversion < 280 and "IR" in sequence):
        return "stir"
    if "flair" in words or (inversion and inversion > 1500):
        return "flair"
    if words & {"dess", "medic", "merge", "gre", "ffe"} or (
        {"GR", "GRADIENT"} & set(sequence) and "SE" not in sequence
    ):
        return "gradient_echo"
    if echo and repetition:
        return ("t1" if repetition < 900 else "t2" if echo >= 55 else "pd") + suffix
    named = [kind for kind in ("t1", "t2", "pd") if kind in words]
    return named[0] + suffix if len(named) == 1 else None


def _kind(stack: Stack) -> str | None:
    image_type = set(stack.first.image_type)
    if stack.is_scout or "LOCALIZER" in image_type or _words(stack.description) & _LOCALISER_WORDS:
        return "localiser"
    if "DERIVED" in image_type and "WATER" not in image_type:  # a Dixon water image is the diagnostic one
        return "derived"
    is_fat_image = "FAT" in image_type or _words(stack.description) >= {"fat", "only"}
    return "derived" if is_fat_image or image_type & {"P", "PHASE", "PHASE MAP"} else None


def _only_match(words: set[str], vocabulary: dict[str, set[str]]) -> str | None:
    matches = [key for key, known in vocabulary.items() if words & known]
    return matches[0] if len(matches) == 1 else None


def _stated_side(stacks: Sequence[Stack]) -> str | None:
    tags = [stack.first.get("FrameLaterality", "ImageLaterality", "Laterality") for stack in stacks]
    texts = [f"{stack.description} {stack.first.get('StudyDescription')}" for stack in stacks]
    return _only_match(_words(*tags), _SIDE_WORDS) or _only_match(_words(*texts), _SIDE_WORDS)


def _side(stack: Stack, study: Sequence[Stack]) -> str | None:
    """From the series' own headers, the study's, the slant of a series that names its plane, or the position."""
    if side := _stated_side([stack]) or _stated_side(study):
        return side
    for other in study:
        if named := _only_match(_words(other.description), _PLANE_WORDS):
            normal = geometry.normal_of(other.affine, 2)
            fitting = [side for side in "RL" if geometry.plane_of(normal, oblique=True, side=side) == named]
            if len(fitting) == 1:
                return fitting[0]
    return geometry.side_from_position(stack.affine, stack.shape)


def _plane(stack: Stack, study: Sequence[Stack], rules: SeriesRules) -> str:
    normal, named = geometry.normal_of(stack.affine, 2), _only_match(_words(stack.description), _PLANE_WORDS)
    plane = geometry.plane_of(normal, oblique=rules.oblique, named=named)
    return geometry.plane_of(normal, oblique=True, side=_side(stack, study)) if plane == geometry.OBLIQUE else plane


def _named(stacks: Sequence[Stack], name: str) -> list[Stack]:
    name = canonical(name)
    exact = [
        stack
        for stack in stacks
        if name in (stack.number, stack.description.lower(), stack.label.lower(), stack.first.get("SeriesInstanceUID"))
    ]
    return exact if exact or name.isdigit() else [stack for stack in stacks if name in stack.label.lower()]


def choose_series(study: Sequence[Stack], plane: str | None, rules: SeriesRules, name: str | None = None) -> Choice:
    """The stack that the rules single out. A `name` overrides all of them but the modality and a plainly wrong plane.

    Raises:
        UserError: there is none, or several that the rules cannot tell apart.
    """

    def refusal(reason: str, stacks: Sequence[Stack], advice: str) -> UserError:
        found = [
            f"{s.label} [{', '.join(filter(None, [_plane(s, study, rules), contrast_of(s), _kind(s)]))}, "
            f"{len(s.frames)} images]"
            for s in stacks
        ]
        return UserError(f"{reason}. Found: {'; '.join(found)}. {advice}")

    how_to_name = "Name one by number or description, with --series or a series column in the table"
    stacks = [stack for stack in study if stack.first.get("Modality") in ("MR", None)]
    if not stacks:
        raise UserError(f"its modality is {study[0].first.get('Modality')}, not MR. Give an MRI exam")
    if name:
        if not (stacks := _named(stacks, name)):
            raise refusal(f"no series is called {name!r}", study, how_to_name)
    elif plane or len(stacks) > 1:
        stacks = [stack for stack in stacks if _kind(stack) not in rules.exclude]
        if not stacks:
            raise refusal("it has only localisers or derived images", study, f"If one is diagnostic: {how_to_name}")
        parts = [_words(stack.first.get("BodyPartExamined")) & _BODY_PARTS for stack in stacks]
        if rules.body_part:
            stacks = [stack for stack, part in zip(stacks, parts, strict=True) if not part or rules.body_part in part]
        if not stacks:
            reason = f"its body part is {min(parts[0])}, and the model is for the {rules.body_part}"
            raise refusal(reason, study, f"If the header is wrong: {how_to_name}")
        stacks = [stack for stack in stacks if len(stack.frames) > 1] or stacks

    choices = [choice for stack in stacks if (choice := _in_plane(stack, study, plane, rules, bool(name)))]
    if not choices:
        raise refusal(f"it has no {plane} series", stacks if name else study, f"Export the {plane} series with it")

    def rank(choice: Choice) -> tuple[bool, bool, int]:
        wanted = choice.contrast in rules.contrasts
        return not wanted, choice.slice_axis not in (2, None), rules.contrasts.index(choice.contrast) if wanted else 0

    unsure = [c.stack for c in choices if plane and not name and geometry.unconfirmed(plane) in c.notes]
    if unsure and len(stacks) > 1:
        raise refusal("neither the side nor a description tells coronal from sagittal", unsure, how_to_name)
    if not name and {_stated_side([choice.stack]) for choice in choices} >= {"L", "R"}:
        raise refusal("it has series of both the left and the right side", [c.stack for c in choices], how_to_name)
    best = [choice for choice in choices if rank(choice) == min(map(rank, choices))]
    if len(best) > 1:
        raise refusal(f"{len(best)} series fit equally well", [choice.stack for choice in best], how_to_name)
    if best[0].contrast not in (*rules.contrasts, None):
        best[0].notes.append(f"the contrast is {best[0].contrast}, not one of {', '.join(rules.contrasts)}")
    return best[0]


def _in_plane(
    stack: Stack, study: Sequence[Stack], plane: str | None, rules: SeriesRules, named: bool
) -> Choice | None:
    contrast = contrast_of(stack)
    if plane is None:
        return Choice(stack, contrast, None, [])
    found = _plane(stack, study, rules)
    if found == plane:
        return Choice(stack, contrast, 2, [])
    if geometry.can_reslice(stack.affine, stack.shape):
        axis = geometry.axis_across(stack.affine, plane, oblique=rules.oblique, side=_side(stack, study))
        return Choice(stack, contrast, axis, [f"resliced to {plane} from a 3D acquisition"] if axis != 2 else [])
    if named and geometry.tilt(geometry.normal_of(stack.affine, 2), plane) < geometry.MAX_TILT_DEGREES:
        return Choice(stack, contrast, 2, [])
    if found == geometry.OBLIQUE and plane != "axial":
        return Choice(stack, contrast, 2, [geometry.unconfirmed(plane)])
    return None
