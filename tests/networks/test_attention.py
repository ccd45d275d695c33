import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from mskmri import TDistributionSliceAttention


def by_the_paper(maps, literal):
    a, b = maps.mean(axis=(2, 3)), maps.max(axis=(2, 3))
    scale = 1 if literal else np.sqrt(maps.shape[1])
    w = ((special.softmax(a @ b.T / scale, axis=1) + special.softmax(b @ a.T / scale, axis=1)) / 2).mean(axis=0)
    s = np.arange(1, len(maps) + 1)
    mu = w @ s
    density = stats.t.pdf(s, df=mu, loc=mu, scale=1 if literal else max(1, np.sqrt(w @ (s - mu) ** 2)))
    return density / (density.sum() if literal else density.max())


@given(slices=st.integers(1, 61), seed=st.integers(0, 999), literal=st.booleans())
def test_weights_equal_scipys_t_density(slices, seed, literal):
    maps = np.random.default_rng(seed).gamma(1, size=(slices, 16, 3, 3))
    weights = TDistributionSliceAttention(literal).weights(torch.from_numpy(maps).float())
    np.testing.assert_allclose(weights, by_the_paper(maps, literal), atol=2e-4)


def test_three_equal_slices_by_hand():
    # mu = nu = 2 and the variance is raised to 1, so an outer slice has (1 + 1 / 2) ** -1.5 of the peak.
    weighted = TDistributionSliceAttention()(torch.ones(3, 4, 2, 2))
    assert weighted[:, 0, 0, 0].tolist() == pytest.approx([0.544331, 1, 0.544331], abs=1e-6)


@pytest.mark.parametrize("literal", [False, True])
def test_large_features_and_autocast_change_nothing(literal):
    attention = TDistributionSliceAttention(literal)
    maps = (torch.rand(400, 64, 2, 2, generator=torch.Generator().manual_seed(0)) * 50).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        weights = attention.weights(maps)
    assert weights.equal(attention.weights(maps))
    attention(maps).sum().backward()
    assert maps.grad.isfinite().all()
