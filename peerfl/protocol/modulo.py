"""Modulo coding: send the low bits of each number, and let the receiver supply the rest.

Both sides multiply a chunk by random signs and take its Fourier transform. That rotation makes
their differences Gaussian, with the deviation σ that the sketches tell. The sender rounds to a
grid, with a shared dither, and sends each value modulo 2^bits. The receiver takes the value with
that remainder which is nearest to its own.

- Whatever bits arrive, each rotated coordinate of the offset is within half the span.
- A true difference beyond that *wraps*: it is decoded as a smaller one. A check byte for each 256
  values, the sum of their high bits, lets the receiver count those cases.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from peerfl.defense.blocks import ROWS
from peerfl.support.randomness import portable

# The range that the low bits cover, in units of σ. Finer steps can afford a wider one.
SPANS = {2: 7.5, 3: 9.0, 4: 10.0, 5: 12.0, 6: 14.0, 7: 16.0, 8: 20.0}
NOISE = 0.75  # of the variance of values that are uniform over the span; honest ones have a quarter
FINEST_STEP = 2.0**-17  # relative to the weights, whose float32 transform resolves no less


def step_for(deviation: float, magnitude: float, bits: int) -> float:
    """The grid's step, for differences and weights with these root mean squares."""
    return max(SPANS[bits] * deviation / 2**bits, FINEST_STEP * magnitude) if deviation else 0.0


class Decoded(NamedTuple):
    """All on the device, so that a GPU is read once for a message and not for each chunk."""

    offset: Tensor  # the sender's numbers minus ours, or zeros if they look like noise
    wrapped: Tensor  # how many groups of 256 values failed their check
    is_noise: Tensor


class Modulo:
    """Codes chunks of up to `size` numbers, in multiples of 256, with one round's randomness."""

    def __init__(self, bits: int, size: int, seed: int, round: int, device: torch.device) -> None:
        self.bits = bits
        self._signs, self._dither = _tables(size, seed, round, device)

    def nbytes(self, count: int) -> int:
        return count * self.bits // 8 + count // ROWS

    def encode(self, values: Tensor, step: float, into: Tensor) -> None:
        """Fills `into` with `nbytes` bytes. `values` is overwritten."""
        grid = self._on_grid(values, step).round_().int()
        groups = len(values) // ROWS
        pack(grid.byte(), self.bits, into[:-groups])
        into[-groups:] = _checks(grid.bitwise_right_shift_(self.bits))

    def decode(self, message: Tensor, own: Tensor, step: float) -> Decoded:
        """`own` has our numbers in the sender's places, and is overwritten."""
        groups, levels = len(own) // ROWS, 2**self.bits
        remainders = own.new_empty(len(own))
        remainders.copy_(unpack(message[:-groups], self.bits))
        # In units of the span: the whole part is the sender's high bits, the rest our lead on it.
        lead = self._on_grid(own, step).sub_(remainders).mul_(1 / levels)
        high = torch.round(lead, out=remainders)
        lead.sub_(high)
        wrapped = (_checks(high.int()) != message[-groups:]).sum()
        is_noise = torch.dot(lead, lead) > (NOISE * len(lead) / 12 if step else math.inf)
        if not lead.is_cpu or is_noise:  # only a CPU is quicker to ask than to fill
            lead.masked_fill_(is_noise, 0)
        offset = _flat(torch.fft.ifft2(_complex(lead), norm="forward"))
        scale = -step * levels / math.sqrt(len(own) / 2)
        torch.addcmul(own.new_zeros(()), offset, self._signs[: len(own)], value=scale, out=own)
        return Decoded(own, wrapped, is_noise)

    def _on_grid(self, values: Tensor, step: float) -> Tensor:
        """The rotated values in steps, plus the dither. A step of zero says nothing of them."""
        count = len(values)
        rotated = _flat(torch.fft.fft2(_complex(values.mul_(self._signs[:count]))))
        scale = 1 / (step * math.sqrt(count / 2)) if step else 0.0
        return torch.add(self._dither[:count], rotated, alpha=scale, out=rotated)


def _complex(values: Tensor) -> Tensor:
    """A matrix of pairs. Its 2-D transform spreads each number over all, faster than one in 1-D."""
    return torch.view_as_complex(values.view(-1, ROWS // 2, 2))


def _flat(pairs: Tensor) -> Tensor:
    return torch.view_as_real(pairs).reshape(-1)


def _checks(high: Tensor) -> Tensor:
    return high.view(-1, ROWS).sum(dim=1, dtype=torch.int32).byte()


@lru_cache(maxsize=1)
def _tables(size: int, seed: int, round: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The signs, and a dither that is uniform over one step."""
    draws = torch.tensor(portable(f"modulo/{seed}/{round}", size, "u1"), device=device)
    return 1 - 2 * (draws & 1).float(), ((draws >> 1).float() - 63.5) / 128


def pack(values: Tensor, bits: int, into: Tensor) -> None:
    """Writes the low bits of bytes densely. Cut in equal parts, they go side by side."""
    parts = values.bitwise_and_(2**bits - 1).view(8 // math.gcd(bits, 8), -1)
    rows = into.zero_().view(-1, parts.shape[1])
    for i, part in enumerate(parts):
        row, shift = divmod(i * bits, 8)
        rows[row].add_(part, alpha=1 << shift)
        if shift + bits > 8:
            rows[row + 1].add_(part >> (8 - shift))


def unpack(packed: Tensor, bits: int) -> Tensor:
    rows = packed.view(bits // math.gcd(bits, 8), -1)
    parts = packed.new_empty(8 // math.gcd(bits, 8), rows.shape[1])
    for i, part in enumerate(parts):
        row, shift = divmod(i * bits, 8)
        torch.bitwise_right_shift(rows[row], shift, out=part)
        if shift + bits > 8:
            part.add_(rows[row + 1], alpha=1 << (8 - shift))
    return parts.view(-1).bitwise_and_(2**bits - 1)
