"""Fitting a network's `Calibration` to the validation exams."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch.func import functional_call

from mskmri.networks.calibration import Calibration

_MIN_SPREAD = 0.05  # logits closer together than this are stretched no further, or rounding would be too
_SLOPES = (0.05, 20.0)  # per standard deviation of the logits. Always positive, so that the AUC stays as it is


def fit_calibration(logits: torch.Tensor, labels: torch.Tensor) -> Calibration:
    """Platt scaling for any number of classes: one slope, and a bias for each class.

    n exams cannot justify odds beyond n + 1 to 1, so the result is bounded there, and the targets are Platt's: an
    exam of a class with m exams is taken to be of that class with a probability of (m + 1) / (m + 2).
    """
    count, classes = logits.shape
    z = logits.double() - logits.double().mean(dim=1, keepdim=True)
    centre = z.mean(dim=0)
    spread = max(_MIN_SPREAD, float((z - centre).square().mean().sqrt()))
    doubt = 1 / (torch.bincount(labels, minlength=classes)[labels, None].double() + 2)
    targets = torch.where(F.one_hot(labels, classes).bool(), 1 - doubt, doubt / (classes - 1))
    calibration = Calibration(classes).double()

    def state(x: torch.Tensor) -> dict[str, torch.Tensor]:
        bias = x[1:] - x[1:].mean() - x[0] / spread * centre
        return {"scale": x[0] / spread, "bias": bias, "floor": x.new_tensor(1 / count)}

    def loss_and_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        x = torch.tensor(values, requires_grad=True)
        with torch.enable_grad():
            loss = F.cross_entropy(functional_call(calibration, state(x), z), targets)
        return loss.item(), torch.autograd.grad(loss, x)[0].numpy()

    bounds = [_SLOPES] + [(-20, 20)] * classes
    best = minimize(loss_and_gradient, [0.5] + [0.0] * classes, jac=True, bounds=bounds, method="L-BFGS-B")
    calibration.load_state_dict(state(torch.from_numpy(best.x)))
    return calibration.float()
