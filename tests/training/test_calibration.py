import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from mskmri.networks.calibration import Calibration
from mskmri.training.calibration import fit_calibration


def sample(count, classes, seed):
    """Calibrated logits and labels drawn from them."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(count, classes, generator=generator)
    return logits, torch.multinomial(logits.softmax(dim=1), 1, generator=generator)[:, 0]


@pytest.mark.parametrize("classes", [2, 3])
def test_distorted_logits_get_their_true_probabilities_back(classes):
    logits, labels = sample(4000, classes, 0)
    distorted = 9 * logits + 5 * torch.arange(classes)
    fixed = fit_calibration(distorted, labels)(distorted)
    assert (fixed.softmax(dim=1) - logits.softmax(dim=1)).abs().mean() < 0.02
    assert F.cross_entropy(fixed, labels) < F.cross_entropy(logits, labels) + 0.005


@given(st.integers(0, 999), st.sampled_from([0.001, 1, -1, 50]))
def test_the_binary_auc_is_unchanged(seed, gain):
    logits, labels = sample(60, 2, seed)
    after = fit_calibration(gain * logits, labels)(gain * logits).softmax(dim=1)[:, 1]
    assert roc_auc_score(labels, after) == pytest.approx(
        roc_auc_score(labels, gain * (logits[:, 1] - logits[:, 0])), abs=1e-3
    )


@pytest.mark.parametrize("count", [2, 6, 40])
def test_perfect_separation_gives_no_extreme_probability(count):
    labels = torch.arange(count) % 2
    calibration = fit_calibration(F.one_hot(labels) * 30.0, labels)
    surest = calibration(torch.tensor([[0, 30.0], [0, 3e4]])).softmax(dim=1)[:, 1]
    assert 0.5 < surest[0] <= surest[1] <= (count + 1) / (count + 2) + 1e-6


def test_the_limit_keeps_the_order_within_each_of_three_classes():
    logits, calibration = 2 * sample(200, 3, 0)[0], Calibration(3)
    calibration.floor.fill_(1 / 20)
    limited = calibration(logits).softmax(dim=1)
    assert limited.argsort(dim=0).equal(logits.softmax(dim=1).argsort(dim=0))
    assert (limited.amax(dim=1) / limited.amin(dim=1)).max() <= 21
