"""The exchange under `--pull-budget` or `--wire-bits`, where each neighbour gets its own message.

A request names the share and the step, so both sides know the message's size. The sender serves at
most a whole model, and the receiver expects only what it asked for.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerfl.attacks.base import Shown
from peerfl.defense import needs
from peerfl.defense.base import Verdict
from peerfl.defense.sliced.columns import ROWS, Arc, deal
from peerfl.defense.sliced.mixers import Mean
from peerfl.defense.sliced.share import Share
from peerfl.defense.vectors import distances, norm
from peerfl.protocol.exchange import Exchange
from peerfl.protocol.modulo import step_for
from peerfl.protocol.shares import Request, ShareCodec
from peerfl.protocol.step import Step

WRAPPED = Verdict(False, "values wrapped")


class SlicedExchange(Exchange):
    request_details = 3

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._shares = ShareCodec(self.config, self.context.round, self.flat)
        self._mixer: Mean | None = None  # without a budget, the rule itself gets whole models
        self._requests: dict[int, Request] = {}
        self._wrapped: dict[int, int] = {}  # failed checks, for each neighbour that delivered

    def _ask(self, drawn: set[int], sketches: dict[int, Tensor]) -> dict[int, tuple[float, ...]]:
        claimed = {j: sketches[j] for j in sorted(drawn) if j in sketches}
        gaps = distances(self.context.s, claimed) if claimed else {}
        arcs, steps = self._deal(drawn, gaps), self._step_sizes(gaps)
        self._requests = {j: Request(arcs[j], steps.get(j, 0.0)) for j in arcs if arcs[j].length}
        return {j: (*arc, step) for j, (arc, step) in self._requests.items()}

    def _deal(self, wanted: set[int], gaps: dict[int, float]) -> dict[int, Arc]:
        context, strips = self.context, self._shares.columns.strips
        whole = dict.fromkeys(wanted, Arc(0, strips))
        if self.config.budget is None:
            return whole
        self._mixer = needs.mixer_for(self.rule, self.config)(self.rule, gaps)
        sizes = self._mixer.sizes(wanted)
        if self.adversary and self.adversary.studies_models:
            return whole  # nothing holds an attacker to the budget
        lots = np.random.default_rng(context.private_seed("shares"))
        return deal(sizes, self.config.budget, strips, lots)

    def _step_sizes(self, gaps: dict[int, float]) -> dict[int, float]:
        if not self.config.bits:
            return {}
        columns = self._shares.columns
        root = math.sqrt(columns.strips * columns.strip_size)
        # A small sketch may understate a distance, and too wide a span costs less than too narrow.
        margin = 1 + self.context.sketch.variance**0.5
        magnitude = norm(self.context.w) / root
        steps = [
            step_for(margin * gap / root, magnitude, self.config.bits) for gap in gaps.values()
        ]
        return dict(zip(gaps, torch.tensor(steps, dtype=torch.float32).tolist(), strict=True))

    def _model_step(
        self,
        serve: dict[int, list[float]],
        pull: list[int],
        shown: dict[int, Shown],
        buffers: Tensor,
    ) -> Step:
        shares, outgoing = self._shares, {}
        for j, details in serve.items():
            if request := shares.understand(*details):
                model = shown[j].model
                if self.adversary:
                    asked = shares.columns.mask(request.arc).to(model.device)
                    model = self.adversary.show_share(j, asked, model)
                outgoing[j] = shares.encode(request, model, buffers)
        sizes = {j: shares.nbytes(self._requests[j].arc) for j in pull}
        largest = max(sizes.values(), default=1)
        return Step("model", outgoing, pull, largest, torch.uint8, self._receive, sizes)

    def _receive(self, rank: int, message: Tensor) -> None:
        w, columns = self.context.w, self._shares.columns
        with self.watch("verify"):
            message = message.to(w.device)
            buffers = self._shares.decode_buffers(self._requests[rank], message)
            if self._mixer:
                share = Share(columns, list(self._decode(rank, message)))
                self._take_share(self._mixer, rank, share, buffers)
            else:
                model = w.clone()
                if columns.add(model, self._decode(rank, message)):
                    self._take_model(rank, model, buffers)
                else:
                    self.verdicts[rank] = WRAPPED

    def _decode(self, rank: int, message: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The offset in chunks, but for those that wrapped so much that they are noise."""
        self._wrapped[rank] = 0
        for strips, (offset, wrapped) in self._shares.decode(self._requests[rank], message):
            self._wrapped[rank] += wrapped
            if offset is None:
                self.context.incomplete.add(rank)
            else:
                yield strips, offset

    def _take_share(self, mixer: Mean, rank: int, share: Share, buffers: Tensor) -> None:
        if not share.pieces:
            self.verdicts[rank] = WRAPPED
            return
        gap = share.length() / math.sqrt(share.fraction)
        if self._is_malformed(rank, gap, buffers):
            return
        if self.adversary and self.adversary.studies_models:
            self.adversary.observe(rank, share.add_to(self.context.w.clone()))
        self.verdicts[rank] = verdict = mixer.verify(rank, share, gap)
        if verdict.passed:
            mixer.add(rank, share)
            self._buffers.add(rank, buffers, self._shares.buffer_places(self._requests[rank].arc))

    def _mix(self) -> Iterable[int]:
        return self._mixer.mix() if self._mixer else super()._mix()

    def record(self) -> dict[str, Any]:
        record, columns = super().record(), self._shares.columns
        for rank, wrapped in self._wrapped.items():
            strips = self._requests[rank].arc.length
            entry = record["neighbours"][str(rank)]
            entry["share"] = strips / columns.strips
            if self.config.bits:
                entry["wrapped"] = wrapped / (strips * columns.strip_size // ROWS)
        return record
