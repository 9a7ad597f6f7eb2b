"""A node's links to its neighbours, and a round's exchange over those that are in step.

- The node's own thread moves all tensors. It posts every send before it waits for anything, so
  no graph can deadlock.
- Tensors move on a link only in a round to which both sides have invited each other.
- A node says when its meeting is over, so that a latecomer does not wait for it while others
  wait for the latecomer.
- A watchdog thread watches all the links at once. It closes one that is silent, or overdue while we
  wait on it, and that ends the wait.
"""

import logging
from collections import defaultdict, deque

from torch import Tensor

from peerfl.config import Config
from peerfl.errors import InputError, PeerflError
from peerfl.network.buffers import Buffers, on_host
from peerfl.network.channel import Channel, Link, Transfer
from peerfl.network.clock import REAL, Clock
from peerfl.network.presence import (
    EXCHANGING,
    MEETING,
    WORKING,
    Outage,
    Presence,
    heartbeat_interval,
    left_behind,
    stage_of,
)
from peerfl.network.step import Step
from peerfl.support import heartbeat

log = logging.getLogger("peerfl")
NEW = "it has not come yet"
LONGEST_TICK = 0.5  # a longer gap means that we were frozen, which is not the neighbours' fault


class Mesh:
    def __init__(
        self, config: Config, rank: int, channel: Channel, contacts: list[int], clock: Clock = REAL
    ) -> None:
        self.config, self.rank, self.channel, self._now = config, rank, channel, clock.now
        self._changed = clock.Condition()  # guards all that the threads share
        # A member that is added later is waited for only once it has come.
        self._presence: dict[int, Presence] = defaultdict(lambda: Presence(config, refusal=NEW))
        self._presence.update({j: Presence(config) for j in contacts})
        self._outage = Outage(config)
        self._moved: dict[int, int] = {}  # by each link, at the last tick
        self._links: dict[int, Link] = {}
        self._stage = self._first_round = 0
        self._awaited: set[int] = set()
        self._expecting = self._ever_linked = False
        self._closing = clock.Event()
        self._met: dict[int, Link] = {}
        self._heard: set[int] = set()  # on their present links
        self.delays: dict[int, float] = {}  # how long after us each came to the last meeting
        self._faults: dict[int, str] = {}  # for which links were ended, since the last round
        self._buffers = Buffers()
        self._watchdog = clock.Thread(target=self._watch, daemon=True)
        channel.start(self._serve, self.stop_waiting_for)
        self._watchdog.start()

    def starting_round(self, ours: int) -> int:
        self._first_round = ours
        self._announce(stage_of(ours, WORKING))
        return ours

    def require_link(self) -> None:
        with self._changed:
            self._expecting = True
            while not (self._ever_linked or all(p.given_up for p in self._presence.values())):
                heartbeat.beat()
                self._changed.wait()
            self._expecting = False
            self._fail_if_all_refuse(may_end_alone=False)

    def contacts(self) -> list[int]:
        """Our neighbours in any round, present or not."""
        return list(self._presence)

    def should_skip(self, round: int, neighbours: list[int]) -> bool:
        with self._changed:
            everyone = [self._presence[j] for j in self.contacts()]
            return left_behind(round, [self._presence[j] for j in neighbours], everyone)

    def stages(self) -> dict[int, int]:
        """How far each linked neighbour says it is."""
        with self._changed:
            return {j: self._presence[j].stage for j in self._heard}

    def diagnosis(self) -> str:
        return self.channel.diagnosis()

    def met(self) -> list[int]:
        """The neighbours that take part in this round, and are still linked."""
        return [j for j, link in self._met.items() if not link.closed]

    def rendezvous(self, round: int, neighbours: list[int]) -> None:
        with self._changed:
            self._expecting = True
            self._announce(stage_of(round, MEETING))
            began, self.delays, last = self._now(), {}, self.config.total_rounds - 1
            while True:
                # Everyone is considered anew, for a neighbour that came back now waits for us.
                self._met = {}
                self._awaited = {j for j in neighbours if not self._is_decided(j, round)}
                self.delays = dict.fromkeys(self._met, self._now() - began) | self.delays
                if not self._awaited:
                    break
                self._changed.wait()
            self._announce(stage_of(round, EXCHANGING))
            self._fail_if_all_refuse(may_end_alone=0 < self._first_round == last)

    def _is_decided(self, peer: int, round: int) -> bool:
        """Whether it is now decided if this neighbour takes part in the round."""
        link, presence = self._links.get(peer), self._presence[peer]
        if link and presence.stage == self._stage and link.invitation < round:
            link.invitation = round
            link.tell(self._stage, blocked=True)
        if link and not link.closed and link.invitation == link.their_invitation == round:
            self._met[peer] = link
            return True
        if presence.stage > self._stage:
            return True  # it has gone on without us
        if presence.given_up and link and link.invitation == round:
            link.close()  # the only way to take an invitation back
        return presence.given_up

    def _fail_if_all_refuse(self, may_end_alone: bool) -> None:
        """A node that no contact has ever linked with must not train on alone."""
        everyone = self._presence.items()
        refusals = [f"node {j} was refused: {each.refusal}" for j, each in everyone if each.refusal]
        hopeless = all(each.refusal or each.silent for _, each in everyone)
        if self._ever_linked or not everyone or not hopeless:
            return
        if refusals:
            raise InputError(f"node {self.rank} fits none of its neighbours; {refusals[0]}")
        if not may_end_alone:
            raise PeerflError(
                f"node {self.rank} reached none of its neighbours: {self.diagnosis()}"
            )

    def send_and_receive(self, step: Step) -> None:
        links = {j: link for j, link in self._met.items() if not link.closed}
        distinct = {id(tensor): tensor for tensor in step.outgoing.values()}
        staged = {key: on_host(tensor) for key, tensor in distinct.items()}
        messages = {j: staged[id(tensor)] for j, tensor in step.outgoing.items() if j in links}
        sends = {j: links[j].send(message) for j, message in messages.items()}

        # A message moves only once its receive is posted, so a free buffer is the grant.
        senders = deque(j for j in step.incoming if j in links)
        nbytes = step.size * step.dtype.itemsize
        free = self._buffers.lend(step.name, nbytes, len(senders), step.pinned)
        posted: deque[tuple[int, Tensor, Tensor, Transfer]] = deque()
        while senders or posted:
            while senders and free:
                j, buffer = senders.popleft(), free.pop()
                message = buffer[: step.size_from(j) * step.dtype.itemsize].view(step.dtype)
                posted.append((j, buffer, message, links[j].receive(message)))
            j, buffer, message, transfer = posted.popleft()
            if self._wait(j, transfer):
                step.received[j] = message.nbytes
                step.deliver(j, message)
            free.append(buffer)

        for j, transfer in sends.items():
            if self._wait(j, transfer):
                step.sent[j] = messages[j].nbytes

    def _wait(self, peer: int, transfer: Transfer) -> bool:
        self._awaited = {peer}
        try:
            return self._met[peer].wait(transfer)
        finally:
            self._awaited = set()

    def absences(self, neighbours: list[int]) -> dict[int, str]:
        with self._changed:
            # A link that has only just been closed is still among the links.
            faults = self._faults | {j: link.fault for j, link in self._links.items() if link.fault}
            self._faults = {}
        return {j: f"we ended the link, for it {faults[j]}" for j in neighbours if j in faults}

    def leave(self, round: int) -> None:
        self._announce(stage_of(round + 1, WORKING))

    def close(self, linger: bool) -> None:
        with self._changed:
            # Closing resets the connection, which would drop what is still on its way.
            while linger and (receiving := self._still_receiving()):
                self._awaited = receiving
                self._changed.wait()
            self._closing.set()
            self.channel.stop()
            for link in self._links.values():
                link.close()
        self._watchdog.join()
        self.channel.join()
        self._met = {}

    def _still_receiving(self) -> set[int]:
        return {
            j
            for j, link in self._met.items()
            if not link.closed and not self._presence[j].has_left(link.invitation)
        }

    def _announce(self, stage: int) -> None:
        with self._changed:
            self._stage = stage
            self._tell_everyone()

    def _tell_everyone(self) -> None:
        for link in self._links.values():
            link.tell(self._stage, bool(self._awaited))

    def _serve(self, peer: int, link: Link) -> None:
        with self._changed:
            presence, self._moved[peer] = self._presence[peer], 0
            if replaced := self._links.get(peer):
                replaced.close()
            self._links[peer], self._ever_linked, presence.refusal = link, True, None
            presence.hear(0, False, self._stage)  # what it said on an earlier link is void
            link.tell(self._stage, bool(self._awaited))
            if self._closing.is_set():
                link.close()
        for status in link.statuses():
            with self._changed:
                if self._links.get(peer) is link:
                    self._heard.add(peer)
                    link.their_invitation = status.invitation
                    presence.hear(status.stage, status.blocked, self._stage)
                    self._changed.notify()
        link.close()
        with self._changed:
            if link.fault:
                self._faults[peer] = link.fault
            if self._links.get(peer) is link:
                del self._links[peer]
                self._heard.discard(peer)
            self._changed.notify()

    def stop_waiting_for(self, peer: int, reason: str) -> None:
        """Stops waiting for a neighbour until it is linked."""
        with self._changed:
            if peer in self._presence and peer not in self._links:
                self._presence[peer].refusal = reason
                self._changed.notify()

    def _watch(self) -> None:
        interval = heartbeat_interval(self.config)
        ticked = told = self._now()
        while not self._closing.wait(interval / 4):
            now = self._now()
            with self._changed:
                self._tick(min(now - ticked, LONGEST_TICK))
                if now - told >= interval:
                    self._tell_everyone()
                    told = now
                self._changed.notify()
            ticked = now

    def _tick(self, seconds: float) -> None:
        if self._awaited:
            heartbeat.beat()
        hoped_for = sorted(j for j in self._awaited if not self._presence[j].given_up)
        for peer, presence in self._presence.items():
            awaited, link = peer in self._awaited, self._links.get(peer)
            # Until our first exchange, a neighbour that has not started has cost us nothing.
            if link or self._expecting:
                presence.tick(seconds, awaited)
            if link:
                before, self._moved[peer] = self._moved[peer], link.moved
                presence.count(seconds, self._moved[peer] - before, link.streaming)
            stalls = awaited and presence.overdue and self._met.get(peer) is link
            if link and presence.trickling:
                link.close(f"fell below --min-rate {self.config.min_rate:g} kB/s in mid-message")
            elif link and (presence.silent or stalls):
                link.close()
        if self.channel.is_remote and self._ever_linked:
            self._outage.tick(seconds, self._presence.values())
        if self._outage.is_news([self._presence[j] for j in hoped_for]):
            self._warn(f"all links are down; waiting up to --max-wait {self.config.max_wait:g} s")
        for peer in hoped_for:
            if (presence := self._presence[peer]).given_up:
                state = "silent" if presence.silent else "too slow"
                self._warn(f"{self.channel.name(peer)} is {state}; going on without it")

    def _warn(self, message: str) -> None:
        log.warning(f"node {self.rank}: {message}")
