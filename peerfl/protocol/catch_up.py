"""How a newcomer, or a node that was long away, gets the network's model. No I/O happens here.

Its own model may be too far from everyone's to pass a screen, so it takes a coordinate-wise median.
That is over all its neighbours, and its own model stands in for each that sends none. So a number
moves only as far as most of them say, whoever is absent and whatever the others claim. Sketches
have no part in this, since poison fits in a public sketch's null space.
"""

from collections.abc import Generator
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from peerfl.errors import InputError
from peerfl.network.presence import majority
from peerfl.network.step import Step
from peerfl.protocol.exchange import Exchange

SLICE = 1 << 20  # numbers at a time, so that we never hold all the neighbours' models
STALE_ROUNDS = 2  # skipped in a row; or one more than this spent alone
ATTEMPTS = 3  # rounds with most of the neighbours, after which a node goes on from its own model


class Staleness(IntEnum):
    """A node serves its model only to one that is more stale."""

    CURRENT = 0
    ISOLATED = 1  # it has trained, but with nobody
    BEHIND = 2  # it has skipped rounds


class Median(NamedTuple):
    """A model to take the place of ours, for `Exchange.adopt`."""

    vector: Tensor
    sources: list[int]


class CatchUp:
    """Tracks how stale a node is, and gives the steps that come before each of its exchanges."""

    def __init__(self, newcomer: bool) -> None:
        self.staleness, self._attempts = Staleness.CURRENT, 0
        self._skipped = STALE_ROUNDS - 1 if newcomer else 0  # a newcomer has nothing to lose
        self._alone = 0

    def skip(self) -> None:
        self._skipped += 1
        if self._skipped >= STALE_ROUNDS:
            self.staleness, self._attempts = Staleness.BEHIND, ATTEMPTS

    def steps(
        self, exchange: Exchange, present: list[int], linked: int, neighbours: int
    ) -> Generator[Step, None, Median | None]:
        """Returns the model to adopt, if any. All nodes take the first step, and most no other.

        Of all our `neighbours`, so many are `linked` just now, and these are `present` this round.
        """
        self._skipped = 0
        if exchange.neighbours:
            self._alone = 0 if present else self._alone + 1
        if self._alone > STALE_ROUNDS:
            self.staleness, self._attempts = max(self.staleness, Staleness.ISOLATED), ATTEMPTS
        quorum = majority(neighbours)
        attempt = bool(self.staleness) and len(present) >= quorum
        # A round that lacks some who are linked is passed over for a fuller one.
        asks = attempt and (len(present) >= linked or self._attempts == 1)

        said: dict[int, list[int]] = {}

        def hear(rank: int, message: Tensor) -> None:
            said[rank] = message.tolist()

        ours = torch.tensor([self.staleness, asks], dtype=torch.uint8, device="cpu")
        yield Step("staleness", dict.fromkeys(present, ours), present, 2, torch.uint8, hear)
        takers = [j for j, (theirs, asked) in said.items() if asked and theirs > self.staleness]
        sources = [j for j, (theirs, _) in said.items() if asks and theirs < self.staleness]
        median = None
        if takers or sources:
            median = yield from _transfer(exchange, takers, sources, quorum)
        self._attempts -= attempt
        if median or not self._attempts:
            self.staleness = Staleness.CURRENT
        return median


def _transfer(
    exchange: Exchange, takers: list[int], sources: list[int], quorum: int
) -> Generator[Step, None, Median | None]:
    own, served = exchange.replica.vector, _shown(exchange, takers)
    median = torch.empty_like(own) if len(sources) >= quorum else None
    parts: dict[int, Tensor] = {}

    def keep(rank: int, message: Tensor) -> None:
        parts[rank] = message.to(own.device, copy=True)

    for start in range(0, len(own), SLICE):
        span, size = slice(start, start + SLICE), min(SLICE, len(own) - start)
        outgoing = {j: model[span] for j, model in served.items()}
        step = Step("catch-up", outgoing, sources, size, own.dtype, keep, pinned=own.is_cuda)
        yield step
        exchange.count(step)
        sources = list(parts)
        if median is not None and len(sources) >= quorum:
            median[span] = _median(own[span], list(parts.values()), quorum)
        parts.clear()

    if median is not None and len(sources) >= quorum and _beats_ours(exchange, median, quorum):
        return Median(median, sorted(sources))
    return None


def _shown(exchange: Exchange, takers: list[int]) -> dict[int, Tensor]:
    """The vector that each taker is served, which is our own unless we lie."""
    replica = exchange.replica
    shown = exchange.sender.show(exchange.context, takers) if takers else {}
    return {
        j: replica.vector
        if each.model is replica.parameters
        else torch.cat([each.model, replica.buffers])
        for j, each in shown.items()
    }


def _median(own: Tensor, parts: list[Tensor], quorum: int) -> Tensor:
    """Raises or lowers each of our numbers to the farthest value that `quorum` parts reach."""
    votes = torch.stack([part.where(part.isfinite(), own) for part in parts])
    at_least = votes.kthvalue(len(parts) - quorum + 1, dim=0).values
    at_most = votes.kthvalue(quorum, dim=0).values
    return own.clamp(at_least, at_most)


def _beats_ours(exchange: Exchange, model: Tensor, quorum: int) -> bool:
    """On our own data, against our model before this round's training was fitted to that data.

    Where honest neighbours are absent, liars can hold some numbers back and let others move.
    """
    context = exchange.context
    try:
        ours = context.judge.balanced_loss(context.start)
    except InputError:  # a Peer without a score, which takes no single neighbour's word
        return quorum > 1
    return loss_of(exchange, model) <= ours


def loss_of(exchange: Exchange, model: Tensor) -> float:
    """The loss on our data of another node's whole vector, with its buffers."""
    context, replica = exchange.context, exchange.replica
    buffers = replica.buffers.clone()
    replica.buffers.copy_(model[len(context.w) :])
    replica.write()
    theirs = context.judge.balanced_loss(model[: len(context.w)])
    replica.buffers.copy_(buffers)
    replica.write()
    return theirs
