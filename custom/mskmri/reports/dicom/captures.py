"""Heatmaps as secondary captures. Each stands alone: it says what it shows, and names the images that it is of."""

from __future__ import annotations

import itertools
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import highdicom as hd
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset
from pydicom.sr.codedict import codes

from mskmri.datasets.prepared import PreparedExam
from mskmri.inference.explain.explainer import Explanation
from mskmri.inference.predict import Answer
from mskmri.io.geometry import letters
from mskmri.model.trained import Model
from mskmri.reports.dicom.report import conclusion
from mskmri.reports.dicom.sources import RESEARCH_USE, Sources, naming_the_algorithm, series_tags, subject_of
from mskmri.reports.pages import overlay, to_bytes

_SERIES_NUMBER = 9902
_LEAST_WIDTH = 320  # at which the caption can be read
_CHARACTERS = 48  # in a line of the caption


def heatmap_series(explanation: Explanation, answer: Answer, model: Model, sources: Sources) -> Sequence[Dataset]:
    """The slices as the network saw them, each with its map on top and a caption beneath. None is left mirrored."""
    exam, (_, right, bottom, left) = explanation.exam, letters(explanation.exam.affine)
    greys, heats = to_bytes(explanation.slices), to_bytes(explanation.maps)
    if exam.info.is_mirrored and exam.info.plane != "sagittal":
        greys, heats, right = greys[..., ::-1], heats[..., ::-1], left
    zoom = math.ceil(_LEAST_WIDTH / greys.shape[2])
    size = [zoom * greys.shape[2], zoom * greys.shape[1]]
    caption = _caption(answer, model, sources, size[0])
    images = []
    for number, (grey, heat) in enumerate(zip(greys, heats, strict=True)):
        picture = overlay(grey, heat).resize((size[0], size[1]), Image.Resampling.BILINEAR)
        tags = series_tags(
            "heatmap", _SERIES_NUMBER, model, sources, (answer.finding.name, exam.facts.fingerprint), number
        )
        with warnings.catch_warnings(action="ignore"):
            image = hd.sc.SCImage(
                pixel_array=np.vstack([np.asarray(picture), caption]),
                photometric_interpretation="RGB",
                bits_allocated=8,
                coordinate_system="PATIENT",
                patient_orientation=[letter.translate(str.maketrans("SI", "HF")) for letter in (right, bottom)],
                study_instance_uid=sources.study,
                instance_number=number + 1,
                **tags,
            )
        image.DerivationDescription = f"Heatmap: {explanation.method}. {RESEARCH_USE}"
        image.ImageComments = f"{conclusion(answer, model, sources)} {_probabilities(answer)}. {RESEARCH_USE}"
        image.SourceImageSequence = _source_images(exam, number, sources)
        image.Laterality = sources.side[:1].upper() or None
        images.append(sources.adopt(naming_the_algorithm(image, model), "BodyPartExamined"))
    return images


def _probabilities(answer: Answer) -> str:
    pairs = list(zip(answer.finding.classes, answer.probabilities, strict=True))[1:]
    return "Probability of " + ", of ".join(f"{name} {p:.2f}" for name, p in pairs)


def _caption(answer: Answer, model: Model, sources: Sources, width: int) -> np.ndarray:
    texts = [
        f"{subject_of(answer.finding.name, model, sources)}: {answer.prediction}",
        _probabilities(answer),
        RESEARCH_USE,
    ]
    lines, size = [line for text in texts for line in textwrap.wrap(text, _CHARACTERS)], width // 25
    caption = Image.new("RGB", (width, (len(lines) + 1) * (size + 3)))
    for number, line in enumerate(lines):
        ImageDraw.Draw(caption).text((4, 4 + number * (size + 3)), line, font=ImageFont.load_default(size))
    return np.asarray(caption)


def _source_images(exam: PreparedExam, number: int, sources: Sources) -> list[Dataset]:
    """Those that the slice with this number passes through: one, unless it was averaged or cut in another plane."""
    assert exam.info.grid is not None
    rows, columns = exam.image.shape[2:]
    corners = [(*corner, 1) for corner in itertools.product((number - 0.4, number + 0.4), (0, rows), (0, columns))]
    places = (np.linalg.inv(exam.info.grid.affine) @ exam.affine @ np.transpose(corners))[2].round().clip(0)
    frames: dict[Path, list[int]] = defaultdict(list)
    for path, frame in exam.info.sources[int(places.min()) : int(places.max()) + 1]:
        frames[path] += [] if frame is None else [frame + 1]
    references = []
    for path, numbers in frames.items():
        reference, header = Dataset(), sources.header_of[path]
        reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = header.SOPClassUID, header.SOPInstanceUID
        reference.PurposeOfReferenceCodeSequence = [
            hd.sr.CodedConcept.from_code(codes.DCM.SourceImageForImageProcessingOperation)
        ]
        if numbers:
            reference.ReferencedFrameNumber = numbers
        references.append(reference)
    return references
