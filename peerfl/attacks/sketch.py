"""Attacks that hide from the sketch, or show one that is not their model's."""

from functools import cache

import torch
from torch import Tensor

from peerfl.attacks.base import Attack, View
from peerfl.attacks.noise import DEVIATION
from peerfl.defense.sketch import CountSketch
from peerfl.defense.vectors import norm, with_length
from peerfl.protocol.sender import Shown

_hashes = cache(CountSketch.hashes)


class NullSpace(Attack):
    """Our own model, plus noise of `scale` times its norm that the public sketch maps to zero."""

    default_scale = 10.0
    remembers = False

    def craft(self, view: View) -> Tensor:
        sketch, noise = view.own.sketch, view.noise()
        buckets, signs = (table.to(noise.device) for table in _hashes(sketch))
        # Buckets share no coordinate, so projecting is taking each bucket's signed mean away.
        means = sketch(noise) / torch.bincount(buckets, minlength=sketch.size).clamp(min=1)
        hidden = noise - signs * means[buckets]
        return view.own.w + with_length(hidden, self.scale * norm(view.own.w))


class Bait(Attack):
    """An honest sketch, then noise."""

    remembers = False

    def craft(self, view: View) -> Shown:
        return Shown(view.noise().mul_(self.scale * DEVIATION), view.own.s)


class Echo(Attack):
    """The victim's own sketch, to win a place among its nearest, then its model moved by noise.

    The noise is `scale` times the victim's radius.
    """

    default_scale = 0.99

    def craft(self, view: View) -> Tensor:
        self._noise = view.noise()
        return view.own.w

    def aim(self, view: View, victim: int) -> Shown:
        model = view.model_of(victim)
        length = self.scale * view.radius_of(victim)
        return Shown(model + with_length(self._noise, length), view.own.sketch(model))
