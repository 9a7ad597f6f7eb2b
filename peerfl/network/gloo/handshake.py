"""The mutual challenge that opens a link. Every message has a fixed size.

    both:     greeting = magic, version, a new X25519 public key
    dialer:   hello, HMAC("dialer", both greetings, hello)
    listener: hello, HMAC("listener", both greetings, hello)

A hello holds both ranks, the digests of the parameters, the run's name among them, and all that
decides whether the link is encrypted, so nobody on the path can turn that off. The listener says
nothing that depends on the secret until the dialer has proved that it knows it.
"""

import hashlib
import hmac
import ipaddress
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from peerfl.network.addresses import SECRET_VARIABLE
from peerfl.network.frames import MAX_CHUNK, MIN_CHUNK
from peerfl.network.parameters import SIZE, Parameters

MAGIC, VERSION = b"peerfl", 3
GREETING = struct.Struct("!6sH32s")
HELLO = struct.Struct(f"!III?32s{SIZE}s")
MAC_SIZE = 32
SECONDS = 2.0
OFF_HOST = bytes(32)  # as a route


class Refusal(Exception):
    """The other side is at fault, and gets no link."""


class Unproven(Refusal):
    """It speaks peerfl but has not shown that it is a member: worth a warning, and no more."""


class Mismatch(Refusal):
    """A member whose model or settings do not fit ours."""

    def __init__(self, rank: int, difference: str) -> None:
        super().__init__(difference)
        self.rank = rank


class Hello(NamedTuple):
    sender: int
    addressee: int
    chunk: int
    insecure: bool
    route: bytes
    digests: bytes


@dataclass(frozen=True)
class Session:
    """What a handshake has agreed on."""

    peer: int
    dialed: bool
    plain: bool
    chunk: int
    transcript: bytes  # both greetings and both hellos, the dialer's first
    key_material: bytes = field(repr=False)


def read_exactly(connection: socket.socket, size: int, deadline: float | None = None) -> bytes:
    """The deadline is for the whole, so that a trickle of bytes cannot hold a connection open."""
    data = b""
    while len(data) < size:
        if deadline is not None:
            connection.settimeout(max(deadline - time.monotonic(), 1e-3))
        part = connection.recv(size - len(data), socket.MSG_WAITALL)
        if not part:
            raise Refusal("the connection closed")
        data += part
    return data


def hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@dataclass(frozen=True)
class Handshake:
    rank: int
    parameters: Parameters
    secret: bytes = field(repr=False)
    insecure: bool = False
    chunk: int = MAX_CHUNK

    def dial(self, connection: socket.socket, peer: int) -> Session:
        deadline, key = time.monotonic() + SECONDS, X25519PrivateKey.generate()
        greetings = b"".join(_greet(connection, key, deadline))
        ours = self._hello(connection, peer)
        connection.sendall(self._signed(b"dialer" + greetings, ours))
        theirs = self._verified(b"listener" + greetings, _read_hello(connection, deadline))
        session = self._agree(key, greetings, ours, theirs, dialed=True)
        if session.peer != peer:
            raise Unproven(f"node {session.peer} answers at the address of node {peer}")
        return session

    def answer(self, connection: socket.socket) -> Session:
        deadline, key = time.monotonic() + SECONDS, X25519PrivateKey.generate()
        greetings = b"".join(reversed(_greet(connection, key, deadline)))
        message = _read_hello(connection, deadline)
        try:
            theirs = self._verified(b"dialer" + greetings, message)
        except Unproven:
            connection.sendall(bytes(len(message)))  # so that the dialer, too, can name the cause
            raise
        ours = self._hello(connection, theirs.sender)
        connection.sendall(self._signed(b"listener" + greetings, ours))
        return self._agree(key, greetings, ours, theirs, dialed=False)

    def _hello(self, connection: socket.socket, peer: int) -> Hello:
        route, digests = _route(connection), self.parameters.digests()
        return Hello(self.rank, peer, self.chunk, self.insecure, route, digests)

    def _signed(self, context: bytes, hello: Hello) -> bytes:
        packed = HELLO.pack(*hello)
        return packed + hmac.digest(self.secret, context + packed, "sha256")

    def _verified(self, context: bytes, message: bytes) -> Hello:
        hello = Hello(*HELLO.unpack_from(message))
        if not hmac.compare_digest(message, self._signed(context, hello)):
            raise Unproven("the secrets differ, or the handshake was altered on its way")
        return hello

    def _agree(
        self, key: X25519PrivateKey, greetings: bytes, ours: Hello, theirs: Hello, dialed: bool
    ) -> Session:
        peer = theirs.sender
        if theirs.addressee != self.rank:
            raise Unproven(
                f"node {peer} took us for node {theirs.addressee}; compare the peer lists"
            )
        plain = (ours.insecure and theirs.insecure) or ours.route == theirs.route != OFF_HOST
        if not (plain or self.secret):
            raise Unproven(
                f"the link to node {peer} is forwarded or leaves this host, so it needs a secret: "
                f"set {SECRET_VARIABLE} or --secret-file at both ends"
            )
        if difference := self.parameters.difference(theirs.digests):
            raise Mismatch(peer, difference)
        public = GREETING.unpack_from(greetings, GREETING.size if dialed else 0)[2]
        try:
            # With this in the keys, a recording stays unreadable even if the secret leaks.
            shared = key.exchange(X25519PublicKey.from_public_bytes(public))
        except ValueError:
            raise Refusal("not a usable public key") from None
        hellos = (ours, theirs) if dialed else (theirs, ours)
        transcript = greetings + b"".join(HELLO.pack(*each) for each in hellos)
        chunk = max(min(ours.chunk, theirs.chunk), MIN_CHUNK)
        return Session(peer, dialed, plain, chunk, transcript, shared + self.secret)


def _route(connection: socket.socket) -> bytes:
    """A digest of a loopback connection's two ends, or `OFF_HOST`.

    A tunnel makes a remote peer look like loopback. But it takes two connections, so the nodes
    then see different ports.
    """
    names = connection.getsockname(), connection.getpeername()
    ends = sorted((host.removeprefix("::ffff:"), port) for host, port, *_ in names)
    if not all(ipaddress.ip_address(host).is_loopback for host, _ in ends):
        return OFF_HOST
    return hashlib.sha256(repr(ends).encode()).digest()


def _read_hello(connection: socket.socket, deadline: float) -> bytes:
    return read_exactly(connection, HELLO.size + MAC_SIZE, deadline)


def _greet(
    connection: socket.socket, key: X25519PrivateKey, deadline: float
) -> tuple[bytes, bytes]:
    ours = GREETING.pack(MAGIC, VERSION, key.public_key().public_bytes_raw())
    connection.sendall(ours)
    if read_exactly(connection, len(MAGIC), deadline) != MAGIC:
        raise Refusal("not peerfl")
    # Another version's greeting may have another size.
    if int.from_bytes(read_exactly(connection, 2, deadline)) != VERSION:
        raise Unproven(f"the protocol versions differ (ours is {VERSION})")
    return ours, GREETING.pack(MAGIC, VERSION, read_exactly(connection, 32, deadline))
