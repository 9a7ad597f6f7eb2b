"""A few numbers that tell whether two hosts hold the same weights, up to rounding.

A digest would not do: one seed gives weights whose last bits depend on the CPU's instruction set.
Each block of weights is measured against its own norm, so that a small head which differs is not
lost beside a large body which doesn't.
"""

import math
import struct
from collections.abc import Iterable
from functools import cache, partial

import torch
from torch import Tensor

from peerfl.defense.sketch import CountSketch

NUMBERS = 32
FINGERPRINT = struct.Struct(f"!{NUMBERS}d")
TOLERANCE = 1e-4  # relative; or one rounding step, for a type that is coarser than this
COARSEST = torch.finfo(torch.bfloat16).eps  # a step of float8 would let another model pass
BLOCK = 1 << 18
NORM_FLOOR = 0.01  # a lone bias near zero has a large relative rounding error


def fingerprint(tensors: Iterable[Tensor]) -> bytes:
    """A sketch of the tensors, in units of the tolerance."""
    sketch_for = cache(partial(CountSketch, size=NUMBERS))
    parts = [torch.zeros(1, dtype=torch.float64, device="cpu")]
    for tensor in (each.detach() for each in tensors if each.numel()):
        values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
        step = torch.finfo(values.dtype).eps if values.is_floating_point() else 0
        step = min(step, COARSEST)
        for block in values.tensor_split(math.ceil(len(values) / BLOCK)):
            block = block.cpu().double().nan_to_num(0, 1, -1)
            scale = block.norm(dim=0, keepdim=True) + NORM_FLOOR
            direction = sketch_for(len(block))(block) / scale
            parts.append(torch.cat([direction, scale.log()]) / max(TOLERANCE, step))
    joined = torch.cat(parts)
    return FINGERPRINT.pack(*sketch_for(len(joined))(joined).tolist())


def alike(ours: bytes, theirs: bytes) -> bool:
    return math.dist(FINGERPRINT.unpack(ours), FINGERPRINT.unpack(theirs)) <= 1
