"""Writing a volume as a classic MR series, for the phantoms."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.uid import MRImageStorage, generate_uid

from mskmri.io.dicom.headers import LPS_TO_RAS
from mskmri.io.geometry import spacings

# Type 2 attributes of the patient and the study: each must be present, and may be empty.
TYPE_2 = (
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID",
    "AccessionNumber", "ReferringPhysicianName",
)  # fmt: skip
_MR_DEFAULTS = {
    "SOPClassUID": MRImageStorage,
    "Modality": "MR",
    "ImageType": ["ORIGINAL", "PRIMARY", "OTHER"],
    "ScanningSequence": "SE",
    "SequenceVariant": "NONE",
    "MRAcquisitionType": "2D",
    "PatientPosition": "FFS",
    **dict.fromkeys((*TYPE_2, "Manufacturer", "ScanOptions", "PositionReferenceIndicator", "Laterality"), ""),
    **dict.fromkeys(("EchoTime", "RepetitionTime", "EchoTrainLength", "SeriesNumber")),
}


def _decimals(values: Any) -> list[str]:
    return [f"{value:.7f}" for value in values]


def write_series(folder: Path, voxels: np.ndarray, affine: np.ndarray, **tags: Any) -> list[Path]:
    """Write uint16 `voxels` (column, row, slice) with a RAS `affine`. `tags` must give the StudyInstanceUID."""
    folder.mkdir(parents=True, exist_ok=True)
    lps, spacing = LPS_TO_RAS @ affine, spacings(affine)
    image: Any = Dataset()
    image.update(_MR_DEFAULTS | tags)
    image.SeriesInstanceUID = generate_uid(entropy_srcs=[image.StudyInstanceUID, str(image.SeriesNumber)])
    image.FrameOfReferenceUID = generate_uid(entropy_srcs=[image.StudyInstanceUID])
    image.ImageOrientationPatient = _decimals([*lps[:3, 0] / spacing[0], *lps[:3, 1] / spacing[1]])
    image.PixelSpacing, image.SliceThickness = _decimals(spacing[1::-1]), f"{spacing[2]:.3f}"
    paths = [folder / f"IM{index + 1:04d}.dcm" for index in range(voxels.shape[2])]
    for index, path in enumerate(paths):
        image.set_pixel_data(np.ascontiguousarray(voxels[..., index].T), "MONOCHROME2", 16, generate_instance_uid=False)
        image.SOPInstanceUID = generate_uid(entropy_srcs=[image.SeriesInstanceUID, f"/{index}"])
        image.InstanceNumber, image.ImagePositionPatient = index + 1, _decimals((lps @ [0, 0, index, 1])[:3])
        image.save_as(path, enforce_file_format=True)
    return paths
