"""Keeps a link open to every contact: dials the lower ranks, and answers the higher ones."""

import logging
import select
import socket
import threading
import time
from collections import Counter
from functools import partial

from peerfl.network.addresses import Endpoint, is_loopback
from peerfl.network.channel import Refuse, Serve
from peerfl.network.frames import Breach
from peerfl.network.gloo.encrypted import LARGEST_CHUNK, EncryptedLink
from peerfl.network.gloo.handshake import (
    SECONDS,
    Handshake,
    Mismatch,
    Refusal,
    Session,
    Unproven,
    hang_up,
)
from peerfl.network.gloo.link import GlooLink
from peerfl.network.gloo.records import Records
from peerfl.network.parameters import Parameters
from peerfl.network.threads import Threads

log = logging.getLogger("peerfl")
MAX_STRANGERS = 64  # connections that have yet to authenticate
FIRST_RETRY, LAST_RETRY = 0.05, 0.5
FREE, TAKEN = b"F", b"T"  # the listener's word on the dialer's rank
PROBE_SECONDS = 2.5  # for two heartbeats, which come a second apart at most


class GlooChannel:
    def __init__(
        self,
        endpoint: Endpoint,
        parameters: Parameters,
        contacts: list[int],
        insecure: bool = False,
        chunk: int = LARGEST_CHUNK,
    ) -> None:
        self.endpoint, self.contacts = endpoint, contacts
        self.is_remote = not all(is_loopback(host) for host, _ in endpoint.addresses)
        self.handshake = Handshake(endpoint.rank, parameters, endpoint.secret, insecure, chunk)
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._threads = Threads()
        self._strangers: dict[socket.socket, None] = {}  # oldest first
        self._links: dict[int, GlooLink | EncryptedLink] = {}
        self._faults: Counter[int] = Counter()
        self._warned: set[str] = set()

    def start(self, serve: Serve, refuse: Refuse) -> None:
        self._serve, self._refuse = serve, refuse
        self._threads.spawn(self._listen)
        for peer in self.contacts:
            if peer < self.endpoint.rank:
                self._threads.spawn(self._dial, peer)

    def name(self, rank: int) -> str:
        return f"node {rank}"

    def diagnosis(self) -> str:
        return "; ".join(sorted(self._warned)) or (
            "none answered within --timeout. They may not have started or may have ended, or "
            "their addresses or a firewall may be wrong"
        )

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
            for connection in self._strangers:
                hang_up(connection)

    def join(self) -> None:
        # A thread that wakes inside gloo while the interpreter exits aborts the process.
        self._threads.join()

    def _dial(self, peer: int) -> None:
        pause = FIRST_RETRY
        while not self._stopping.is_set():
            try:
                with socket.create_connection(self.endpoint.addresses[peer], SECONDS) as connection:
                    session = self.handshake.dial(connection, peer)
                    records = Records(connection, session)
                    if records.read(time.monotonic() + SECONDS + PROBE_SECONDS) != FREE:
                        raise Mismatch(peer, f"another node has --rank {self.endpoint.rank} there")
                    self._open(session, records)
                pause = FIRST_RETRY
            except (Refusal, Breach, OSError) as error:
                self._report(error, f"node {peer}")
                pause = min(2 * pause, LAST_RETRY)
            self._stopping.wait(pause)

    def _listen(self) -> None:
        listener = self.endpoint.listener
        assert listener
        listener.setblocking(False)
        poll = select.poll()
        poll.register(listener, select.POLLIN)
        while not self._stopping.is_set():
            if not poll.poll(100):
                continue
            try:
                connection, _ = listener.accept()
            except OSError:
                self._stopping.wait(FIRST_RETRY)
                continue
            with self._lock:
                # The oldest goes, so that idle connections cannot keep a member out.
                if len(self._strangers) >= MAX_STRANGERS:
                    oldest = next(iter(self._strangers))
                    del self._strangers[oldest]
                    hang_up(oldest)
                self._strangers[connection] = None
                if not self._stopping.is_set():
                    self._threads.spawn(self._answer, connection)

    def _answer(self, connection: socket.socket) -> None:
        with connection:
            try:
                try:
                    session = self.handshake.answer(connection)
                finally:
                    with self._lock:
                        self._strangers.pop(connection, None)
                if session.peer > self.endpoint.rank and session.peer in self.contacts:
                    self._admit(session, Records(connection, session))
            except (Refusal, OSError) as error:
                self._report(error, "a caller")

    def _admit(self, session: Session, records: Records) -> None:
        """A caller replaces its rank's link only if that is dead, as it is after a restart."""
        peer = session.peer
        if (link := self._links.get(peer)) and self._still_speaks(link):
            self._warn(f"two nodes were started with --rank {peer}; the later one is refused")
            link.tell_of_twin()
            records.write(TAKEN)
        else:
            records.write(FREE)
            self._open(session, records)

    def _still_speaks(self, link: GlooLink | EncryptedLink) -> bool:
        heard, deadline = link.heard, time.monotonic() + PROBE_SECONDS
        while not link.closed and link.heard < heard + 2:
            if self._stopping.wait(FIRST_RETRY) or time.monotonic() > deadline:
                return False
        return not self._stopping.wait(FIRST_RETRY) and not link.closed  # last words, otherwise

    def _open(self, session: Session, records: Records) -> None:
        peer, connection = session.peer, records.connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        twin = partial(self._warn, f"another node was started with --rank {self.endpoint.rank}")
        try:
            link = self._links[peer] = (
                GlooLink(connection, session.dialed, twin)
                if session.plain
                else EncryptedLink(records, session.chunk, twin)
            )
        except RuntimeError as error:
            self._warn(f"gloo cannot reach node {peer}; is a firewall in the way?", f" ({error})")
            return
        self._serve(peer, link)
        if self._links.get(peer) is link:
            self._links.pop(peer, None)
        if link.fault:
            self._log_fault(peer, link.fault)

    def _log_fault(self, peer: int, fault: str) -> None:
        """The first, second, fourth and so on, so that nobody can fill the log."""
        self._faults[peer] += 1
        if (count := self._faults[peer]).bit_count() == 1:
            log.warning(
                f"node {self.endpoint.rank}: node {peer}: we ended the link, for it {fault}"
                + (f" ({count} times so far)" if count > 1 else "")
            )

    def _report(self, error: Exception, who: str) -> None:
        if isinstance(error, Mismatch):
            self._warn(f"refused node {error.rank}: {error}")
            self._refuse(error.rank, str(error))
        elif isinstance(error, Breach):
            self._warn(f"refused {who}: it {error}")
        elif isinstance(error, Unproven):
            self._warn(f"refused {who}: {error}")

    def _warn(self, message: str, detail: str = "") -> None:
        """Once only, for dialling goes on."""
        if message not in self._warned and not self._stopping.is_set():
            self._warned.add(message)
            log.warning(f"node {self.endpoint.rank}: {message}{detail}")
