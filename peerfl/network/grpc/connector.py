"""Keeps a link open to every contact in the members file, and knows why one is not.

Of two members the higher rank dials, unless only it has an address.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import grpc

from peerfl.config import Config
from peerfl.network.channel import Refuse, Serve
from peerfl.network.frames import Goodbye
from peerfl.network.grpc.dialing import UNLISTED, Call, check_dates, deadline
from peerfl.network.grpc.handshake import EXPELLED, Finding, Handshake, Refused, is_check
from peerfl.network.grpc.listening import Listener, own_address
from peerfl.network.members import Member
from peerfl.network.presence import heartbeat_interval
from peerfl.network.stream import StreamLink
from peerfl.network.threads import Threads

log = logging.getLogger("peerfl")
FIRST_RETRY, LAST_RETRY = 0.1, 1.0
LONGEST_BAN = 64  # timeouts
MAX_WARNINGS = 20  # about one neighbour, which could otherwise fill our log
LINKED = Finding("ok", "linked")
WAITING = Finding("waiting", "it has not called us yet")
LOST = Finding("lost", "the link broke, fell silent or carried an oversized frame")
REVOKED = Finding("revoked", "it is revoked in our members file")
SUSPENDED = Finding("suspended", "it is suspended until our members file is mended")
GOODBYES = {
    Goodbye.LEAVING: Finding("left", "it has left"),
    Goodbye.FINISHED: Finding("finished", "it has finished its rounds"),
    Goodbye.REVOKED: EXPELLED,
    Goodbye.FAULT: Finding("fault", "it ended the link for a fault; is ours under its --min-rate?"),
}
STALLS = "fell silent in mid-message twice running; is the link below --min-rate?"
UNREACHED = ("name", "port", "proxy")


class GrpcChannel:
    is_remote = True

    def __init__(self, config: Config, handshake: Handshake) -> None:
        self.config, self.handshake, self.member_list = config, handshake, handshake.member_list
        self._findings: dict[int, Finding] = {}
        self.misfits: dict[int, Finding] = {}  # kept, since such a neighbour soon ends
        self.faults: dict[int, list[str]] = {}  # the last few of each neighbour
        self.goodbye = Goodbye.LEAVING  # what `stop` says
        self._links: dict[int, StreamLink] = {}
        self._traffic: Counter[tuple[int, str]] = Counter()  # over links that have ended
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._threads = Threads()
        self._listener: Listener | None = None
        self._dialed: set[int] = set()
        self._greetings: dict[tuple[int, str], Callable[[], object]] = {}  # how to cancel each
        self._bans: dict[int, tuple[int, float]] = {}  # timeouts long, and until when
        self._ever_linked: set[int] = set()
        self._stalled: set[int] = set()  # on their last links
        self._warned: dict[int, set[str]] = {}

    def start(self, serve: Serve, refuse: Refuse) -> None:
        self._serve, self._refuse = serve, refuse
        if address := own_address(self.config, self.member_list):
            self._listener = Listener(address, self.member_list, self._answer, self.config.timeout)
        self.follow_members()

    def follow_members(self) -> None:
        for entry in self.member_list.members:
            if entry.revoked:
                with self._lock:
                    if link := self._links.get(entry.rank):
                        link.end(Goodbye.REVOKED)
                self._note(entry.rank, REVOKED)
        with self._lock:
            for peer in set(self.member_list.contacts()) - self._dialed:
                self._dialed.add(peer)
                self._threads.spawn(self._keep_dialing, peer)

    def known(self) -> list[int]:
        """The contacts, and those who were or have tried to be."""
        with self._lock:
            return sorted(self._dialed | self._findings.keys())

    def finding(self, peer: int) -> Finding:
        return (
            SUSPENDED if peer in self.member_list.suspended else self._findings.get(peer, WAITING)
        )

    def traffic(self, peer: int) -> dict[str, int]:
        with self._lock:
            link, names = self._links.get(peer), ("bytes_sent", "bytes_received")
            return {name: self._traffic[peer, name] + getattr(link, name, 0) for name in names}

    def name(self, rank: int) -> str:
        return str(self.member_list.members[rank])

    def diagnosis(self) -> str:
        findings = {j: self._likeliest(j) for j in self.known()[:8]}
        return " ".join(f"{self.name(j)}: {finding.why}." for j, finding in findings.items())

    def _likeliest(self, peer: int) -> Finding:
        finding = self.finding(peer)
        return finding if finding in (EXPELLED, REVOKED) else self.misfits.get(peer, finding)

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
            for link in self._links.values():
                link.end(self.goodbye)
            for cancel in self._greetings.values():
                cancel()

    def join(self) -> None:
        self._threads.join()
        if self._listener:
            self._listener.close()

    def _keep_dialing(self, peer: int) -> None:
        pause, member_list = FIRST_RETRY, self.member_list
        while not (self._stopping.is_set() or member_list.members[peer].revoked):
            our_turn = member_list.rank > peer or not member_list.own.address
            # If it is the other's turn, a probe still tells why its call does not come.
            curious = self.finding(peer).step not in ("lost", "left", "finished", "fault")
            idle = not (
                peer in self._links or peer in member_list.suspended or self._is_banned(peer)
            )
            if member_list.members[peer].address and idle and (our_turn or curious):
                began = time.monotonic()
                self._dial(peer, probe=not our_turn)
                if our_turn and time.monotonic() - began > LAST_RETRY:
                    pause = FIRST_RETRY / 2
            elif idle and (finding := check_dates(member_list, peer)):
                self._note(peer, finding)  # TLS refuses its calls without telling us
            pause = min(2 * pause, LAST_RETRY)
            self._stopping.wait(pause)

    def _dial(self, peer: int, probe: bool) -> None:
        call = Call(self.handshake, peer, probe)
        try:
            with self._greeting(peer, "out", call.cancel):
                link = call.greet() if probe else call.open()
            if isinstance(link, StreamLink):
                self._run(peer, link)
        except Refused as refusal:
            self._note(peer, refusal.finding)
        finally:
            call.close()

    def _answer(
        self, entry: Member, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        """Runs in a thread of gRPC's, which goes on to send the link's frames."""
        peer = entry.rank
        if entry.revoked:
            self._warn(peer, f"refused {entry}: {REVOKED.why}")
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "revoked")
        if self._is_banned(peer):
            context.abort(grpc.StatusCode.ABORTED, "call later")
        incoming = _frames(requests)
        with self._greeting(peer, "in", context.cancel):
            if (theirs := next(incoming, None)) is None:
                return
            try:
                hello = self.handshake.check(peer, theirs)
            except Refused as refusal:
                if not is_check(theirs):  # whose mistakes must not end a node that waits
                    self._note(peer, refusal.finding)
                yield self.handshake.hello(peer)  # so that the caller, too, can name the cause
                return
            if peer not in self.member_list.contacts() or peer in self.member_list.suspended:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, "no edge")
            if not hello.probe and self._still_speaks(peer):
                self._warn(peer, f"two nodes use the key of {entry}; the later one is refused")
                context.abort(grpc.StatusCode.ALREADY_EXISTS, "linked already")
            yield self.handshake.hello(peer)
        if not hello.probe:
            link = StreamLink(incoming, context.cancel, hello.chunk)
            self._threads.spawn(self._run, peer, link)
            yield from link.outgoing()

    def _still_speaks(self, peer: int) -> bool:
        """Whether a caller's earlier link is alive, as it is not after a restart or a cut."""
        if (link := self._links.get(peer)) is None:
            return False
        heard, until = link.heard, time.monotonic() + 2.5 * heartbeat_interval(self.config)
        while not (link.closed or self._stopping.wait(FIRST_RETRY)) and time.monotonic() < until:
            if link.heard >= heard + 2:
                return not link.closed
        return False

    @contextmanager
    def _greeting(self, peer: int, way: str, cancel: Callable[[], object]) -> Iterator[None]:
        """A member's new call ends its last unfinished one, so it cannot use up our threads."""
        with self._lock:
            if earlier := self._greetings.get((peer, way)):
                earlier()
            self._greetings[peer, way] = cancel
            if self._stopping.is_set():
                cancel()
        try:
            with deadline(cancel):
                yield
        finally:
            with self._lock:
                if self._greetings.get((peer, way)) is cancel:
                    del self._greetings[peer, way]

    def _run(self, peer: int, link: StreamLink) -> None:
        with self._lock:
            self._retire(peer)
            self._ever_linked.add(peer)
            self.misfits.pop(peer, None)
            self._links[peer], self._findings[peer] = link, LINKED
            if self._stopping.is_set():
                link.end(self.goodbye)
            elif self.member_list.members[peer].revoked:
                link.end(Goodbye.REVOKED)
        self._serve(peer, link)
        with self._lock:
            if self._links.get(peer) is not link:
                return
            self._retire(peer)
            if fault := self._fault_of(peer, link):
                self._ban(peer, fault)
        if fault:
            self._note(peer, Finding("fault", f"we ended the link, for it {fault}"))
        elif link.their_goodbye is not None:
            self._note(peer, GOODBYES[link.their_goodbye])
        else:
            self._note(peer, LOST)

    def _fault_of(self, peer: int, link: StreamLink) -> str | None:
        """A link too slow to bring one chunk in time looks like a frozen node, until it recurs."""
        again = peer in self._stalled and not link.completed
        (self._stalled.add if link.stalled else self._stalled.discard)(peer)
        return link.fault or (STALLS if link.stalled and again else None)

    def _retire(self, peer: int) -> None:
        if link := self._links.pop(peer, None):
            link.close()
            self._traffic[peer, "bytes_sent"] += link.bytes_sent
            self._traffic[peer, "bytes_received"] += link.bytes_received

    def _ban(self, peer: int, fault: str) -> None:
        """For twice as long each time, so that coming back to do it again costs us little."""
        length = min(2 * self._bans[peer][0], LONGEST_BAN) if peer in self._bans else 1
        self._bans[peer] = length, time.monotonic() + length * self.config.timeout
        self.faults[peer] = [*self.faults.get(peer, [])[-4:], f"it {fault}"]

    def _is_banned(self, peer: int) -> bool:
        return time.monotonic() < self._bans.get(peer, (0, 0.0))[1]

    def _note(self, peer: int, finding: Finding) -> None:
        """Keeps what we have learnt of a neighbour that is not linked."""
        entry = self.member_list.members[peer]
        finding = REVOKED if entry.revoked else finding
        if self._stopping.is_set():
            return
        if finding.why == UNLISTED and peer in self._ever_linked:
            finding = LOST  # it does list us, so it has died in mid-call
        if finding.step in ("certificate", "setting", "expelled"):
            self._warn(peer, f"no link to {entry}: {finding.why}")
        with self._lock:
            # That nothing answers is no news of one that said goodbye.
            gone = self.finding(peer).step in ("left", "finished")
            if (peer in self._links and not entry.revoked) or (gone and finding.step in UNREACHED):
                return
            self._findings[peer] = finding
            if finding.step == "setting":
                self.misfits[peer] = finding
        if finding.step in ("fault", "left"):
            self._warn(peer, f"{entry}: {finding.why}")
        # An unlisted certificate may be listed in a moment, and a broken link may be made again.
        if finding.step not in (*UNREACHED, "lost", "certificate"):
            self._refuse(peer, finding.why)

    def _warn(self, peer: int, message: str) -> None:
        """Once only, for dialling goes on."""
        with self._lock:
            warned = self._warned.setdefault(peer, set())
            if message not in warned and len(warned) < MAX_WARNINGS:
                warned.add(message)
                log.warning(f"node {self.member_list.rank}: {message}")


def _frames(requests: Iterator[bytes]) -> Iterator[bytes]:
    with suppress(grpc.RpcError):
        yield from requests
