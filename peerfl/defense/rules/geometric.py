"""The geometric median, by smoothed Weiszfeld steps (Pillutla et al., 2022)."""

import numpy as np
import torch
from torch import Tensor

from peerfl.defense.base import HoldingRule
from peerfl.defense.rules.conditions import enough_for_a_median, honest_majority

MOST_STEPS = 200
TOLERANCE = 1e-6  # the relative change of the weights at which the steps end
SMOOTHING = 1e-4  # the least distance, as a share of the median offset's length
CHUNK = 1 << 14  # columns taken to float64 at once


class GeometricMedian(HoldingRule):
    """The point with the least sum of distances to the models, ours among them."""

    def combine(self, w: Tensor, models: dict[int, Tensor]) -> tuple[Tensor, list[int]]:
        offsets = torch.stack([w, *models.values()]).sub_(w)
        parts = (part.double() for part in offsets.split(CHUNK, dim=1))
        gram = torch.stack([part @ part.T for part in parts]).sum(dim=0)
        weights = torch.from_numpy(_weiszfeld(gram.cpu().numpy())).to(w)
        return w + weights @ offsets, list(models)

    def fewest_models(self, degree: int) -> int:
        return enough_for_a_median(self.config, degree)

    def warning(self, degree: int) -> str | None:
        return honest_majority(self.config, degree)


def _weiszfeld(gram: np.ndarray) -> np.ndarray:
    """The median's weights. Every iterate is a weighted mean, so inner products are enough."""
    squares = gram.diagonal()
    scale = np.sqrt(np.sort(squares)[len(squares) // 2]) or float(np.finfo(np.float32).tiny)
    # The plain mean would start as far away as an attacker likes.
    weights = 1 / np.maximum(np.sqrt(squares), scale)
    weights /= weights.sum()
    for _ in range(MOST_STEPS):
        products, before = gram @ weights, weights
        squared = np.maximum(squares - 2 * products + weights @ products, (SMOOTHING * scale) ** 2)
        weights = squared**-0.5
        weights /= weights.sum()
        if np.abs(weights / before - 1).max() < TOLERANCE:
            break
    return weights
