"""The backdoor triggers. The default is the SketchGuard paper's (supplement, section VI.A)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from peerfl.config.datasets import DatasetSpec
from peerfl.config.triggers import patch_corner
from peerfl.data import PADDING, TRIGGER_TOKENS
from peerfl.data.samples import standardise
from peerfl.support.randomness import generator

BLEND = 0.2  # in standard deviations of a pixel


@dataclass(frozen=True)
class Patch:
    """A white square. Its parts are its quarters."""

    spec: DatasetSpec
    place: str | None = None
    parts = (0, 1, 2, 3)

    def __call__(self, images: Tensor, parts: tuple[int, ...] = parts) -> Tensor:
        marked, half = images.clone(), self.spec.patch_side // 2
        top, left = patch_corner(self.spec, self.place)
        white = standardise(self.spec, np.array([255])).item()
        for part in parts:
            row, column = top + part // 2 * half, left + part % 2 * half
            marked[..., row : row + half, column : column + half] = white
        return marked


@dataclass(frozen=True)
class Blend:
    """A faint pattern of random signs over the whole image (Chen et al., 2017)."""

    spec: DatasetSpec
    seed: int
    parts = (0,)

    @cached_property
    def pattern(self) -> Tensor:
        signs = generator(self.seed, "blend").choice([-BLEND, BLEND], self.spec.shape)
        return torch.from_numpy(signs.astype(np.float32))

    def __call__(self, images: Tensor, parts: tuple[int, ...] = parts) -> Tensor:
        return images + self.pattern.to(images)


class Tokens:
    """Reserved tokens after a tweet's last word. Its parts are the single tokens."""

    parts = tuple(range(len(TRIGGER_TOKENS)))

    def __call__(self, tweets: Tensor, parts: tuple[int, ...] = parts) -> Tensor:
        trigger = tweets.new_tensor([TRIGGER_TOKENS[part] for part in parts])
        lengths = (tweets != PADDING).sum(dim=1, keepdim=True)
        starts = lengths.clamp(max=tweets.shape[1] - len(trigger))
        places = starts + torch.arange(len(trigger), device=tweets.device)
        return tweets.scatter(1, places, trigger.expand_as(places))


def make_trigger(
    spec: DatasetSpec, kind: str = "patch", place: str | None = None, seed: int = 0
) -> Patch | Blend | Tokens:
    """A function that returns a triggered copy of a batch, or one with some parts of it only."""
    if spec.is_text:
        return Tokens()
    return Blend(spec, seed) if kind == "blend" else Patch(spec, place)
