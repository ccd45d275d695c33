"""Seeded splits that are stratified by class and never part a patient's exams."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mskmri.console import some
from mskmri.datasets.records import LEFT_OUT, Listing
from mskmri.datasets.sheets import column_key
from mskmri.errors import UserError
from mskmri.spelling import canonical

Part = TypeVar("Part")
Class = tuple[int, int]  # a finding's number, and that of one of its classes


def linked_groups(keys: Sequence[Iterable[str]]) -> list[int]:
    """Number the exams so that any two that share one of their `keys` (patient, pixels) get the same number."""
    firsts: dict[str, int] = {}
    pairs = np.array([(i, firsts.setdefault(key, i)) for i, own in enumerate(keys) for key in own])
    links = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(keys), len(keys)))
    return connected_components(links, directed=False)[1].tolist()


def hold_out(listing: Listing, test_on: Mapping[str, str]) -> None:
    """Make the rows with these values the test split. Rows that the table itself marks as test are never trained on."""
    is_held_out = [True] * len(listing.records)
    for column, wanted in test_on.items():
        cells = [record.columns.get(column_key(column)) for record in listing.records]
        if not any(cells):
            raise UserError(f"--test_on names {column}, but {listing.source} has no values in such a column.")
        values = {canonical(value) for value in wanted.split("|")}
        present = set(map(canonical, cells))
        if absent := [value for value in wanted.split("|") if canonical(value) not in present]:
            values_held = some(sorted(set(filter(None, cells))), 10)
            raise UserError(f"--test_on {column}={wanted}: no row has {absent[0]}. That column holds {values_held}.")
        is_held_out = [held and canonical(cell) in values for held, cell in zip(is_held_out, cells, strict=True)]
    if not any(is_held_out):
        raise UserError("no row has all the values of --test_on. Give one column, as in --test_on site=C.")
    listing.test_on = ", ".join(f"{column}={wanted}" for column, wanted in test_on.items())
    for record, held in zip(listing.records, is_held_out, strict=True):
        record.split = "test" if held else LEFT_OUT if record.split == "test" else record.split or "train"
        record.yields_to_test = not held


def stratified_split(
    labels: Sequence[Sequence[Class]],
    groups: Sequence[int],
    shares: Mapping[Part, float],
    seed: int,
    present: Collection[tuple[Part, Class]] = (),
) -> list[Part]:
    """Each exam's part. Parts get their `shares` of each class, and every class if it has enough groups.

    `labels` has each exam's known classes. A group goes where the rarest of its classes is most wanted.
    `present` names the (part, class) pairs that are already served by exams outside these.
    scikit-learn's grouped splitter makes equal folds only, and may leave a rare class out of one.
    """
    members: dict[int, Counter[Class]] = defaultdict(Counter)
    for own, group in zip(labels, groups, strict=True):
        members[group].update(own or [(-1, 0)])
    totals = Counter(label for counts in members.values() for label in counts.elements())
    rarest = {group: min(counts, key=lambda label: (totals[label], label)) for group, counts in members.items()}
    order = list(members)
    random.Random(seed).shuffle(order)
    order.sort(key=lambda group: (totals[rarest[group]], rarest[group]))

    filled: dict[Part, Counter[Class]] = {part: Counter() for part in shares if shares[part] > 0}
    chosen: dict[int, Part] = {}
    for group in order:
        label, size = rarest[group], members[group][rarest[group]]
        chosen[group] = min(
            filled,
            key=lambda p: (filled[p][label] > 0 or (p, label) in present, (filled[p][label] + size / 2) / shares[p]),
        )
        filled[chosen[group]] += members[group]
    return [chosen[group] for group in groups]
