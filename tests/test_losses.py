import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mskmri import PenaltyWeightLoss, WeightedCrossEntropyLoss

P = torch.tensor([[0.5, 0.3, 0.2]])


@pytest.mark.parametrize(
    ("options", "label", "expected"),
    [
        ({}, 0, 4 * 0.3 + 6 * 0.2),
        ({}, 1, 4 * 0.5 + 4 * 0.2),
        ({"squared": True}, 0, 1.2**2 + 1.2**2),
        ({"class_counts": [5, 3, 2]}, 2, (6 * 0.5 + 4 * 0.3) / 0.2),
        ({"penalty": [[1, 2, 9], [1, 1, 1], [1, 1, 1]]}, 0, 3 * 0.3 + 10 * 0.2),
    ],
)
def test_penalty_loss_by_hand(options, label, expected):
    loss = torch.jit.script(PenaltyWeightLoss(3, **options))
    assert loss(P.log(), torch.tensor([label])).item() == pytest.approx(expected)


def test_weighted_cross_entropy_by_hand():
    weights, targets = [1 / math.sqrt(f) for f in (0.64, 0.04, 0.32)], [0.1 / 3, 0.9 + 0.1 / 3, 0.1 / 3]
    expected = -sum(w * y * math.log(p) for w, y, p in zip(weights, targets, P[0].tolist(), strict=True))
    loss = torch.jit.script(WeightedCrossEntropyLoss([64, 4, 32]))
    assert loss(P.log(), torch.tensor([1])).item() == pytest.approx(expected)


@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=16), st.sampled_from([PenaltyWeightLoss, WeightedCrossEntropyLoss])
)
def test_a_batch_is_the_mean_of_its_exams(labels, kind):
    loss, labels = kind(class_counts=[20, 2, 8]), torch.tensor(labels)
    logits = torch.randn(len(labels), 3, generator=torch.Generator().manual_seed(0))
    alone = torch.stack([loss(row[None], label[None]) for row, label in zip(logits, labels, strict=True)])
    torch.testing.assert_close(loss(logits, labels), alone.mean())


@pytest.mark.parametrize(("counts", "finds_positives"), [([82, 18], True), (None, False)])
def test_class_frequencies_keep_a_rare_class_alive(counts, finds_positives):
    torch.manual_seed(0)
    labels = (torch.arange(2000) % 100 < 18).long()
    features = torch.randn(2000, 2) + 0.7 * labels[:, None]
    head, loss = torch.nn.Linear(2, 2), PenaltyWeightLoss(class_counts=counts)
    optimizer = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(300):
        optimizer.zero_grad()
        loss(head(features), labels).backward()
        optimizer.step()
    sensitivity = head(features).argmax(dim=1)[labels == 1].float().mean()
    assert sensitivity > 0.6 if finds_positives else sensitivity < 0.2
