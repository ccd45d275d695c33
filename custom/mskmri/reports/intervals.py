"""95% intervals: from a bootstrap over patients, in which a resample is a weight for each exam, or exact ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from scipy.stats import binomtest

RESAMPLES = 2000
_CELLS_AT_ONCE = 10**6


def resamples(patients: np.ndarray, count: int = RESAMPLES, seed: int = 0) -> Iterator[np.ndarray]:
    """Blocks of weights (R, n): how often each exam's patient is drawn."""
    _, owner = np.unique(patients, return_inverse=True)
    size, random = owner.max() + 1, np.random.default_rng(seed)
    block = max(1, _CELLS_AT_ONCE // len(owner))
    for start in range(0, count, block):
        yield random.multinomial(size, np.full(size, 1 / size), min(block, count - start))[:, owner].astype(float)


def percentile_interval(values: np.ndarray) -> list[float] | None:
    """None where it would mislead: most resamples lack a class, or nearly all agree, as when nothing was wrong."""
    defined = values[np.isfinite(values)]
    if len(defined) < len(values) / 2:
        return None
    low, high = np.percentile(defined, [2.5, 97.5]).tolist()
    return [low, high] if high - low > 1e-9 else None


@np.errstate(divide="ignore", invalid="ignore")
def estimate(metric: Callable[[np.ndarray], np.ndarray], patients: np.ndarray) -> tuple[float | None, list | None]:
    """A metric of weights, and its interval."""
    if not len(patients) or not np.isfinite(value := metric(np.ones((1, len(patients))))[0]):
        return None, None
    return float(value), percentile_interval(np.concatenate([metric(weights) for weights in resamples(patients)]))


def exact_interval(is_right: np.ndarray, patients: np.ndarray) -> list[float]:
    """Clopper and Pearson's, for a share. Where all exams agree, each patient counts once."""
    count = len(set(patients)) if is_right.all() or not is_right.any() else len(is_right)
    low, high = binomtest(round(is_right.mean() * count), count).proportion_ci()
    return [float(low), float(high)]
