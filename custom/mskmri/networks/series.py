"""Which series each slice belongs to, where the slices of several follow each other.

These take `lengths`, the slice count of each series, on the CPU. No count becomes a Python number, so an exported graph
takes any number of series.
"""

import torch


def series_of(count: int, lengths: torch.Tensor | None) -> torch.Tensor:
    """The number of each slice's series, (count,)."""
    slices = torch.arange(count)
    if lengths is None:
        return torch.zeros_like(slices)
    return (slices[:, None] >= lengths.flatten().cumsum(0)).sum(dim=1)


def same_series(count: int, lengths: torch.Tensor | None) -> torch.Tensor:
    """(count, count): whether two slices are of one series."""
    series = series_of(count, lengths)
    return series[:, None] == series


def place_in_series(same: torch.Tensor) -> torch.Tensor:
    """Each slice's number in its own series, from 1."""
    slices = torch.arange(same.shape[0], device=same.device)
    return (same & (slices[:, None] >= slices)).sum(dim=1)
