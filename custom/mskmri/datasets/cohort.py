"""The audit that training and `mskmri check` share: read every exam, split the cohort, and find what would spoil it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from mskmri.console import aligned, log, some
from mskmri.datasets.cache import Entry, ExamCache
from mskmri.datasets.layouts import Listing
from mskmri.datasets.prepared import Refusal
from mskmri.datasets.records import SPLITS, Record
from mskmri.datasets.splits import linked_groups, stratified_split
from mskmri.datasets.tables import raise_problems
from mskmri.errors import NotAccepted, UserError

DEFAULT_SHARES = {"train": 0.7, "val": 0.15, "test": 0.15}


class Cohort:
    """A dataset's readable exams, each with a split.

    Test exams are read only to find their pixels or patient in another split.

    Args:
        shares: of each split, where the dataset gives none. Without `val`, that share is taken from `train`.
        earlier: by fingerprint, the split that exams had for the starting weights. A made split leaves them there.
        accept: the objections to an exam that do not count as a problem.

    Attributes:
        problems: what would stop or spoil training.
        warnings: what is worth knowing.
        is_split: whether the dataset came with splits of its own.
    """

    def __init__(
        self,
        listing: Listing,
        cache: ExamCache,
        classes: Sequence[str],
        *,
        seed: int = 42,
        shares: Mapping[str, float] = DEFAULT_SHARES,
        earlier: Mapping[str, str] | None = None,
        accept: Collection[str] | None = None,
    ) -> None:
        if set(shares) != set(SPLITS) or min(shares["train"], shares["val"]) <= 0 or shares["test"] < 0:
            raise UserError(f"split_shares needs train and val above 0 and test at 0 or more, not {dict(shares)}.")
        self.listing, self.cache, self.classes = listing, cache, list(classes)
        self.problems, self.warnings = listing.problems + listing.missing, list[str]()
        self.is_split = any(record.split for record in listing.records)
        results = cache.fill([record for record in listing.records if record.image.exists()])
        self.refusals = [result for result in results if isinstance(result, Refusal)]
        self.problems += [f"{refusal.record.where}: {refusal.reason}" for refusal in self.refusals]
        self.unlabelled = [result for result in results if isinstance(result, Entry) and result.record.label is None]
        self.entries = [result for result in results if isinstance(result, Entry) and result.record.label is not None]
        self.accepted: set[str] = set()
        for entry in self.entries:
            self.accepted.update(objection.cause for objection in entry.facts.objections)
            if refused := [objection for objection in entry.facts.objections if objection.cause not in (accept or ())]:
                self.problems.append(f"{entry.record.where}: {NotAccepted(refused)}")
        if self.entries:
            self._name_patients()
            patients, pixels = ([e.record.group for e in self.entries], [e.facts.fingerprint for e in self.entries])
            for entry, group in zip(self.entries, linked_groups(patients, pixels), strict=True):
                entry.group = group
            if len(sizes := {tuple(entry.facts.size) for entry in self.entries}) > 1:
                self.problems.append(f"preprocessing leaves slices of {len(sizes)} sizes; end it with ResizeSlicesd")
            self._split(seed, shares, earlier or {})
            self._find_leaks()
            self._find_missing_classes()

    def part(self, split: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.record.split == split]

    def counts(self, split: str) -> list[int]:
        labels = Counter(entry.record.label for entry in self.part(split))
        return [labels[number] for number in range(len(self.classes))]

    @property
    def class_counts(self) -> list[int]:
        """Of the training split. All ones while there is no dataset, so that a config can be inspected."""
        return self.counts("train") if self.entries else [1] * len(self.classes)

    def summary(self) -> str:
        rows: list[list] = [["split", *self.classes, "exams", "patients"]]
        for split in SPLITS:
            part = self.part(split)
            rows.append([split, *self.counts(split), len(part), len({entry.record.group for entry in part})])
        notes = [f"Note: {warning}." for warning in self.warnings]
        return "\n".join([f"{self.listing.source} ({self.listing.layout})", aligned(rows), *notes])

    def _name_patients(self) -> None:
        self._from_headers = [entry for entry in self.entries if not entry.record.patient and entry.facts.patient]
        in_table = defaultdict(set)  # what other rows call the patient of a DICOM id
        for entry in self.entries:
            if entry.record.patient:
                in_table[entry.facts.patient].add(entry.record.patient)
        for entry in self._from_headers:
            names = in_table[entry.facts.patient]
            entry.record.patient = min(names) if len(names) == 1 else entry.facts.patient
        if blank := [e.record.where for e in self.entries if e.record.patient_is_blank and not e.record.patient]:
            self.problems.append(
                f"the patient id is empty in {some(blank)}, as under a merged cell that was saved as CSV, so a patient "
                "could end up in two splits; fill it in, or write ? where it is unknown"
            )
        if unknown := sum(not entry.record.patient for entry in self.entries):
            which = "each exam is" if unknown == len(self.entries) else f"each of {unknown} exams is"
            self.warnings.append(f"with no patient_id or DICOM PatientID, {which} taken as its own patient")

    def _split(self, seed: int, shares: Mapping[str, float], earlier: Mapping[str, str]) -> None:
        if not self.part("val"):
            if self.is_split:
                share = self.listing.validation_share or shares["val"] / (shares["train"] + shares["val"])
                shares = {"train": 1 - share, "val": share}
            pool = [entry for entry in self.entries if entry.record.split != "test"]
            _assign(pool, shares, seed, earlier)
            if earlier and 0 in self.counts("train") + self.counts("val"):
                _assign(pool, shares, seed, {})
        if reused := sum(earlier.get(entry.facts.fingerprint) == "train" for entry in self.part("val")):
            self.warnings.append(f"the starting weights were trained on {reused} validation exams, which flatters them")

    def _sharing(self, key: Callable[[Entry], str | None]) -> list[list[Record]]:
        groups = defaultdict(list)
        for entry in self.entries:
            groups[key(entry)].append(entry.record)
        return [records for value, records in groups.items() if value and len(records) > 1]

    def _find_leaks(self) -> None:
        def places(records: list[Record]) -> str:
            by_split = {split: [r.where for r in records if r.split == split] for split in SPLITS}
            return "; ".join(f"{split}: {some(names, 3)}" for split, names in by_split.items() if names)

        for records in self._sharing(lambda entry: entry.record.group):
            if len({record.split for record in records}) > 1:
                self.problems.append(
                    f"patient {records[0].patient} is in more than one split ({places(records)}); "
                    f"keep each patient in one{self._header_hint()}"
                )
        copies = []
        for records in self._sharing(lambda entry: entry.facts.fingerprint):
            names = some([record.where for record in records])
            if len({record.split for record in records}) > 1:
                self.problems.append(f"the same pixels are in more than one split ({places(records)}); keep one copy")
            elif len({record.label for record in records}) > 1:
                self.problems.append(f"{names} have the same pixels and different labels; keep the right one")
            else:
                copies.append(names.replace(", ", " = "))
        if copies:
            self.warnings.append(f"some exams are duplicates within a split, and count twice: {some(copies)}")

    def _find_missing_classes(self) -> None:
        for number, name in enumerate(self.classes):
            lacking = [split for split in SPLITS if not self.counts(split)[number]]
            own = [entry.group for entry in self.entries if entry.record.label == number]
            if needed := [split for split in lacking if split != "test"]:
                self.problems.append(
                    f"the class {name} is missing from {' and '.join(needed)}: it has {len(own)} readable exams of "
                    f"{len(set(own))} patients; add exams, or change the split or --classes{self._header_hint()}"
                )
            elif lacking and self.part("test"):
                self.warnings.append(f"the class {name} is missing from test, so its metrics will be undefined")

    def _header_hint(self) -> str:
        ids = Counter(entry.record.group for entry in self._from_headers)
        if max(ids.values(), default=0) <= max(2, len(self.entries) // 4):
            return ""
        return " (many exams share one DICOM PatientID: if it is a placeholder, add a patient_id column)"


def _assign(pool: Sequence[Entry], shares: Mapping[str, float], seed: int, earlier: Mapping[str, str]) -> None:
    """A group with a known exam stays where that was, in training before all else."""
    known = [(earlier.get(entry.facts.fingerprint), entry.group) for entry in pool]
    pinned = {group: split for split in reversed(SPLITS) if shares.get(split) for was, group in known if was == split}
    present = {(pinned[entry.group], entry.record.label or 0) for entry in pool if entry.group in pinned}
    free = [entry for entry in pool if entry.group not in pinned]
    parts = iter(stratified_split([e.record.label or 0 for e in free], [e.group for e in free], shares, seed, present))
    for entry in pool:
        entry.record.split = pinned.get(entry.group) or next(parts)


def fit_for_training(cohort: Cohort) -> Cohort:
    """`cohort`, or one error that lists every problem."""
    raise_problems(cohort.listing.source or "", cohort.problems)
    if cohort.entries:
        log.info(cohort.summary())
    return cohort
