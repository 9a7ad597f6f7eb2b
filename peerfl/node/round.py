"""The bookkeeping around one round's training and exchange, for `Node` and `Peer` alike."""

import logging
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from peerfl.defense.base import TrainingStats
from peerfl.defense.vectors import distance, norm
from peerfl.errors import InputError
from peerfl.node.member import NodeState
from peerfl.protocol.entries import finite_or_none
from peerfl.protocol.exchange import Exchange
from peerfl.results.folder import Record, make_record
from peerfl.support.stopwatch import Stopwatch

log = logging.getLogger("peerfl")
COLUMNS = ("accuracy", "loss", "attack_success_rate")  # other numbers go under "metrics"
EXPLOSION = 10.0  # a round that multiplies both the weights and the loss by more has diverged
FLOAT16_ERROR = 2e-4  # the typical relative error of rounding to float16


class Round:
    """Make one before training. Then call `exchange`, carry that out, and call `record`."""

    def __init__(self, member: NodeState, number: int) -> None:
        self.member, self.number, self.replica = member, number, member.replica
        device = self.replica.vector.device
        synchronise = partial(torch.cuda.synchronize, device) if device.type == "cuda" else None
        self.watch = Stopwatch(synchronise)
        self.diverged = False
        member.snapshot.take()

    def exchange(self, work: TrainingStats) -> Exchange:
        member, snapshot = self.member, self.member.snapshot
        with self.watch("train"):
            self.replica.read()
            # Undone, because NaNs would never leave the model again.
            self.diverged = not snapshot.is_finite() or self._has_exploded()
            if self.diverged:
                snapshot.restore()
                self._warn(
                    "diverged",
                    f"its own training diverged in round {self.number} and was undone; "
                    "unless it has mixed in poison, lower the learning rate",
                )
            for name in snapshot.note_changes():
                self._warn(
                    "frozen",
                    f"{name} is frozen, yet it changed. It stays local and is never exchanged; "
                    "say so with --personal, or make it a buffer",
                )
            self._check_resolution()
        self._exchange = member.exchange(self.number, self.watch, work)
        return self._exchange

    def _has_exploded(self) -> bool:
        """Weights can blow up and stay finite. The loss tells that from a start near zero."""
        w, start, judge = self.replica.parameters, self.member.start, self.member.judge
        if distance(w, start) <= EXPLOSION * norm(start):
            return False
        try:
            before, after = judge.batch_loss(start), judge.batch_loss(w)
        except InputError:  # a Peer without a score
            return False
        return not after <= before + EXPLOSION * abs(before)

    def _check_resolution(self) -> None:
        if self.member.config.wire_dtype == "float16" and self.number == 0:
            w = self.replica.parameters
            if 0 < distance(w, self.member.start) < FLOAT16_ERROR * norm(w):
                self._warn("float16", "--wire-dtype float16 rounds away most of a round's update")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self.member.warned:
            self.member.warned.add(topic)
            log.warning(f"node {self.member.rank}: {message}")

    @property
    def found(self) -> dict[str, Tensor]:
        """What `--anti-backdoor` has found so far, if it refused anyone in this round."""
        guard = self.member.guard
        refused = guard and any(finding.refuses for finding in guard.findings.values())
        return guard.found() if guard and refused else {}

    def record(self, measured: Mapping[str, float | None]) -> Record:
        numbers = {name: finite_or_none(value) for name, value in measured.items()}
        facts = self._exchange.record() | {name: numbers.pop(name, None) for name in COLUMNS}
        if numbers:
            facts["metrics"] = numbers
        seconds = dict(self.watch.seconds)
        return make_record(self.number, diverged=self.diverged, seconds=seconds, **facts)
