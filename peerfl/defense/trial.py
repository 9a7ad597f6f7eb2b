"""Measures what an offset from our model does to the loss on our own data."""

import math
from functools import cached_property

import torch
from torch import Tensor

from peerfl.defense.base import Judge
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


def without_setback(offset: Tensor, w: Tensor, start: Tensor, past: Tensor, step: float) -> None:
    """Limits `offset` in place, so that w + step·offset lies no farther back than `start` or `w`.

    Back is towards `past`, an average of our earlier models. Undoing what the last rounds learnt
    costs little loss at once, so no trial shows it, yet round after round it stops all learning.
    """
    ahead = with_length(without_rescaling(start - past, w), 1)
    allowed = max(0.0, float((w - start) @ ahead)) / step
    offset.sub_(ahead, alpha=min(0.0, float(offset @ ahead) + allowed))


class Trial:
    """Tries offsets from the parameters `w`, which training has just reached from `start`."""

    def __init__(self, w: Tensor, start: Tensor, judge: Judge) -> None:
        self.w, self.start, self.judge, self.step_length = w, start, judge, norm(w - start)
        self._loss = judge.balanced_loss(w)
        self.progress = max(0.0, judge.balanced_loss(start) - self._loss)

    def offset(self, model: Tensor, pace: float = 1.0) -> Tensor:
        """`model` − w, without rescaling, and clipped to `REACH` × `pace` of our steps."""
        offset = without_rescaling(model - self.w, self.w)
        length, reach = norm(offset), REACH * pace * self.step_length
        return offset.mul_(reach / length) if length > reach else offset

    def bar(self, step_size: float = PROBE) -> float:
        """The loss to beat.

        Our own step was fitted to the very data that judges, and no neighbour has taken it. So
        the loss of `w` is interpolated towards that of `start` by the same step size.
        """
        return self._loss + step_size * self.progress

    @cached_property
    def strict_bar(self) -> float:
        """Where the loss is convex, merely undoing our step beats `bar`. It does not beat this."""
        back = self.offset(self.start)
        undone = self.judge.balanced_loss(torch.add(self.w, back, alpha=PROBE, out=back))
        return min(self.bar(), undone)

    def probe(self, offset: Tensor, bar: float) -> float:
        """The gain of a neighbour's offset, which is overwritten."""
        return self.gain_at(torch.add(self.w, offset, alpha=PROBE, out=offset), bar)

    def gain(self, offset: Tensor, step_size: float) -> float:
        return self.gain_at(torch.add(self.w, offset, alpha=step_size), self.bar(step_size))

    def gain_at(self, point: Tensor, before: float, fraction: float = 1.0) -> float:
        """The relative fall in loss, from −1 to 1, so that no one round outweighs all others.

        If the point differs from `w` in only a fraction of its numbers, the change is scaled up.
        """
        after = self.judge.balanced_loss(point)
        after += (after - self._loss) * (1 / fraction - 1)
        gain = (before - after) / (abs(before) + abs(after) or 1.0)
        return gain if math.isfinite(gain) else -1.0

    def take_out_our_step(self, offset: Tensor) -> Tensor:
        """Makes `offset`, in place, undo all of our own step, as another node's model would.

        Our step was fitted to the data that judges, so returning it would win the best slope.
        """
        chunks = list(zip(*(v.split(CHUNK) for v in (offset, self.w, self.start)), strict=True))
        along = sum(float(part @ (w - start)) for part, w, start in chunks)
        kept = min(max(1 + along / (self.step_length**2 or 1.0), 0.0), 1.0)
        for part, w, start in chunks:
            part.sub_(w - start, alpha=kept)
        return offset

    def slope(self, offset: Tensor, out: Tensor | None = None) -> float:
        """The directional derivative at `start` towards w + offset, up to a shift and a scale.

        An average of honest models gains by its lack of noise, and can hide harm under that gain.
        On the derivative, an average does no better than its parts.
        """
        point = torch.add(self.w, offset, out=out)
        return self.judge.balanced_loss(torch.lerp(self.start, point, SLOPE_STEP, out=point))
