"""A node and its links: it starts in step with the network, and runs its exchanges over it."""

import logging
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING

from peerfl import build
from peerfl.config import Config
from peerfl.network.step import Step
from peerfl.network.transport import Transport
from peerfl.node.node import Node, resume_together
from peerfl.protocol.catch_up import CatchUp, Staleness
from peerfl.protocol.exchange import Exchange
from peerfl.protocol.witness import Witness
from peerfl.results.entry import check_resumed_settings, store_resumed_settings
from peerfl.results.journal import NO_RECORDS, SignedJournal

if TYPE_CHECKING:
    from peerfl.network.sites import Sites

log = logging.getLogger("peerfl")


class Session:
    def __init__(self, node: Node, transport: Transport) -> None:
        self.node, self.transport, self.config = node, transport, node.config

    def start(self, stored: Config) -> None:
        """Brings the node to its first round, from its checkpoint under `--resume`.

        `stored` has the settings as the run folder is to keep them.
        """
        if not (self.config.resume and (store := self.node.store)):
            self.join_at(0)
            return

        def agree(done: int) -> int:
            first = self.join_at(done)
            check_resumed_settings(stored, store.folder)
            return first

        resume_together([self.node], agree)
        store_resumed_settings(stored, store.folder)

    def join_at(self, done: int) -> int:
        """The round that the network lets us start from, after `done` rounds of our own.

        A resumed node waits for a neighbour, since alone it would only train over its checkpoints.
        One that was lost in its last round may well be the last one running, and may end alone.
        """
        first, store = self.transport.starting_round(done), self.node.store
        left = self.config.total_rounds - first
        resumed = self.config.resume or done > 0  # a Trainer may resume into a new folder
        if resumed and store and left > (0 if store.folder.finished else 1):
            self.transport.require_link()
        return first

    def skip_if_behind(self) -> bool:
        """Skips a round that the neighbours have left. The last is never skipped."""
        node, round = self.node, self.node.round
        neighbours = node.topology.neighbours(node.rank, round)
        if round >= self.config.total_rounds - 1 or not self._is_behind(neighbours):
            return False
        self.transport.leave(round)
        node.skip()
        return True

    def _is_behind(self, neighbours: list[int]) -> bool:
        return self.transport.should_skip(self.node.round, neighbours)

    def run(self, exchange: Exchange) -> None:
        transport, round = self.transport, self.node.round
        with exchange.watch("wait"):
            transport.rendezvous(round, exchange.neighbours)
        for step in self._steps(exchange):
            with exchange.watch("transfer"):
                transport.send_and_receive(step)
        exchange.absences = transport.absences(exchange.neighbours)
        transport.leave(round)

    def _steps(self, exchange: Exchange) -> Iterator[Step]:
        return exchange.steps()


class MemberSession(Session):
    """Under `--members`, where records are signed, and a node that was long away catches up."""

    transport: "Sites"

    def __init__(self, node: Node, transport: Transport) -> None:
        super().__init__(node, transport)
        self._signer = build.make_signer(node.config)
        if node.store:
            node.store.journal = SignedJournal(node.store.folder, self._signer)

    def join_at(self, done: int) -> int:
        self._catch_up = CatchUp(newcomer=done == 0)
        return super().join_at(done)

    def _is_behind(self, neighbours: list[int]) -> bool:
        if behind := super()._is_behind(neighbours):
            self._catch_up.skip()
        return behind

    def _steps(self, exchange: Exchange) -> Iterator[Step]:
        previous = self.node.store.journal.head if self.node.store else NO_RECORDS
        witness = Witness(self._signer, previous, self.transport.met, self.transport.identity)
        return witness.steps(exchange, chain(self._catching_up(exchange), exchange.steps()))

    def _catching_up(self, exchange: Exchange) -> Iterator[Step]:
        catch_up, was, rank = self._catch_up, self._catch_up.staleness, self.node.rank
        if median := (yield from catch_up.steps(exchange, *self.transport.attendance())):
            exchange.adopt(*median)
            names = ", ".join(map(self.transport.channel.name, median.sources))
            log.warning(f"node {rank}: caught up in round {self.node.round}, from {names}")
        elif was == Staleness.BEHIND and not catch_up.staleness:
            log.warning(
                f"node {rank}: most neighbours did not agree on a better model; keeping our own"
            )


def make_session(node: Node, transport: Transport) -> Session:
    return (MemberSession if node.config.members else Session)(node, transport)
