"""Single DICOM files: telling them from others, parsing them within bounds, and finding whose a damaged one is."""

from __future__ import annotations

import io
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement, convert_raw_data_element
from pydicom.dataset import FileMetaDataset
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.tag import Tag

from mskmri.errors import UserError
from mskmri.io.volume import MAX_HEADER_BYTES
from mskmri.spelling import natural_key

MR_IMAGE_CLASSES = (uid.MRImageStorage, uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage)
_SUFFIXES = (".dcm", ".ima", ".dicom")
_INSTANCE_NUMBER, _PIXEL_DATA = 0x00200013, 0x7FE00008
_REPEATED = {
    keyword: Tag(keyword)
    for keyword in (
        "ImageOrientationPatient", "ImageType", "EchoTime", "SOPClassUID", "StudyInstanceUID", "SeriesInstanceUID",
    )
}  # fmt: skip


def _is_numbered(path: Path) -> bool:
    """Named as scanners name slices: `IM0001`, `MR.12` or a UID."""
    return any(map(str.isdigit, path.name)) and (not path.suffix or path.suffix[1:].isdigit())


def looks_like_dicom(path: Path) -> bool:
    """Whether this is DICOM, or what is left of it. An empty file counts, or a lost end slice would go unseen."""
    if path.name.upper() == "DICOMDIR":
        return False
    if path.suffix.lower() in _SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            start = file.read(132)
    except OSError:
        start = b""
    if start[128:] == b"DICM" or (start[:2] in (b"\x08\x00", b"\x02\x00") and start[3:4] == b"\x00"):
        return True
    return _is_numbered(path) and not start[:128].strip(b"\0")


def _parse(path: Path, stop: Callable[..., bool] | None, pixel_bytes: int = 0) -> Dataset:
    with path.open("rb") as file:
        is_deflated = uid.DeflatedExplicitVRLittleEndian.encode() in file.read(4096)
        file.seek(0)
        if is_deflated:
            read_preamble(file, force=True)
            meta = FileMetaDataset(read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2))
            if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
                return _inflate(file, meta, stop, pixel_bytes)
            file.seek(0)
        return read_partial(file, stop, force=True)


def _inflate(file: BinaryIO, meta: FileMetaDataset, stop: Callable[..., bool] | None, pixel_bytes: int) -> Dataset:
    """pydicom would inflate all of a file, however large, before it looks at the header."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    content = inflater.decompress(file.read(), MAX_HEADER_BYTES + pixel_bytes)
    if stop is None and not inflater.eof:
        raise UserError("it is cut short, or unpacks to far more than its header declares")
    dataset = read_dataset(io.BytesIO(content), False, True, stop_when=stop or (lambda tag, *_: tag == 0))
    dataset.file_meta = meta
    return dataset


def read_header(path: Path) -> Dataset:
    return _parse(path, lambda tag, *_: not 0 < int(tag) < _PIXEL_DATA)  # pydicom's own tags are slow to compare


def read_whole(path: Path, pixel_bytes: int) -> Dataset:
    """`pixel_bytes` is the size that the header declares."""
    dataset = _parse(path, None, pixel_bytes)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian  # the default of a file with no preamble
    return dataset


@lru_cache(maxsize=256)
def _parsed(raw: RawDataElement) -> Any:
    return convert_raw_data_element(raw).value


def value_of(header: Dataset, keyword: str) -> Any:
    """`header.get(keyword)`, with the numbers and codes that every file of a series repeats parsed only once."""
    raw = header.get_item(_REPEATED[keyword]) if keyword in _REPEATED else None
    return _parsed(raw._replace(value_tell=0)) if isinstance(raw, RawDataElement) else header.get(keyword)


def sop_class(header: Dataset) -> str | None:
    return value_of(header, "SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID")


def sop_instance(header: Dataset) -> str | None:
    return header.get("SOPInstanceUID") or header.file_meta.get("MediaStorageSOPInstanceUID")


def is_other_object(header: Dataset) -> bool:
    """Whether a file without an image was never meant to have one, as a report or a directory is not."""
    kind = uid.UID(sop_class(header) or "")
    if kind.type == "SOP Class":
        return kind not in MR_IMAGE_CLASSES
    return kind.is_valid and not any(known.startswith(kind) for known in MR_IMAGE_CLASSES) and "Modality" in header


class Instance(NamedTuple):
    """Where a file belongs."""

    study_uid: str
    patient: str
    series_uid: str
    uid: str
    number: int | None
    is_slice: bool  # one classic MR image
    accession: str

    @property
    def study(self) -> str:
        """Some anonymisers give every patient the same study UID."""
        return f"{self.study_uid}/{self.patient}"

    @classmethod
    def of(cls, header: Dataset) -> Instance:
        number = str(header.get("InstanceNumber", ""))
        return cls(
            str(value_of(header, "StudyInstanceUID") or ""),
            str(header.get("PatientID") or ""),
            str(value_of(header, "SeriesInstanceUID") or ""),
            str(sop_instance(header)),
            int(number) if number.isdigit() else None,
            sop_class(header) == uid.MRImageStorage,
            str(header.get("AccessionNumber") or "").strip(),
        )


def identify(path: Path) -> Instance | None:
    """From the start of a file's header. None for an object that belongs to no series, such as a directory.

    Raises:
        UserError: the file is damaged, or ends before it says where it belongs.
    """
    passed: list[int] = []

    def stop(tag: int, *_: object) -> bool:
        passed.append(int(tag))
        return not 0 < passed[-1] <= _INSTANCE_NUMBER

    with suppress(Exception):  # pydicom raises many kinds on a damaged header
        header = _parse(path, stop)
        if ("SeriesInstanceUID" in header or "SeriesNumber" in header) and max(passed) > _INSTANCE_NUMBER:
            return Instance.of(header)
        if is_other_object(header):
            return None
    raise UserError(f"{path.name} is truncated, damaged or not DICOM")


def sort_out(path: Path) -> Instance | bool:
    """Where a file belongs or, if that cannot be said, whether it is damaged DICOM."""
    try:
        return (looks_like_dicom(path) and identify(path)) or False
    except UserError:
        return True


def owners(damaged: Iterable[Path], instances: Mapping[Path, Instance]) -> dict[Path, list[Instance]]:
    """For each damaged file, an instance of each series in its folder that it may have been part of, if any shows it.

    That is a series that is named next to it and lacks a number, or else the one that is named just before it, or else
    any that lacks its first number.
    """
    by_name = {(path.parent, *natural_key(path.name)): instance for path, instance in instances.items()}
    numbers: dict[str, set[int]] = defaultdict(set)
    for instance in instances.values():
        if instance.number is not None:
            numbers[instance.series_uid].add(instance.number)
    headless = {path: i for path, i in instances.items() if i.number == 2 and 1 not in numbers[i.series_uid]}

    def neighbours(path: Path, step: int) -> list[Instance]:
        key = natural_key(path.name)
        names = [(path.parent, *key[:i], key[i] + step, *key[i + 1 :]) for i in reversed(range(1, len(key), 2))]
        return [by_name[name] for name in names if name in by_name][:1]

    found = {}
    for path in damaged:
        before, after = neighbours(path, -1), neighbours(path, 1)
        lacking = [i for i in after if i.number and i.number > 1 and i.number - 1 not in numbers[i.series_uid]]
        found[path] = lacking or before or [i for other, i in headless.items() if other.parent == path.parent]
    return found
