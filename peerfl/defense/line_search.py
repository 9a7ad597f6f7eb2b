"""Measures what an offset from our model does to the loss on our own data."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from peerfl.defense.base import Judge
from peerfl.defense.blocks import ROWS
from peerfl.defense.update import Dense, Offset, Update
from peerfl.defense.vectors import CHUNK, norm, with_length

BLOCK = 4096  # least number of weights whose common scale a neighbour cannot change
BLOCKS_AT_ONCE = 1024  # so that no temporary is as large as the model
REACH = 3.0  # the longest offset, in lengths of our own last step
PROBE = 0.25  # the step size at which a neighbour's gain is measured
SLOPE_STEP = 0.1  # the step size of the finite difference that stands for a derivative


def without_rescaling(offset: Tensor, w: Tensor, block: int = BLOCK) -> Tensor:
    """Projects out of `offset`, in place, the part of each block that only rescales `w`.

    Shrinking an overconfident model lowers its loss while it erases what was learnt. Doing this by
    blocks also stops an attacker from shrinking one layer and growing the next.
    """
    for theirs, ours in zip(_blocks(offset, block), _blocks(w, block), strict=True):
        squares = ours.norm(dim=1, keepdim=True).square_().clamp_(min=torch.finfo(w.dtype).tiny)
        theirs.addcmul_(ours, (theirs * ours).sum(dim=1, keepdim=True) / squares, value=-1)
    return offset


def _blocks(vector: Tensor, block: int) -> tuple[Tensor, ...]:
    """Views in rows of equal length, which leave out fewer numbers than there are rows."""
    rows = max(1, len(vector) // block)
    return vector[: len(vector) // rows * rows].view(rows, -1).split(BLOCKS_AT_ONCE)


def limit_backtracking(offset: Tensor, w: Tensor, start: Tensor, ema: Tensor, step: float) -> None:
    """Limits `offset` in place, so that w + step·offset lies no farther back than `start` or `w`.

    Back is towards `ema`, an average of our earlier models. Undoing what the last rounds learnt
    costs little loss at once, so no trial shows it, yet round after round it stops all learning.
    """
    ahead = with_length(without_rescaling(start - ema, w), 1)
    allowed = max(0.0, float((w - start) @ ahead)) / step
    offset.sub_(ahead, alpha=min(0.0, float(offset @ ahead) + allowed))


class LineSearch:
    """Tries offsets from the parameters `w`, which training has just reached from `start`."""

    def __init__(self, w: Tensor, start: Tensor, judge: Judge) -> None:
        self.w, self.start, self.judge, self.step_length = w, start, judge, norm(w - start)
        self._loss = judge.balanced_loss(w)
        self.progress = max(0.0, judge.balanced_loss(start) - self._loss)

    def offset(self, update: Update, step_ratio: float = 1.0) -> Offset:
        """A copy of the update without rescaling, clipped to `REACH` × `step_ratio` of our steps.

        A share is clipped to its part of that.
        """
        offset = update.offset()
        for part, ours in zip(offset.parts, offset.restrict(self.w), strict=True):
            without_rescaling(part, ours, max(ROWS, BLOCK * len(part) // len(self.w)))
        offset.clip(REACH * step_ratio * self.step_length * math.sqrt(offset.fraction))
        return offset

    def baseline(self, step_size: float = PROBE) -> float:
        """The loss to beat.

        Our own step was fitted to the very data that judges, and no neighbour has taken it. So
        the loss of `w` is interpolated towards that of `start` by the same step size.
        """
        return self._loss + step_size * self.progress

    @cached_property
    def strict_baseline(self) -> float:
        """A loss that merely undoing our step does not beat, as it may beat `baseline`."""
        back = self.offset(Dense(self.w, self.start))
        return min(self.baseline(), self.judge.balanced_loss(back.applied_to(self.w, PROBE)))

    def probe(self, offset: Offset, baseline: float) -> float:
        """The gain of a neighbour's offset, which may be overwritten.

        A share is tried as it is, since scaled up it would lie far from any model.
        """
        return self.gain_at(offset.applied_to(self.w, PROBE), baseline, offset.fraction)

    def gain(self, offset: Tensor, step_size: float) -> float:
        return self.gain_at(torch.add(self.w, offset, alpha=step_size), self.baseline(step_size))

    def gain_at(self, point: Tensor, before: float, fraction: float = 1.0) -> float:
        """The relative fall in loss, from −1 to 1, so that no one round outweighs all others.

        If the point differs from `w` in only a fraction of its numbers, the change is scaled up.
        """
        after = self.judge.balanced_loss(point)
        after += (after - self._loss) * (1 / fraction - 1)
        gain = (before - after) / (abs(before) + abs(after) or 1.0)
        return gain if math.isfinite(gain) else -1.0

    def take_out_our_step(self, offset: Offset) -> None:
        """Makes `offset`, in place, undo all of our own step, as another node's model would.

        Our step was fitted to the data that judges, so returning it would win the best slope.
        """
        along = squared = 0.0
        for part, step in self._beside_our_step(offset):
            along, squared = along + float(part @ step), squared + float(step @ step)
        kept = min(max(1 + along / (squared or 1.0), 0.0), 1.0)
        for part, step in self._beside_our_step(offset):
            part.sub_(step, alpha=kept)

    def _beside_our_step(self, offset: Offset) -> Iterator[tuple[Tensor, Tensor]]:
        """The offset and our step in chunks, so that no temporary is as large as the model."""
        ends = offset.restrict(self.w), offset.restrict(self.start)
        for vectors in zip(offset.parts, *ends, strict=True):
            for part, w, start in zip(*(each.split(CHUNK) for each in vectors), strict=True):
                yield part, w - start

    def loss_towards(self, point: Tensor) -> float:
        """The loss a small step from `start` towards `point`, which is overwritten.

        It stands for the directional derivative. An average of honest models gains by its lack of
        noise, and can hide harm under that gain, but its derivative is no better than its parts'.
        """
        return self.judge.balanced_loss(torch.lerp(self.start, point, SLOPE_STEP, out=point))
