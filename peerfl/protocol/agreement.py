"""The last round's exchange, after which nodes adopt one model and compare what they hold.

No I/O happens here, and the invariants of `Exchange` hold. Whatever a neighbour says or serves, our
model moves by a small part of its travel at most, which is its distance from the initial weights.
So a liar can spoil the agreement, but cannot choose the model.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from peerfl.defense.buffers import BufferMixer
from peerfl.defense.sketch import CountSketch
from peerfl.defense.vectors import distance, distances, norm
from peerfl.errors import InputError
from peerfl.learning.replica import Replica
from peerfl.network.step import Step
from peerfl.protocol.catch_up import loss_of
from peerfl.protocol.digests import digest_of
from peerfl.protocol.exchange import Exchange, once_each
from peerfl.protocol.sender import Shown
from peerfl.results.record import POSITION_SIZE, relative

# Distances, as fractions of our travel.
NEGLIGIBLE = 0.005  # a candidate within this is adopted without being tried
TOLERANCE = 0.05  # one beyond this is never adopted
RANGE = 2.5 * TOLERANCE  # holds all who can adopt one candidate, so they choose among the same
LOSS_TOLERANCE = 0.02
BUFFER_TOLERANCE = 0.05
TIE = 1.01  # within this factor of the most central, rank decides and rounding does not
ROUNDING = 1e-5  # of a float32 sketch, relative to the model's norm


class FinalExchange(Exchange):
    def __init__(self, *parts: Any, origin: Tensor) -> None:
        """`origin` is the sketch from which travel is measured."""
        super().__init__(*parts)
        self._origin = origin
        self._agreement: dict[str, Any] = {}

    def _steps(self) -> Iterator[Step]:
        yield from super()._steps()
        if self.config.adopts_one_model:
            self.context = replace(self.context)  # without the sketch from before the mix
            yield from self._adopt_candidate()
        yield from self._compare()

    def _adopt_candidate(self) -> Iterator[Step]:
        context, sender, watch = self.context, self.sender, self.watch
        _reset_batch_counts(self.replica)
        with watch(sender.phase):
            shown = sender.show(context, self.neighbours)
            buffers = sender.buffers(context, self.replica.buffers)
        sketches: dict[int, Tensor] = {}
        with watch("sketch"):
            outgoing = once_each(self._sketch_of, shown)
        yield self._small_step("settled sketch", outgoing, context.sketch.size, sketches)

        travel, claimed = distance(context.s, self._origin), distances(context.s, sketches)
        near = {j: sketches[j] for j in sketches if claimed[j] <= RANGE * travel}
        candidate = medoid(near | {context.rank: context.s})
        offered = near if sender.reciprocates else sketches
        asks = {j: (j == candidate, j in offered) for j in sketches}
        answers: dict[int, Tensor] = {}
        yield self._small_step("choice", once_each(context.w.new_tensor, asks, tuple), 2, answers)

        def whole(each: Shown) -> Tensor:
            is_ours = each.model is context.w and buffers is self.replica.buffers
            return self.replica.vector if is_ours else torch.cat([each.model, buffers])

        def keep(rank: int, message: Tensor) -> None:
            pulled[rank] = message.to(context.w.device, copy=True)

        pulled: dict[int, Tensor] = {}
        served = once_each(whole, {j: shown[j] for j in answers if answers[j][0] and j in offered})
        pull = [candidate] if candidate in answers and answers[candidate][1] else []
        size, pinned = len(self.replica.vector), self.replica.vector.is_cuda
        yield Step("candidate", served, pull, size, torch.float32, keep, pinned=pinned)

        self._agreement["candidate"] = candidate
        if candidate == context.rank:
            return
        with watch("verify"):
            model = pulled.get(candidate)
            flaw = "not served" if model is None else self._flaw(model, claimed[candidate], travel)
        if flaw:
            self._agreement["refused"] = flaw
        else:
            self.replica.vector.copy_(pulled[candidate])
            self.replica.write()

    def _flaw(self, model: Tensor, claimed: float, travel: float) -> str | None:
        """Why the candidate is not to be adopted. Its sketch lay `claimed` away from ours."""
        context, replica = self.context, self.replica
        parameters, buffers = model.split([len(context.w), len(replica.buffers)])
        limits = BufferMixer(
            replica.buffers, replica.buffer_sizes, replica.trained_buffers, BUFFER_TOLERANCE
        )
        if not model.isfinite().all():
            return "non-finite model"
        apart = distance(parameters, context.w)
        if (apart - ROUNDING * norm(context.w)) / context.sketch.stretch() > claimed:
            return "farther than its sketch"
        if apart > TOLERANCE * travel:
            return "too far"
        if not limits.is_near(buffers):
            return "other buffers"
        if apart <= NEGLIGIBLE * travel and buffers.equal(replica.buffers):
            return None
        try:
            ours = context.judge.balanced_loss(context.w)
        except InputError:  # a Peer without a score
            return None
        # Or a node whose own loss is near zero would refuse anything.
        allowed = LOSS_TOLERANCE * max(abs(ours), (context.judge.unit or 0.0) / 2)
        return None if loss_of(self, model) <= ours + allowed else "higher loss"

    def _compare(self) -> Iterator[Step]:
        """Swaps digests and sketches, and notes what each neighbour says that it holds."""
        context = self.context
        with self.watch("sketch"):
            sketch, digest = context.sketch(context.w), digest_of(self.replica)
        tail = torch.tensor(list(digest), dtype=torch.uint8, device=sketch.device)
        ours, travel = torch.cat([sketch.view(torch.uint8), tail]), distance(sketch, self._origin)
        held = []

        def hear(rank: int, message: Tensor) -> None:
            head, tail = message.to(sketch.device, copy=True).split([sketch.nbytes, len(digest)])
            theirs = bytes(tail.tolist())
            apart = 0.0 if theirs == digest else distance(head.view(torch.float32), sketch)
            held.append({"rank": rank, "digest": theirs.hex(), "apart": relative(apart, travel)})

        outgoing = dict.fromkeys(self.neighbours, ours)
        yield Step("digest", outgoing, self.neighbours, len(ours), torch.uint8, hear)
        shorten = CountSketch(len(sketch), POSITION_SIZE, self.config.hash_seed)
        position = shorten((sketch - self._origin).cpu()).nan_to_num().tolist()
        self._agreement |= {"digest": digest.hex(), "neighbours": held, "position": position}

    def record(self) -> dict[str, Any]:
        return super().record() | {"agreement": self._agreement}


def medoid(sketches: dict[int, Tensor]) -> int:
    """The lowest rank among those with about the least sum of distances to the others."""
    ranks = sorted(sketches)
    points = torch.stack([sketches[j] for j in ranks]).double()
    sums = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist").sum(dim=1)
    return ranks[int((sums <= TIE * sums.min()).int().argmax())]


def _reset_batch_counts(replica: Replica) -> None:
    """BatchNorm's counters differ by site, and play no part in a prediction."""
    for name, buffer in replica.module.named_buffers():
        if name.endswith("num_batches_tracked") and name not in replica.personal:
            buffer.zero_()
