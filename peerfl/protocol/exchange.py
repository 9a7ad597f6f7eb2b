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
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerfl.attacks.adversary import Adversary
from peerfl.attacks.base import Shown
from peerfl.config.names import RULES
from peerfl.defense import needs
from peerfl.defense.backdoor.guard import AntiBackdoor, Finding
from peerfl.defense.base import TOO_FEW, Context, Rule, Verdict, Work
from peerfl.defense.buffers import BufferMixer
from peerfl.defense.vectors import distance
from peerfl.errors import InputError
from peerfl.learning.flat import FlatModel
from peerfl.protocol.codec import CODECS
from peerfl.protocol.entries import ABSENT, entry_for, finite_or_none
from peerfl.protocol.step import Step
from peerfl.support.stopwatch import Stopwatch


class Exchange:
    """One node's side of one round."""

    request_details = 0  # numbers in a request, besides whether we want and whether we offer

    def __init__(
        self,
        context: Context,
        neighbours: list[int],
        flat: FlatModel,
        rule: Rule,
        adversary: Adversary | None,
        watch: Stopwatch,
        guard: AntiBackdoor | None = None,
    ) -> None:
        self.context, self.config, self.neighbours = context, context.config, neighbours
        self.flat, self.rule, self.adversary, self.watch = flat, rule, adversary, watch
        self.verdicts = dict.fromkeys(neighbours, ABSENT)
        self.guard = guard
        self.findings: dict[int, Finding] = {}
        self._held: dict[int, tuple[Tensor, Tensor]] = {}  # models and buffers, for the guard
        self.mixed: list[int] = []
        self.absences: dict[int, str] = {}  # why a neighbour gave no answer, if the driver knows
        self.caught_up_from: list[int] = []  # whose models took the place of ours
        self.copies_messages = True  # needless if the driver never overwrites what it delivered
        self._sent, self._received = Counter[int](), Counter[int]()  # bytes, by neighbour
        factor = self.config.radius_factor(context.round)
        self._buffers = BufferMixer(flat.buffers, flat.buffer_sizes, flat.trained_buffers, factor)
        self._codec = CODECS[self.config.wire_dtype]

    def steps(self) -> Iterator[Step]:
        for step in self._steps():
            yield step
            self.count(step)

    def count(self, step: Step) -> None:
        self._sent.update(step.sent)
        self._received.update(step.received)

    def _steps(self) -> Iterator[Step]:
        context, rule, watch, present = self.context, self.rule, self.watch, self.neighbours
        with watch("screen"):
            rule.begin(context)
        shown = dict.fromkeys(present, Shown(context.w))
        buffers, work = self.flat.buffers, context.work
        if self.adversary:
            with watch("attack"):
                shown = self.adversary.show(context, present)
                buffers, work = (
                    self.adversary.buffers(context, buffers),
                    self.adversary.attack.boast(work),
                )

        if needs.hears_work(rule, self.config):
            stated: dict[int, Tensor] = {}
            outgoing = dict.fromkeys(present, context.w.new_tensor(work))
            yield self._small_step("work", outgoing, len(work), stated)
            context.stated = {
                j: Work(*stated[j].nan_to_num().clamp(min=0).tolist()) for j in stated
            }
            present = list(stated)

        sketches: dict[int, Tensor] = {}
        if rule.uses_sketches:
            with watch("sketch"):
                outgoing = _once_each(self._sketch_of, {j: shown[j] for j in present})
            yield self._small_step("sketch", outgoing, context.sketch.size, sketches)
            present = list(sketches)

        with watch("screen"):
            passed = self._screen(present, sketches)
            wanted = self._ask(self._draw(passed), sketches)
            self._set_aside(passed - wanted.keys(), "not drawn")
            strict = self.config.reciprocal and not self.adversary
            offered = passed if strict else set(present)
            nothing = (0,) * self.request_details
            asks = {j: (j in wanted, j in offered, *wanted.get(j, nothing)) for j in present}
            outgoing = _once_each(lambda ask: context.w.new_tensor(ask), asks, key=lambda ask: ask)
        requests: dict[int, Tensor] = {}
        yield self._small_step("request", outgoing, 2 + self.request_details, requests)

        serve, pull = self._agree(wanted, offered, requests)
        with watch("transfer"):
            step = self._model_step(serve, pull, shown, buffers)
        yield step

        if self.guard:
            with watch("anti-backdoor"):
                self._examine(self.guard)
        with watch("mix"):
            self.mixed = sorted(self._mix())
            self._buffers.mix({j: context.weight(j) for j in self.mixed}, rule.own_share())
            if self.adversary:
                self.adversary.end_round(context)
        if self.guard:
            with watch("anti-backdoor"):
                self.guard.unlearn(context)

    def _sketch_of(self, shown: Shown) -> Tensor:
        if shown.sketch is not None:
            return shown.sketch
        context = self.context
        return context.s if shown.model is context.w else context.sketch(shown.model)

    def _model_step(
        self,
        serve: dict[int, list[float]],
        pull: list[int],
        shown: dict[int, Shown],
        buffers: Tensor,
    ) -> Step:
        outgoing = _once_each(partial(self._encode, buffers), {j: shown[j] for j in serve})
        size = self._codec.size(len(self.flat.vector))
        return Step("model", outgoing, pull, size, self._codec.dtype, self._receive)

    def _encode(self, buffers: Tensor, shown: Shown) -> Tensor:
        if shown.model is self.context.w and buffers is self.flat.buffers:
            return self._codec.encode(self.flat.vector)
        return self._codec.encode(
            torch.cat([shown.model, buffers]) if len(buffers) else shown.model
        )

    def _small_step(
        self, name: str, outgoing: dict[int, Tensor], size: int, into: dict[int, Tensor]
    ) -> Step:
        def keep(rank: int, message: Tensor) -> None:
            into[rank] = message.to(device, copy=self.copies_messages)

        device = self.context.w.device
        return Step(name, outgoing, list(outgoing), size, torch.float32, keep)

    def _screen(self, present: list[int], sketches: dict[int, Tensor]) -> set[int]:
        if sketches:
            finite = torch.stack(list(sketches.values())).norm(dim=1).isfinite().tolist()
            sketches = {j: sketches[j] for j, ok in zip(present, finite, strict=True) if ok}
            self.verdicts |= dict.fromkeys(present, Verdict(False, "non-finite sketch"))
            present = list(sketches)
        if self.rule.chooses_on_sketches and self._refuses_as_too_few(present):
            return set()
        verdicts = self._returned("screen", self.rule.screen(present, sketches), Mapping)
        for verdict in verdicts.values():
            self._returned("screen", verdict, Verdict)
        self.verdicts |= {j: verdicts.get(j, Verdict(False, "not chosen")) for j in present}
        return {j for j in present if self.verdicts[j].passed}

    def _refuses_as_too_few(self, ranks: list[int]) -> bool:
        too_few = not self.rule.is_enough(len(ranks), self.context.degree)
        self._set_aside(ranks if too_few else (), TOO_FEW)
        return too_few

    def _draw(self, passed: set[int]) -> set[int]:
        """At most `max_pulls`, by lot, so that looking close wins no place."""
        limit = self.config.max_pulls
        if limit is None or len(passed) <= limit:
            return passed
        lots = np.random.default_rng(self.context.private_seed("pulls"))
        return set(lots.permutation(sorted(passed))[:limit].tolist())

    def _ask(self, drawn: set[int], sketches: dict[int, Tensor]) -> dict[int, tuple[float, ...]]:
        """Whom to pull, with the details of each request."""
        return dict.fromkeys(drawn, ())

    def _set_aside(self, ranks: Iterable[int], reason: str) -> None:
        for j in ranks:
            self.verdicts[j] = self.verdicts[j]._replace(passed=False, reason=reason)

    def _agree(
        self, wanted: Collection[int], offered: set[int], requests: dict[int, Tensor]
    ) -> tuple[dict[int, list[float]], list[int]]:
        """A model crosses an edge if one side wants it and the other offers it."""
        serve, pull = {}, []
        for j in self.neighbours:
            if j not in requests:
                self.verdicts[j] = ABSENT
                continue
            wants, offers, *details = requests[j].tolist()
            if wants and j in offered:
                serve[j] = details
            if j in wanted and offers:
                pull.append(j)
                self.verdicts[j] = ABSENT  # until its model arrives
            elif j in wanted:
                self._set_aside([j], "not served")
        if self.config.rule in RULES:
            # Each node starts after its own rank, or all would queue at the lowest rank's uplink.
            pull.sort(key=lambda j: j < self.context.rank)
        return serve, pull

    def _receive(self, rank: int, message: Tensor) -> None:
        parameters = len(self.context.w)
        with self.watch("verify"):
            vector = self._codec.decode(message, self.flat.vector)
            self._take_model(rank, vector[:parameters], vector[parameters:])

    def _take_model(self, rank: int, model: Tensor, buffers: Tensor) -> None:
        gap = distance(self.context.w, model)
        if self._is_malformed(rank, gap, buffers):
            return
        if self.adversary:
            self.adversary.observe(rank, model)
        verdict = self.rule.verify(rank, model, gap)
        self.verdicts[rank] = self._returned("verify", verdict, Verdict)
        if verdict.passed and self.guard:
            self._held[rank] = model.clone(), buffers.clone()
        elif verdict.passed:
            self._add(rank, model, buffers)

    def _add(self, rank: int, model: Tensor, buffers: Tensor) -> None:
        self.rule.add(rank, model)
        self._buffers.add(rank, buffers)

    def _examine(self, guard: AntiBackdoor) -> None:
        held, self._held = self._held, {}
        self.findings = guard.examine(self.context, {j: model for j, (model, _) in held.items()})
        for j, (model, buffers) in held.items():
            self.rule.examined(j, self.findings[j].suspicion)
            if self.findings[j].refuses:
                self._set_aside([j], self.findings[j].reason)
            else:
                self._add(j, model, buffers)

    def _is_malformed(self, rank: int, gap: float, buffers: Tensor) -> bool:
        """If so, the rule is told, and the verdict is settled."""
        flaw = self._buffers.flaw(buffers) if math.isfinite(gap) else "non-finite model"
        if flaw:
            self.verdicts[rank] = Verdict(False, flaw, gap)
            self.rule.malformed(rank)
        return flaw is not None

    def _mix(self) -> Iterable[int]:
        passed = [j for j, verdict in self.verdicts.items() if verdict.passed]
        if not self.rule.chooses_on_sketches and self._refuses_as_too_few(passed):
            return []
        return self._returned("mix", self.rule.mix(), Iterable)

    def _returned(self, method: str, value: Any, kind: type) -> Any:
        """A user's rule that returns the wrong thing would otherwise fail in our code."""
        if not isinstance(value, kind):
            raise InputError(
                f"{type(self.rule).__name__}.{method} gave {type(value).__name__} "
                f"where {kind.__name__} is expected"
            )
        return value

    def record(self) -> dict[str, Any]:
        mixed = set(self.mixed)
        present = sum(verdict is not ABSENT for verdict in self.verdicts.values())
        entries = {j: entry_for(each, j in mixed) for j, each in self.verdicts.items()}
        for j, entry in entries.items():
            entry["bytes_sent"], entry["bytes_received"] = self._sent[j], self._received[j]
            if (trust := self.rule.trust_in(j)) is not None:
                entry["trust"] = finite_or_none(trust)
        for j, finding in self.findings.items():
            entries[j] |= finding.record()
        for j, reason in self.absences.items():
            if self.verdicts[j] is ABSENT:
                entries[j]["reason"] = reason
        return {
            "bytes_sent": self._sent.total(),
            "bytes_received": self._received.total(),
            "bytes_full": present * self.flat.vector.nbytes,
            "mixed": self.mixed,
            "neighbours": {str(j): entry for j, entry in entries.items()},
        } | ({"caught_up_from": self.caught_up_from} if self.caught_up_from else {})


def _once_each(
    make: Callable[[Any], Tensor], sources: dict[int, Any], key: Callable[[Any], Any] = id
) -> dict[int, Tensor]:
    """Neighbours that are shown the same thing share one tensor."""
    distinct = {key(source): source for source in sources.values()}
    made = {name: make(source) for name, source in distinct.items()}
    return {j: made[key(source)] for j, source in sources.items()}
