"""Models that are no models at all."""

import torch
from torch import Tensor

from peerfl.attacks.base import Attack, View

DEVIATION = 200**0.5


class Gaussian(Attack):
    remembers = False

    def craft(self, view: View) -> Tensor:
        return view.noise().mul_(self.scale * DEVIATION)


class NotANumber(Attack):
    remembers = False

    def craft(self, view: View) -> Tensor:
        model = torch.full_like(view.own.w, torch.nan)
        model[1::2] = torch.inf
        return model
