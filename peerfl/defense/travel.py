"""The cap that `--radius travel` puts on the paper's radius.

Fine-tuning changes a model by a tiny part of its norm, so a radius in norms passes nearly anything.
A model's travel, its distance from the shared initial weights, is of the order of what training
changes. The sketch is linear, so the first sketch gives everyone's travel.
"""

import math
from statistics import median_low

import torch
from torch import Tensor

from peerfl.defense.base import MAX_RATIO, Context
from peerfl.defense.vectors import distance, distances, norm

MULTIPLE = 10.0


def caps(context: Context, neighbours: list[int], sketches: dict[int, Tensor]) -> dict[int, float]:
    """The farthest that each neighbour may lie. Infinite under the paper's radius."""
    if context.origin is None:
        return dict.fromkeys(neighbours, math.inf)
    # The lower median, so that a minority of liars cannot widen the cap.
    theirs = median_low(distances(context.origin, sketches).values() or [0.0])
    travel = max(distance(context.s, context.origin), theirs)
    # A node that did not move has no step by which to measure a busier neighbour's.
    step = 0.0 if context.settling else distance(context.w, context.start) or travel
    rounding = torch.finfo(getattr(torch, context.config.wire_dtype)).eps * norm(context.s)
    lengths = {j: max(travel, context.step_ratio(j, unknown=MAX_RATIO) * step) for j in neighbours}
    return {j: MULTIPLE * lengths[j] + rounding if lengths[j] else math.inf for j in neighbours}
