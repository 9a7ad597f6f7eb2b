"""Steps 2 to 8 of a round: sketch, screen, ask, pull, verify and mix. No I/O happens here.

`Exchange.steps` yields what to send, and its driver delivers what arrived. Invariants:

- All nodes yield the same steps in the same order, and every send has a matching receive.
- What is received has a size that we worked out ourselves, never a size that a peer named.
- Our model changes only after the last step, so never while it is being served.
- A neighbour that delivers nothing in some step is absent for the rest of the round.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerfl.defense import capabilities
from peerfl.defense.base import TOO_FEW, Context, Rule, TrainingStats, Verdict, checked
from peerfl.defense.buffers import BufferMixer
from peerfl.defense.wrapper import Wrapper
from peerfl.network.step import Step
from peerfl.protocol.codec import Codec, Received, Request
from peerfl.protocol.entries import ABSENT, entry_for
from peerfl.protocol.sender import Sender, Shown
from peerfl.support.stopwatch import Stopwatch


class Exchange:
    """One node's side of one round."""

    def __init__(
        self,
        context: Context,
        neighbours: list[int],
        codec: Codec,
        defence: Rule | Wrapper,
        sender: Sender,
        watch: Stopwatch,
    ) -> None:
        self.context, self.config, self.neighbours = context, context.config, neighbours
        self.codec, self.defence, self.sender, self.watch = codec, defence, sender, watch
        self.rule = defence.rule if isinstance(defence, Wrapper) else defence
        self.replica = replica = codec.replica
        self.verdicts = dict.fromkeys(neighbours, ABSENT)
        self.mixed: list[int] = []
        self.absences: dict[int, str] = {}  # why a neighbour gave no answer, if the driver knows
        self.caught_up_from: list[int] = []  # whose models took the place of ours
        self.facts: dict[str, Any] = {}  # what the driver adds to the record
        self.copies_messages = True  # needless if the driver never overwrites what it delivered
        self._sent, self._received = Counter[int](), Counter[int]()  # bytes, by neighbour
        self._requests: dict[int, Request] = {}  # ours
        self._coding: dict[int, dict[str, float]] = {}  # what the codec records of each message
        factor = self.config.radius_factor(context.round)
        self._buffers = BufferMixer(
            replica.buffers, replica.buffer_sizes, replica.trained_buffers, factor
        )

    def adopt(self, vector: Tensor, sources: list[int]) -> None:
        """Before the first step, puts the result of catching up in the place of our model."""
        context = self.context
        # The round's start moves along, so that rules see a step of the usual length.
        context.start.sub_(context.w).add_(vector[: len(context.w)])
        self.replica.vector.copy_(vector)
        self.replica.write()
        self.caught_up_from, context.caught_up = sources, True

    def steps(self) -> Iterator[Step]:
        for step in self._steps():
            yield step
            self.count(step)

    def count(self, step: Step) -> None:
        self._sent.update(step.sent)
        self._received.update(step.received)

    def _steps(self) -> Iterator[Step]:
        context, rule, sender, watch = self.context, self.rule, self.sender, self.watch
        present = self.neighbours
        with watch("screen"):
            rule.begin(context)
        with watch(sender.phase):
            shown = sender.show(context, present)
            buffers, work = sender.buffers(context, self.replica.buffers), sender.work(context)

        if capabilities.reads_reports(rule, self.config):
            reported: dict[int, Tensor] = {}
            outgoing = dict.fromkeys(present, context.w.new_tensor(work))
            yield self._small_step("work", outgoing, len(work), reported)
            context.reported = {
                j: TrainingStats(*reported[j].nan_to_num().clamp(min=0).tolist()) for j in reported
            }
            present = list(reported)

        sketches: dict[int, Tensor] = {}
        if rule.uses_sketches:
            with watch("sketch"):
                outgoing = once_each(self._sketch_of, {j: shown[j] for j in present})
            yield self._small_step("sketch", outgoing, context.sketch.size, sketches)
            present = list(sketches)

        with watch("screen"):
            passed = self._screen(present, sketches)
            drawn, limited = self._draw(passed), not sender.studies_models
            self._requests = wanted = self.codec.requests(rule, drawn, sketches, limited)
            self._refuse(passed - wanted.keys(), "not drawn")
            offered = passed if self.config.reciprocal and sender.reciprocates else set(present)
            nothing = (0,) * len(self.codec.whole)
            asks = {j: (j in wanted, j in offered, *wanted.get(j, nothing)) for j in present}
            outgoing = once_each(context.w.new_tensor, asks, key=tuple)
        requests: dict[int, Tensor] = {}
        yield self._small_step("request", outgoing, 2 + len(nothing), requests)

        serve, pull = self._agree(wanted, offered, requests)
        with watch("transfer"):
            step = self._model_step(serve, pull, shown, buffers)
        yield step

        with watch("mix"):
            # A user's rule may name its own model too, or give ranks of another type.
            self.mixed = sorted({*map(int, self._mix())}.intersection(self.neighbours))
            self._buffers.mix({j: rule.weight_in_mean(j) for j in self.mixed}, rule.own_share())
            sender.end_round(context)
            self.defence.end_round()
            self.replica.write()

    def _sketch_of(self, shown: Shown) -> Tensor:
        if shown.sketch is not None:
            return shown.sketch
        context = self.context
        return context.s if shown.model is context.w else context.sketch(shown.model)

    def _model_step(
        self, serve: dict[int, Request], pull: list[int], shown: dict[int, Shown], buffers: Tensor
    ) -> Step:
        codec = self.codec
        served = {
            j: (request, self.sender.serve(j, shown[j].model, codec, request), buffers)
            for j, request in serve.items()
        }
        outgoing = once_each(
            lambda each: codec.encode(*each), served, key=lambda each: (each[0], id(each[1]))
        )
        sizes = {j: codec.nbytes(self._requests[j]) // codec.dtype.itemsize for j in pull}
        largest, pinned = max(sizes.values(), default=1), self.replica.vector.is_cuda
        return Step("model", outgoing, pull, largest, codec.dtype, self._receive, sizes, pinned)

    def _small_step(
        self, name: str, outgoing: dict[int, Tensor], size: int, into: dict[int, Tensor]
    ) -> Step:
        def keep(rank: int, message: Tensor) -> None:
            into[rank] = message.to(device, copy=self.copies_messages)

        device, pinned = self.context.w.device, self.context.w.is_cuda
        return Step(name, outgoing, list(outgoing), size, torch.float32, keep, pinned=pinned)

    def _screen(self, present: list[int], sketches: dict[int, Tensor]) -> set[int]:
        if sketches:
            finite = torch.stack(list(sketches.values())).norm(dim=1).isfinite().tolist()
            sketches = {j: sketches[j] for j, ok in zip(present, finite, strict=True) if ok}
            self.verdicts |= dict.fromkeys(present, Verdict(False, "non-finite sketch"))
            present = list(sketches)
        if self.rule.chooses_on_sketches and self._refuses_as_too_few(present):
            return set()
        verdicts = checked(self.rule, "screen", self.rule.screen(present, sketches), Mapping)
        for verdict in verdicts.values():
            checked(self.rule, "screen", verdict, Verdict)
        self.verdicts |= {j: verdicts.get(j, Verdict(False, "not chosen")) for j in present}
        return {j for j in present if self.verdicts[j].passed}

    def _refuses_as_too_few(self, ranks: list[int]) -> bool:
        too_few = not self.rule.is_enough(len(ranks), self.context.degree)
        self._refuse(ranks if too_few else (), TOO_FEW)
        return too_few

    def _draw(self, passed: set[int]) -> set[int]:
        """At most `max_pulls`, at random, so that looking close wins no place."""
        limit = self.config.max_pulls
        if limit is None or len(passed) <= limit:
            return passed
        rng = np.random.default_rng(self.context.private_seed("pulls"))
        return set(rng.permutation(sorted(passed))[:limit].tolist())

    def _refuse(self, ranks: Iterable[int], reason: str) -> None:
        for j in ranks:
            self.verdicts[j] = self.verdicts[j]._replace(passed=False, reason=reason)

    def _agree(
        self, wanted: Collection[int], offered: set[int], requests: dict[int, Tensor]
    ) -> tuple[dict[int, Request], list[int]]:
        """A model crosses an edge if one side wants it and the other offers it."""
        serve, pull = {}, []
        for j in self.neighbours:
            if j not in requests:
                self.verdicts[j] = ABSENT
                continue
            wants, offers, *details = requests[j].tolist()
            if wants and j in offered and self.codec.is_valid(tuple(details)):
                serve[j] = tuple(details)
            if j in wanted and offers:
                pull.append(j)
                self.verdicts[j] = ABSENT  # until its model arrives
            elif j in wanted:
                self._refuse([j], "not served")
        # Each node starts after its own rank, or all would queue at the lowest rank's uplink.
        return serve, sorted(pull, key=lambda j: j < self.context.rank)

    def _receive(self, rank: int, message: Tensor) -> None:
        with self.watch("verify"):
            received = self.codec.decode(self._requests[rank], message)
            self._coding[rank] = received.record
            if not received.complete:
                self.context.incomplete.add(rank)
            self.verdicts[rank] = self._take(rank, received)

    def _take(self, rank: int, received: Received) -> Verdict:
        update, buffers = received.update, received.buffers
        if update is None:
            return Verdict(False, "values wrapped")
        flaw = self._buffers.flaw(buffers) if math.isfinite(update.distance) else "non-finite model"
        if flaw:
            self.rule.malformed(rank)
            return Verdict(False, flaw, update.distance)
        self.sender.observe(rank, update)
        verdict = self.defence.receive(rank, update)
        if verdict.passed:
            self.defence.add_update(rank, update)
            self._buffers.add(rank, buffers, received.places)
        return verdict

    def _mix(self) -> Iterable[int]:
        for rank, reason in self.defence.late_refusals().items():
            self._refuse([rank], reason)
        passed = [j for j, verdict in self.verdicts.items() if verdict.passed]
        if not self.rule.chooses_on_sketches and self._refuses_as_too_few(passed):
            return []
        return self.defence.finish()

    def record(self) -> dict[str, Any]:
        mixed = set(self.mixed)
        present = sum(verdict is not ABSENT for verdict in self.verdicts.values())
        entries = {j: entry_for(each, j in mixed) for j, each in self.verdicts.items()}
        for j, entry in entries.items():
            entry["bytes_sent"], entry["bytes_received"] = self._sent[j], self._received[j]
            entry |= self.defence.record_of(j) | self._coding.get(j, {})
        for j, reason in self.absences.items():
            if self.verdicts[j] is ABSENT:
                entries[j]["reason"] = reason
        return {
            "bytes_sent": self._sent.total(),
            "bytes_received": self._received.total(),
            "bytes_full": present * self.replica.vector.nbytes,
            "mixed": self.mixed,
            "neighbours": {str(j): entry for j, entry in entries.items()},
            **self.facts,
        } | ({"caught_up_from": self.caught_up_from} if self.caught_up_from else {})


def once_each(
    make: Callable[[Any], Tensor], sources: dict[int, Any], key: Callable[[Any], Any] = id
) -> dict[int, Tensor]:
    """Neighbours that are shown the same thing share one tensor."""
    distinct = {key(source): source for source in sources.values()}
    made = {name: make(source) for name, source in distinct.items()}
    return {j: made[key(source)] for j, source in sources.items()}
