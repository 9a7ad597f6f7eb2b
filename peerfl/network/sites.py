"""The mesh between organisations, whose members come and go.

It adds to `Mesh` what a fixed network has no need of: following the members file, waiting for a
first neighbour, saying goodbye, and keeping `links.json` for `peerfl status`.
"""

import json
import threading
import time
from collections import Counter
from contextlib import suppress

from peerfl.config import Config
from peerfl.config.migrations import FORMAT
from peerfl.errors import InputError, PeerflError, Revoked
from peerfl.network.addresses import format_address
from peerfl.network.frames import Goodbye
from peerfl.network.grpc.connector import GrpcChannel
from peerfl.network.grpc.handshake import Handshake
from peerfl.network.mesh import Mesh
from peerfl.network.presence import EXCHANGING, WORKING, majority, stage_of
from peerfl.results.folder import NodeFolder
from peerfl.results.signing import Identity
from peerfl.support import heartbeat
from peerfl.support.files import write_atomically

POLL_SECONDS = 0.5
GATHER_SECONDS = 3.0  # after the first link, for the others that are up to form
LOOKAHEAD = 50  # rounds
SLOW_SECONDS, SLOW_ROUNDS = 0.25, 2
REFUSALS = ("certificate", "setting", "expelled")


class Sites(Mesh):
    channel: GrpcChannel

    def __init__(self, config: Config, handshake: Handshake, folder: NodeFolder | None) -> None:
        self.member_list, self._folder = handshake.member_list, folder
        self._following = threading.Lock()
        self._working_since = time.monotonic()
        self._late: Counter[int] = Counter()  # rounds in a row
        self._slow: set[int] = set()
        self._waited: dict[int, float] = {}  # seconds in all
        self._written = ""
        channel = GrpcChannel(config, handshake)
        super().__init__(config, self.member_list.rank, channel, self.member_list.contacts())
        self._follower = threading.Thread(target=self._keep_following, daemon=True)
        self._follower.start()

    def contacts(self) -> list[int]:
        return self.member_list.contacts()

    def identity(self, rank: int) -> Identity:
        return self.member_list.members[rank].identity

    def starting_round(self, ours: int) -> int:
        super().starting_round(ours)
        if ours < self.config.total_rounds:
            self._await_company(ours)
        self._working_since = time.monotonic()
        return ours

    def _await_company(self, round: int) -> None:
        """Sites start minutes apart, and one that set out alone would gain nothing."""
        began, told = time.monotonic(), False
        while (contacts := self.member_list.contacts()) and not self.stages():
            heartbeat.beat()
            waited = time.monotonic() - began
            steps = [self.channel.finding(j).step for j in contacts]
            # A certificate may be listed in a moment, but settings will not change.
            fitting = set(contacts) - set(self.channel.misfits)
            final = all(self.channel.finding(j).step == "expelled" for j in fitting)
            if final or (set(steps) & set(REFUSALS) and waited > self.config.timeout):
                kind = Revoked if set(steps) == {"expelled"} else InputError
                self._fail(kind, "no neighbour lets this node in")
            if waited > self.config.max_wait:
                if not round:  # a resumed node may yet have leave to end alone
                    self.require_link()
                return
            if waited > GATHER_SECONDS and not told:
                told = True
                self._warn(f"waiting for a first neighbour. {self.diagnosis()}")
            time.sleep(0.02)

        deadline = time.monotonic() + min(GATHER_SECONDS, self.config.timeout)
        while set(contacts) - self.stages().keys() and time.monotonic() < deadline:
            time.sleep(0.02)
        # A running network has given up on its dead, and should not wait while we do so again.
        if self._is_passed_over(round):
            for j in set(contacts) - self.stages().keys():
                self.stop_waiting_for(j, "it was not there when we joined")

    def require_link(self) -> None:
        if self.contacts() and not self._ever_linked:
            self._fail(PeerflError, "no neighbour came within --max-wait")

    def _fail(self, kind: type[PeerflError], what: str) -> None:
        error = kind(f"{self.member_list.own}: {what}. {self.diagnosis()}")
        self.close(linger=False)
        raise error

    def _fail_if_all_refuse(self, may_end_alone: bool) -> None:
        """It takes a majority, so that one liar cannot end our run."""
        self.member_list.check_own_entry()
        steps = [self.channel.finding(j).step for j in self.member_list.contacts()]
        if 2 * steps.count("expelled") > len(steps):
            raise Revoked(f"{self.member_list.own} has been revoked. {self.diagnosis()}")

    def should_skip(self, round: int, neighbours: list[int]) -> bool:
        return super().should_skip(round, neighbours) or self._is_passed_over(round)

    def _is_passed_over(self, round: int) -> bool:
        """Whether most contacts have begun, without us, an exchange that we were to be in."""
        stages, passed = self.stages(), set[int]()
        # Where edges come and go, a contact may be ahead just because it had none to us.
        for later in range(round, round + LOOKAHEAD):
            begun = {j for j in stages if stages[j] >= stage_of(later, EXCHANGING)}
            if begun <= passed:
                break
            passed |= begun.intersection(self.member_list.topology.neighbours(self.rank, later))
        return len(passed) >= majority(len(self.contacts()))

    def rendezvous(self, round: int, neighbours: list[int]) -> None:
        worked = time.monotonic() - self._working_since
        super().rendezvous(round, neighbours)
        for j, delay in self.delays.items():
            self._waited[j] = self._waited.get(j, 0.0) + delay
            self._late[j] = self._late[j] + 1 if delay > max(worked, SLOW_SECONDS) else 0
            if self._late[j] >= SLOW_ROUNDS and j not in self._slow:
                self._slow.add(j)
                self._warn(
                    f"{self.channel.name(j)} is slow and sets our pace: we worked {worked:.1f} s, "
                    f"then waited {delay:.1f} s for it. With --round-seconds at every site, "
                    "all train for the same time"
                )

    def attendance(self) -> tuple[list[int], int, int]:
        """The contacts that take part in this round, how many are linked, and how many we have."""
        contacts = self.contacts()
        present = [j for j in self.met() if j in contacts]  # one that was just revoked has no vote
        return present, len(self.stages().keys() - self.member_list.suspended), len(contacts)

    def absences(self, neighbours: list[int]) -> dict[int, str]:
        absences = super().absences(neighbours)
        for j in neighbours:
            step, why = self.channel.finding(j)
            if step in ("left", "revoked", "fault"):
                absences[j] = why if step == "fault" else step
        return absences

    def leave(self, round: int) -> None:
        super().leave(round)
        self._follow()
        if round + 1 < self.config.total_rounds:
            self.member_list.wait_while_cut_off(self.config.max_wait)
        self._working_since = time.monotonic()

    def close(self, linger: bool) -> None:
        if self._closing.is_set():
            return
        # In mid-round, the neighbours that we would linger for are waiting for us.
        round, phase = divmod(self._stage, 3)
        linger &= phase == WORKING
        if linger and round >= self.config.total_rounds:
            self.channel.goodbye = Goodbye.FINISHED
        super().close(linger)
        self._follower.join()
        self._write_links()

    def _keep_following(self) -> None:
        """Also within a round, so that a newcomer need not wait at the door for its end."""
        while not self._closing.wait(POLL_SECONDS):
            self._follow()
            self._write_links()

    def _follow(self) -> None:
        with self._following:
            if self.member_list.refresh(self._warn):
                self.channel.follow_members()

    def _write_links(self) -> None:
        if not self._folder:
            return
        neighbours = {}
        for j in self.channel.known():
            entry, (step, why) = self.member_list.members[j], self.channel.finding(j)
            neighbours[str(j)] = {
                "name": entry.name,
                "address": entry.address and format_address(entry.address),
                "reachable": step == "ok",
                "step": step,
                "why": why,
                "faults": self.channel.faults.get(j, []),
                "waited_seconds": round(self._waited.get(j, 0.0), 3),
                "slow": self._late[j] >= SLOW_ROUNDS,
            } | self.channel.traffic(j)
        own = {"format": FORMAT, "rank": self.rank, "name": self.member_list.own.name}
        if (text := json.dumps(own | {"neighbours": neighbours}, indent=2)) != self._written:
            with suppress(PeerflError):  # a full disk is named by the next record
                write_atomically(self._folder.links, text)
                self._written = text
