"""The audit that training and `mskmri check` share: read every exam, split the cohort, and find what would spoil it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property

from mskmri.console import aligned, log, some
from mskmri.datasets.cache import Entry, ExamCache
from mskmri.datasets.findings import Labels, output_names
from mskmri.datasets.prepared import Refusal
from mskmri.datasets.records import LEFT_OUT, SPLITS, Listing, Record, blame, raise_problems
from mskmri.datasets.shortcuts import HELPS, Shortcuts, find_shortcuts
from mskmri.datasets.splits import linked_groups, stratified_split
from mskmri.errors import NotAccepted, UserError, bullets

DEFAULT_SHARES = {"train": 0.7, "val": 0.15, "test": 0.15}


class Cohort:
    """A dataset's readable exams, each with a split.

    Test exams are read only to find their pixels or patient in another split.

    Args:
        shares: of each split, where the dataset gives none. Without `val`, that share is taken from `train`.
        earlier: by fingerprint, the split that exams had for the starting weights. A made split leaves them there.
        held_out: the fingerprints of exams that are test exams whatever the dataset says, with their patients' others.
        accept: the objections to an exam that do not count as a problem.
        skip: an exam that is missing, unreadable or objected to is `left_out`, and is no problem.

    Attributes:
        problems: what would stop or spoil training.
        warnings: what is worth knowing.
        is_split: whether the dataset came with splits of its own.
    """

    def __init__(
        self,
        listing: Listing,
        cache: ExamCache,
        findings: Sequence[Labels],
        *,
        seed: int = 42,
        shares: Mapping[str, float] = DEFAULT_SHARES,
        earlier: Mapping[str, str] | None = None,
        held_out: Collection[str] = (),
        accept: Collection[str] | None = None,
        skip: bool = False,
    ) -> None:
        if set(shares) != set(SPLITS) or min(shares["train"], shares["val"]) <= 0 or shares["test"] < 0:
            raise UserError("--split_shares needs all three, as in train=0.8,val=0.2,test=0, and only test may be 0.")
        self.listing, self.cache, self.findings, self.classes = listing, cache, findings, output_names(findings)
        self.problems, self.warnings = list(listing.problems), list[str]()
        self.is_split = any(record.split for record in listing.records)
        self.entries, self.unlabelled, self.accepted = list[Entry](), list[Entry](), set[str]()
        wanted = [record for record in listing.records if record.split != LEFT_OUT]
        self.refusals = [Refusal(record, record.fault) for record in wanted if record.fault]
        for result in cache.fill([record for record in wanted if not record.fault]):
            self._admit(result, accept or ())
        self.left_out = [(refusal.record, refusal.reason) for refusal in self.refusals] if skip else []
        self.could_skip = bool(self.refusals) and not skip
        self._list_absentees(skip)
        if self.entries:
            self._name_patients()
            groups = linked_groups([[entry.record.group, *entry.facts.fingerprints] for entry in self.entries])
            for entry, group in zip(self.entries, groups, strict=True):
                entry.group = group
            if len(sizes := {tuple(entry.facts.size) for entry in self.entries}) > 1:
                self.problems.append(f"preprocessing leaves slices of {len(sizes)} sizes; end it with ResizeSlicesd")
            self._protect_test(set(held_out))
            self._split(seed, shares, earlier or {})
            self._find_leaks()
            self._find_missing_classes()

    def _admit(self, result: Entry | Refusal, accept: Collection[str]) -> None:
        if isinstance(result, Refusal):
            self.refusals.append(result)
        elif refused := [objection for objection in result.facts.objections if objection.cause not in accept]:
            self.refusals.append(Refusal(result.record, str(NotAccepted(refused))))
        else:
            self.accepted.update(objection.cause for objection in result.facts.objections)
            (self.entries if result.record.is_labelled else self.unlabelled).append(result)

    def _list_absentees(self, skip: bool) -> None:
        reasons = [f"{refusal.record.where}: {refusal.reason}" for refusal in self.refusals]
        if reasons and skip and self.entries:
            self.warnings.append(bullets(f"{len(reasons)} exams are left out:", reasons).removesuffix("."))
        elif reasons:
            self.problems += reasons
        if rows := [record.where for record in self.listing.unlabelled]:
            self.warnings.append(f"{len(rows)} rows have no label for any finding, and are not used: {some(rows)}")
        if names := self.listing.unlisted:
            self.warnings.append(f"{len(names)} studies have no row in the table: {some(names)}")
        if self.listing.source and not (self.entries or self.problems):
            self.problems.append("no exam is both labelled and usable; `mskmri check` lists each with the reason")

    def part(self, split: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.record.split == split]

    def counts(self, split: str) -> list[int]:
        """Of each class of each finding."""
        found = Counter(own for entry in self.part(split) for own in entry.record.classes)
        return [found[own] for own in self._all_classes()]

    def _all_classes(self) -> list[tuple[int, int]]:
        return [(i, number) for i, finding in enumerate(self.findings) for number in range(len(finding.classes))]

    @property
    def class_counts(self) -> list[int]:
        """Of the training split. All ones while there is no dataset, so that a config can be inspected."""
        return self.counts("train") if self.entries else [1] * len(self.classes)

    def summary(self) -> str:
        rows: list[list] = [["split", *self.classes, "exams", "patients"]]
        for split in SPLITS:
            part = self.part(split)
            rows.append([split, *self.counts(split), len(part), len({entry.record.group for entry in part})])
        if len(self.findings) > 1:
            rows = [list(row) for row in zip(*rows, strict=True)]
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
        if blank := [e.record for e in self.entries if e.record.patient_is_blank and not e.record.patient]:
            blame(
                self.problems,
                blank,
                f"the patient id is empty in {some([record.where for record in blank])}, as under a merged cell that "
                "was saved as CSV, so a patient could end up in two splits; fill it in, or write ? where it is unknown",
            )
        if unknown := sum(not entry.record.patient for entry in self.entries):
            which = "each exam is" if unknown == len(self.entries) else f"each of {unknown} exams is"
            self.warnings.append(f"with no patient_id or DICOM PatientID, {which} taken as its own patient")

    def _protect_test(self, held_out: set[str]) -> None:
        reserved = {entry.group for entry in self.entries if held_out.intersection(entry.facts.fingerprints)}
        for entry in self.entries:
            if entry.group in reserved:
                entry.record.split, entry.record.yields_to_test = "test", False
        tested = {entry.group for entry in self.part("test")}
        shared = [entry for entry in self.entries if entry.record.yields_to_test and entry.group in tested]
        self.entries = [entry for entry in self.entries if not (entry.record.yields_to_test and entry.group in tested)]
        marked = [record for record in self.listing.records if record.split == LEFT_OUT]
        reasons = {
            "their patient has an exam in the test split": [entry.record for entry in shared],
            "the table marks them as test, and --test_on names others": marked,
        }
        for reason, records in reasons.items():
            self.left_out += [(record, reason) for record in records]
            if records:
                names = some([record.where for record in records])
                self.warnings.append(f"{len(records)} exams are left out, because {reason}: {names}")

    @cached_property
    def shortcuts(self) -> list[Shortcuts | None]:
        """For each finding, over all splits."""
        found = []
        for i, finding in enumerate(self.findings):
            known = [(entry, label) for entry in self.entries if (label := entry.record.label_of(i)) is not None]
            exams, groups = [(e.record, e.facts) for e, _ in known], [entry.group for entry, _ in known]
            found.append(find_shortcuts(exams, [label for _, label in known], groups, finding.classes))
        return found

    def shortcuts_that_reach(self, auc: float) -> list[str]:
        pairs = zip(self.findings, self.shortcuts, strict=True)
        return [f"{finding.column or 'the label'} has an {own}" for finding, own in pairs if own and own.reach(auc)]

    def _split(self, seed: int, shares: Mapping[str, float], earlier: Mapping[str, str]) -> None:
        if not self.part("val"):
            if self.is_split:
                share = self.listing.validation_share or shares["val"] / (shares["train"] + shares["val"])
                shares = {"train": 1 - share, "val": share}
            pool = [entry for entry in self.entries if entry.record.split != "test"]
            _assign(pool, shares, seed, earlier)
            if earlier and 0 in self.counts("train") + self.counts("val"):
                _assign(pool, shares, seed, {})
        if reused := sum(_earlier_split(entry, earlier) == "train" for entry in self.part("val")):
            self.warnings.append(f"the starting weights were trained on {reused} validation exams, which flatters them")

    def _sharing(self, keys: Callable[[Entry], Collection[str]]) -> list[list[Record]]:
        groups = defaultdict(list)
        for i, entry in enumerate(self.entries):
            for key in set(keys(entry)):
                groups[key].append(i)
        shared = dict.fromkeys(tuple(group) for group in groups.values() if len(group) > 1)
        return [[self.entries[i].record for i in group] for group in shared]

    def _find_leaks(self) -> None:
        def places(records: list[Record]) -> str:
            by_split = {split: [r.where for r in records if r.split == split] for split in SPLITS}
            return "; ".join(f"{split}: {some(names, 3)}" for split, names in by_split.items() if names)

        for records in self._sharing(lambda entry: [entry.record.group]):
            if len({record.split for record in records}) > 1:
                blame(
                    self.problems,
                    records,
                    f"patient {records[0].patient} is in more than one split ({places(records)}); "
                    f"keep each patient in one{self._header_hint}",
                )
        copies = []
        for records in self._sharing(lambda entry: entry.facts.fingerprints):
            names = some([record.where for record in records])
            known = {own for record in records for own in record.classes}
            if len({record.split for record in records}) > 1:
                blame(
                    self.problems,
                    records,
                    f"the same pixels are in more than one split ({places(records)}); keep one copy",
                )
            elif len(known) > len({finding for finding, _ in known}):
                blame(self.problems, records, f"{names} have the same pixels and different labels; keep the right one")
            else:
                copies.append(names.replace(", ", " = "))
        if copies:
            self.warnings.append(f"some exams are duplicates within a split, and count twice: {some(copies)}")

    def _find_missing_classes(self) -> None:
        counts = {split: self.counts(split) for split in SPLITS}
        setting = "--findings" if self.findings[0].column else "--classes"
        for number, (name, key) in enumerate(zip(self.classes, self._all_classes(), strict=True)):
            lacking = [split for split in SPLITS if not counts[split][number]]
            own = [entry.group for entry in self.entries if key in entry.record.classes]
            if needed := [split for split in lacking if split != "test"]:
                self.problems.append(
                    f"the class {name} is missing from {' and '.join(needed)}: it has {len(own)} readable exams of "
                    f"{len(set(own))} patients; add exams, or change the split, --split_shares or {setting}"
                    + self._header_hint
                )
            elif lacking and self.part("test"):
                self.warnings.append(f"the class {name} is missing from test, so its metrics will be undefined")

    @cached_property
    def _header_hint(self) -> str:
        ids = Counter(entry.record.group for entry in self._from_headers)
        if max(ids.values(), default=0) <= max(2, len(self.entries) // 4):
            return ""
        return " (many exams share one DICOM PatientID: if it is a placeholder, add a patient_id column)"


def _earlier_split(entry: Entry, earlier: Mapping[str, str]) -> str | None:
    found = {earlier.get(fingerprint) for fingerprint in entry.facts.fingerprints}
    return next((split for split in SPLITS if split in found), None)


def _assign(pool: Sequence[Entry], shares: Mapping[str, float], seed: int, earlier: Mapping[str, str]) -> None:
    """A group with a known exam stays where that was, in training before all else."""
    known = [(_earlier_split(entry, earlier), entry.group) for entry in pool]
    pinned = {group: split for split in reversed(SPLITS) if shares.get(split) for was, group in known if was == split}
    present = {(pinned[e.group], own) for e in pool if e.group in pinned for own in e.record.classes}
    free = [entry for entry in pool if entry.group not in pinned]
    parts = iter(stratified_split([e.record.classes for e in free], [e.group for e in free], shares, seed, present))
    for entry in pool:
        entry.record.split = pinned.get(entry.group) or next(parts)


def fit_for_training(cohort: Cohort) -> Cohort:
    """`cohort`, or one error that lists every problem."""
    if cohort.could_skip and cohort.entries:
        log.info("Note: --skip_unusable true leaves out the exams that are missing or cannot be used.")
    raise_problems(cohort.listing.source or "", cohort.problems)
    if cohort.entries:
        log.info(cohort.summary())
        for text in cohort.shortcuts_that_reach(HELPS):
            log.info(f"Warning: {text}. A model can score that without seeing the finding.")
    return cohort
