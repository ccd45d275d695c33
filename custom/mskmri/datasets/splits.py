"""Seeded splits that are stratified by class and never part a patient's exams."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Part = TypeVar("Part")


def linked_groups(*keys: Sequence[str]) -> list[int]:
    """Number the exams so that any two that share a value in one of `keys` (patient, pixels) get the same number."""
    count = len(keys[0])
    firsts: list[int] = []
    for values in keys:
        seen: dict[str, int] = {}
        firsts += [seen.setdefault(value, i) for i, value in enumerate(values)]
    links = coo_array((np.ones(len(firsts)), (list(range(count)) * len(keys), firsts)), shape=(count, count))
    return connected_components(links, directed=False)[1].tolist()


def stratified_split(
    labels: Sequence[int],
    groups: Sequence[int],
    shares: Mapping[Part, float],
    seed: int,
    present: Collection[tuple[Part, int]] = (),
) -> list[Part]:
    """Each exam's part. Parts get their `shares` of each class, and every class if it has enough groups.

    `present` names the (part, class) pairs that are already served by exams outside these.
    scikit-learn's grouped splitter makes equal folds only, and may leave a rare class out of one.
    """
    totals = Counter(labels)
    members: dict[int, Counter[int]] = defaultdict(Counter)
    for label, group in zip(labels, groups, strict=True):
        members[group][label] += 1
    rarest = {group: min(counts, key=lambda label: (totals[label], label)) for group, counts in members.items()}
    order = list(members)
    random.Random(seed).shuffle(order)
    order.sort(key=lambda group: (totals[rarest[group]], rarest[group]))

    filled: dict[Part, Counter[int]] = {part: Counter() for part in shares if shares[part] > 0}
    chosen: dict[int, Part] = {}
    for group in order:
        label, size = rarest[group], members[group][rarest[group]]
        chosen[group] = min(
            filled,
            key=lambda p: (filled[p][label] > 0 or (p, label) in present, (filled[p][label] + size / 2) / shares[p]),
        )
        filled[chosen[group]] += members[group]
    return [chosen[group] for group in groups]
