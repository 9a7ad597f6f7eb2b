"""The codec of `--pull-budget` and `--wire-bits`, under which each neighbour gets its own message.

A request names a range of blocks and the grid's step, since two estimates of the step could differ
in the last bit. A message holds the range's part of the buffers as float32, since no sketch says
how far those differ, and then its blocks, a chunk at a time.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from peerfl.config import Config
from peerfl.defense.base import Context, Rule
from peerfl.defense.blocks import ROWS, BlockRange, assign_blocks, shared_layout
from peerfl.defense.update import Dense, Sparse, Update
from peerfl.defense.vectors import distances, norm
from peerfl.learning.replica import Replica
from peerfl.protocol.codec import Codec, Received, Request, narrow
from peerfl.protocol.modulo import Decoded, Modulo, step_for


class Plain:
    """Writes a chunk's numbers in a dtype, with the methods of `Modulo`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def nbytes(self, count: int) -> int:
        return count * self.dtype.itemsize

    def encode(self, values: Tensor, step: float, into: Tensor) -> None:
        into.view(self.dtype).copy_(narrow(values, self.dtype))

    def decode(self, message: Tensor, own: Tensor, step: float) -> Decoded:
        none = own.new_zeros((), dtype=torch.int64)
        return Decoded(message.view(self.dtype).to(own) - own, none, none.bool())


class Sliced(Codec):
    """Decodes to sparse updates under a budget, and to whole models without one."""

    def __init__(self, config: Config, round: int, replica: Replica) -> None:
        super().__init__(config, round, replica)
        self.layout = shared_layout(len(replica.parameters), config.seed, round)
        self._coder: Plain | Modulo = Plain(self.dtype)
        if config.bits:
            size, device = self.layout.chunk_size, replica.vector.device
            self._coder = Modulo(config.bits, size, config.seed, round, device)
        self.dtype, self.whole = torch.uint8, (0, self.layout.blocks, 0.0)

    def requests(
        self, rule: Rule, ranks: set[int], sketches: dict[int, Tensor], limited: bool
    ) -> dict[int, Request]:
        ranges = dict.fromkeys(ranks, _range(self.whole))
        if budget := self.config.budget:
            sizes = rule.share_sizes(ranks)
            if limited:
                rng = np.random.default_rng(rule.context.private_seed("shares"))
                ranges = assign_blocks(sizes, budget, self.layout.blocks, rng)
        steps = self._steps(rule.context, {j: sketches[j] for j in sorted(ranks) if j in sketches})
        return {j: (*each, steps.get(j, 0.0)) for j, each in ranges.items() if each.length}

    def _steps(self, context: Context, sketches: dict[int, Tensor]) -> dict[int, float]:
        """The grid's step for each neighbour, rounded as it will be on the wire."""
        if not (bits := self.config.bits):
            return {}
        root = math.sqrt(self.layout.blocks * self.layout.block_size)
        # A small sketch may understate a distance, and too wide a span costs less than too narrow.
        margin = 1 + context.sketch.variance**0.5
        magnitude, claimed = norm(context.w) / root, distances(context.s, sketches)
        steps = [step_for(margin * each / root, magnitude, bits) for each in claimed.values()]
        return dict(zip(claimed, torch.tensor(steps, dtype=torch.float32).tolist(), strict=True))

    def is_valid(self, request: Request) -> bool:
        (first, length, step), blocks = request, self.layout.blocks
        return 0 <= first < blocks and 1 <= length <= blocks and 0 <= step < math.inf

    def mask(self, request: Request) -> Tensor:
        return self.layout.mask(_range(request)).to(self.replica.vector.device)

    def nbytes(self, request: Request) -> int:
        return sum(self._sizes(request))

    def _sizes(self, request: Request) -> list[int]:
        chunks = self.layout.chunks(_range(request))
        counts = (len(chunk) * self.layout.block_size for chunk in chunks)
        return [4 * len(self._buffer_places(request)), *map(self._coder.nbytes, counts)]

    def _chunks(self, request: Request) -> tuple[Tensor, ...]:
        return self.layout.chunks(_range(request), self.replica.vector.device)

    def _buffer_places(self, request: Request) -> Tensor:
        """The range's part of the buffers, which lie around the same ring."""
        (first, length), count = _range(request), len(self.replica.buffers)
        start, end = (place * count // self.layout.blocks for place in (first, first + length))
        return torch.arange(start, end, device=self.replica.vector.device) % max(count, 1)

    def encode(self, request: Request, model: Tensor, buffers: Tensor) -> Tensor:
        sizes = self._sizes(request)
        message = model.new_empty(sum(sizes), dtype=torch.uint8)
        head, *parts = message.split(sizes)
        head.copy_(buffers[self._buffer_places(request)].view(torch.uint8))
        for values, part in zip(self.layout.take(model, self._chunks(request)), parts, strict=True):
            self._coder.encode(values, request[-1], part)
        return message

    def decode(self, request: Request, message: Tensor) -> Received:
        own, layout, chunks = self.replica.parameters, self.layout, self._chunks(request)
        head, *parts = message.to(own.device).split(self._sizes(request))
        places = self._buffer_places(request)
        buffers = self.replica.buffers.index_copy(0, places, head.clone().view(torch.float32))
        received = Received(None, buffers, places if self.config.budget else None)
        faults = own.new_empty(2, len(chunks), dtype=torch.int64)

        def pieces() -> Iterator[tuple[Tensor, Tensor]]:
            for i, ours in enumerate(layout.take(own, chunks)):
                offset, faults[0, i], faults[1, i] = self._coder.decode(parts[i], ours, request[-1])
                yield chunks[i], offset

        update: Update
        if self.config.budget:
            update = Sparse(own, layout, list(pieces()))
        else:
            update = Dense(own, own.clone())
            layout.add(update.model, pieces())
        wrapped, noise = faults.tolist()
        if isinstance(update, Sparse):  # a chunk of noise counts as not supplied
            update.pieces = [each for i, each in enumerate(update.pieces) if not noise[i]]
        received.update, received.complete = None if all(noise) else update, not any(noise)
        length = _range(request).length
        received.record["share"] = length / layout.blocks
        if self.config.bits:
            received.record["wrapped"] = sum(wrapped) / (length * layout.block_size // ROWS)
        return received


def _range(request: Request) -> BlockRange:
    return BlockRange(int(request[0]), int(request[1]))
