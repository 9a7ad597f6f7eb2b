"""Checks what a round's training did to the model, before any neighbour sees it."""

import logging

from peerfl.config import Config
from peerfl.defense.base import Judge
from peerfl.defense.vectors import distance, norm
from peerfl.errors import InputError
from peerfl.learning.snapshot import Snapshot

log = logging.getLogger("peerfl")
EXPLOSION = 10.0  # a round that multiplies both the weights and the loss by more has diverged
FLOAT16_ERROR = 2e-4  # the typical relative error of rounding to float16


class TrainingChecks:
    """Each kind of warning is given once."""

    def __init__(self, config: Config, rank: int, snapshot: Snapshot) -> None:
        self.config, self.rank, self.snapshot = config, rank, snapshot
        self._warned: set[str] = set()

    def undo_if_diverged(self, round: int, judge: Judge) -> bool:
        """Whether the round's training was undone. NaNs would never leave the model again."""
        diverged = not self.snapshot.is_finite() or self._has_exploded(judge)
        if diverged:
            self.snapshot.restore()
            self._warn(
                "diverged",
                f"its own training diverged in round {round} and was undone; "
                "unless it has mixed in poison, lower the learning rate",
            )
        return diverged

    def _has_exploded(self, judge: Judge) -> bool:
        """Weights can blow up and stay finite. The loss tells that from a start near zero."""
        w, start = self.snapshot.replica.parameters, self.snapshot.parameters
        if distance(w, start) <= EXPLOSION * norm(start):
            return False
        try:
            before, after = judge.batch_loss(start), judge.batch_loss(w)
        except InputError:  # a Peer without a score
            return False
        return not after <= before + EXPLOSION * abs(before)

    def warn_of_lost_changes(self, round: int) -> None:
        """Of those that the exchange will not carry."""
        for name in self.snapshot.note_changes():
            self._warn(
                "frozen",
                f"{name} is frozen, yet it changed. It stays local and is never exchanged; "
                "say so with --personal, or make it a buffer",
            )
        if self.config.wire_dtype == "float16" and round == 0:
            w = self.snapshot.replica.parameters
            if 0 < distance(w, self.snapshot.parameters) < FLOAT16_ERROR * norm(w):
                self._warn("float16", "--wire-dtype float16 rounds away most of a round's update")

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning(f"node {self.rank}: {message}")
