"""Mixes buffers, such as BatchNorm's running statistics, which no rule sees.

Their large norm must not widen the radius for the weights, so they get limits of their own. A
buffer that our own training has never changed is a constant, and is not mixed at all.
"""

from collections.abc import Collection

import torch
from torch import Tensor

from peerfl.defense.vectors import distance, if_near, norm

VARIANCE_FACTOR = 4
MEAN_DEVIATIONS = 3
ROUNDING = 1e-4  # by which a constant may differ between hosts


class BufferMixer:
    def __init__(
        self, own: Tensor, sizes: dict[str, int], trained: Collection[str], radius_factor: float
    ) -> None:
        self.own, self.sizes, self.trained, self.radius_factor = own, sizes, trained, radius_factor
        self._kept: dict[int, Tensor] = {}
        self._places: dict[int, Tensor] = {}

    def _split(self, buffers: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.sizes, buffers.split(list(self.sizes.values())), strict=True))

    def flaw(self, buffers: Tensor) -> str | None:
        if not self.sizes:
            return None
        if not buffers.isfinite().all():
            return "non-finite model"
        parts = self._split(buffers)
        variances = [parts[name] for name in parts if name.endswith("running_var")]
        if variances and (torch.cat(variances) < 0).any():
            return "negative variance"
        return None

    def is_near(self, buffers: Tensor) -> bool:
        """Whether each buffer is within the mix's limits, and within `radius_factor` of ours."""
        own = self._split(self.own)
        for name, theirs in self._split(buffers).items():
            scale, variance = norm(own[name]), own.get(name.removesuffix("mean") + "var")
            if name.endswith("running_mean") and variance is not None:
                scale += norm(variance.sqrt())
            factor = self.radius_factor if name in self.trained else ROUNDING
            within_limits = theirs.equal(self._limit(name, theirs, own))
            if not (within_limits and distance(own[name], theirs) <= factor * scale):
                return False
        return True

    def add(self, rank: int, buffers: Tensor, places: Tensor | None = None) -> None:
        """With `places`, the neighbour supplied only those, and the others hold our values."""
        if places is not None:
            self._places[rank] = places
        if self.sizes:
            own = self._split(self.own)
            parts = [self._limit(name, part, own) for name, part in self._split(buffers).items()]
            self._kept[rank] = torch.cat(parts)

    def _limit(self, name: str, theirs: Tensor, own: dict[str, Tensor]) -> Tensor:
        ours = own[name]
        if name.endswith("running_var"):
            return theirs.clamp(ours / VARIANCE_FACTOR, ours * VARIANCE_FACTOR)
        variance = own.get(name.removesuffix("mean") + "var")
        if name.endswith("running_mean") and variance is not None:
            reach = MEAN_DEVIATIONS * variance.sqrt()
            return theirs.clamp(ours - reach, ours + reach)
        return if_near(ours, theirs, self.radius_factor)

    def mix(self, weights: dict[int, float], own_share: float) -> None:
        """Mixes in the buffers of the ranks in `weights`."""
        if ranks := [rank for rank in weights if rank in self._kept]:
            scale = len(ranks) / sum(weights[rank] for rank in ranks)
            mean = torch.stack([self._kept[j] * (weights[j] * scale) for j in ranks]).mean(dim=0)
            if self._places:
                # Each place takes the mean of its suppliers alone.
                supplied = torch.zeros_like(mean)
                for j in ranks:
                    supplied[self._places[j]] += weights[j] * scale / len(ranks)
                mean = torch.where(supplied > 0, self.own + (mean - self.own) / supplied, self.own)
            own, theirs = self._split(self.own), self._split(mean)
            for name in self.trained:
                own[name].lerp_(theirs[name], 1 - own_share)
