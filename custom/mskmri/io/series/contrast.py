"""What a series shows: its contrast, and whether it is an ordinary image at all."""

from __future__ import annotations

from collections.abc import Sequence

from mskmri.io import vocabulary as words
from mskmri.io.dicom.headers import Stack
from mskmri.io.vocabulary import Role, meanings, plain, says

FLUID_SENSITIVE = ("t2_fs", "pd_fs", "stir", "t2", "pd")
CONTRASTS = (*FLUID_SENSITIVE, "t1", "t1_fs", "flair", "gradient_echo", "diffusion")

# In milliseconds.
_SHORT_REPETITION, _LONG_REPETITION = 800, 1500  # between them lie both slow T1 and fast PD
_SHORT_ECHO, _LONG_ECHO = 20, 55
_STIR_INVERSION, _FLAIR_INVERSION = (60, 280), 1500


def stand_ins(contrast: str) -> Sequence[str]:
    """The contrasts that show enough the same for a model of one to score another."""
    return FLUID_SENSITIVE if contrast in FLUID_SENSITIVE else (contrast,)


def _dixon_word(stack: Stack) -> tuple[str, str | None]:
    """The description less a word that may name a Dixon image, and that image. A first or last word comes first."""
    text = words.without(plain(stack.description), f"{words.NO_DIXON_IMAGE}, {words.UNCORRECTED}")
    for before, after in (("^", r"\b"), (r"\b", "$"), (r"\b", r"\b")):
        for image in meanings(text, words.DIXON_IMAGES, before=before, after=after):
            return words.without(text, words.DIXON_IMAGES[image]), image
    return text, None


def _image_kind(stack: Stack, study: Sequence[Stack]) -> str | None:
    """A `Role`, "water" or "in phase". A `W` or `FAT` may also mean weighted or fat-suppressed."""
    if kind := words.image_kind(stack.first.image_type[2:]):
        return kind
    stem, image = _dixon_word(stack)
    if image is None:
        return None
    is_prefix = says(plain(stack.description.partition(":")[0]), words.DIXON_IMAGES[image], before="^", after="$")
    siblings = {kind for rest, kind in map(_dixon_word, study) if rest == stem and kind}
    is_spelt_out = image != Role.FAT and says(plain(stack.description), "water, opp, in ?phase, o[a-z ]+phase")
    return image if is_prefix or is_spelt_out or says(stem, words.DIXON) or len(siblings) > 1 else None


def role_of(stack: Stack, study: Sequence[Stack]) -> Role | None:
    """None for an ordinary image. Both ORIGINAL and DERIVED can be either, so they count last."""
    image_type, description = stack.first.image_type, plain(stack.description)
    if stack.is_scout or "LOCALIZER" in image_type:
        return Role.LOCALISER
    kind = _image_kind(stack, study)
    roles = {kind, *meanings(description, words.ROLES)}
    if role := next((role for role in Role if role in roles and role != Role.REFORMAT), None):
        return role
    is_secondary = image_type[:2] == ("DERIVED", "SECONDARY") and not (kind or is_vouched_for(stack))
    return Role.REFORMAT if Role.REFORMAT in roles or is_secondary else None


def is_vouched_for(stack: Stack) -> bool:
    """Whether it is an original, or something explains why a diagnostic image is marked DERIVED."""
    frame = stack.first
    text = plain(" ".join((stack.description, *frame.image_type)))
    is_lossy = frame.text("LossyImageCompression") == "01" or says(plain(frame.text("DerivationDescription")), "lossy")
    is_dixon = says(text, words.DIXON) or words.image_kind(frame.image_type[2:]) in ("water", "in phase")
    return "DERIVED" not in frame.image_type[:1] or is_lossy or is_dixon or says(text, words.DIAGNOSTIC_THOUGH_DERIVED)


def is_3d(stack: Stack) -> bool:
    stated = stack.first.text("MRAcquisitionType").upper()
    return stated == "3D" if stated else says(plain(stack.description), words.SPIN_ECHO_3D)


def is_uncorrected(stack: Stack) -> bool:
    """Whether this is the copy that a scanner keeps from before its distortion correction or filter."""
    return says(plain(stack.description), words.UNCORRECTED)


def _is_enhanced_by_gadolinium(stack: Stack) -> bool:
    agent = plain(stack.first.text("ContrastBolusAgent"))
    is_given = (bool(agent) and not says(agent, words.NO_AGENT)) or bool(stack.first.get("ContrastBolusAgentSequence"))
    return is_given or says(_affirmed(stack, words.GADOLINIUM), words.GADOLINIUM) or "+C" in stack.description.upper()


def _affirmed(stack: Stack, entries: str) -> str:
    """The description, less those of `entries` that it denies, as `non fat sat` does."""
    return words.without(plain(stack.description), entries, before=rf"\b{words.pattern(words.NEGATIONS)} ")


def _is_fat_suppressed(stack: Stack, study: Sequence[Stack]) -> bool:
    if (kind := _image_kind(stack, study)) in words.DIXON_IMAGES:
        return kind == "water"
    frame = stack.first
    options = plain(" ".join((*frame.words("ScanOptions"), frame.text("SpectrallySelectedSuppression"))))
    text = words.without(f"{_affirmed(stack, words.FAT_SUPPRESSION)} {options}", words.NO_FAT_SUPPRESSION)
    return says(text, words.FAT_SUPPRESSION) or frame.text("SpectrallySelectedExcitation") == "WATER"


def _weighting(stack: Stack) -> str | None:
    """ "t1", "t2" or "pd". Timings decide where they are plain, and the name or the agent where they are not."""
    frame = stack.first
    echo, repetition = frame.echo_time or 0, frame.number("RepetitionTime") or 0
    names = meanings(plain(stack.description), words.WEIGHTINGS)
    names = names or meanings(plain(frame.text("AcquisitionContrast")), words.WEIGHTINGS)
    name = names[0] if len(names) == 1 else None
    by_echo = "t2" if echo >= _LONG_ECHO else "pd"
    if name == "t1" and echo < _SHORT_ECHO and _is_enhanced_by_gadolinium(stack):  # many slices lengthen its TR
        return name
    if echo and (repetition >= _LONG_REPETITION or (echo >= _LONG_ECHO and name != "pd") or set(names) == {"pd", "t2"}):
        return by_echo
    if 0 < repetition < _SHORT_REPETITION and echo < _SHORT_ECHO and not (is_3d(stack) and name):
        return "t1"
    if name:
        return name
    if _is_enhanced_by_gadolinium(stack) and repetition < _LONG_REPETITION and echo < 1.5 * _SHORT_ECHO:
        return "t1"
    if not (echo and repetition):
        return None
    is_t1 = repetition < 1100 if echo < _SHORT_ECHO else repetition < _SHORT_REPETITION and not is_3d(stack)
    return "t1" if is_t1 else by_echo


def contrast_of(stack: Stack, study: Sequence[Stack]) -> str | None:
    """One of `CONTRASTS`, or None if nothing tells."""
    frame = stack.first
    text = plain(f"{stack.description} {frame.text('AcquisitionContrast')}")
    sequence = set(frame.words("ScanningSequence", "EchoPulseSequence"))
    inversion = frame.number("InversionTime", "InversionTimes") or 0
    is_inverted = "IR" in sequence or frame.text("InversionRecovery") == "YES" or not sequence
    is_spectral = says(text, "*spair, *spir, special, aspir")  # these invert the fat alone
    if says(text, words.DIFFUSION) or "DIFFUSION" in frame.image_type or frame.number("DiffusionBValue"):
        return "diffusion"
    if (says(text, words.FLAIR) or inversion > _FLAIR_INVERSION) and not says(text, "t1"):
        return "flair"
    if says(text, words.GRADIENT_ECHO) or "T2*" in stack.description.upper():
        return "gradient_echo"
    if sequence & {"GR", "GRADIENT"} and "SE" not in sequence:
        return "gradient_echo"
    if is_inverted and inversion > _STIR_INVERSION[1] and not is_spectral:
        return "t1"
    if says(text, words.STIR) or (is_inverted and inversion > _STIR_INVERSION[0] and not is_spectral):
        return "stir"
    weighting = _weighting(stack)
    return f"{weighting}_fs" if weighting and _is_fat_suppressed(stack, study) else weighting
