"""Calls one neighbour, and says which step failed."""

import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import grpc

from peerfl.network import keys
from peerfl.network.addresses import format_address
from peerfl.network.frames import MAX_FRAME
from peerfl.network.grpc import proxies
from peerfl.network.grpc.handshake import CHECK, EXPELLED, SECONDS, Finding, Handshake, Refused
from peerfl.network.members import Member, MemberList
from peerfl.network.stream import StreamLink

SERVICE, METHOD = "peerfl.Sites", "Link"
NEVER = 2**31 - 1
OPTIONS = [
    ("grpc.max_receive_message_length", MAX_FRAME),
    ("grpc.compression_enabled_algorithms_bitset", 1),  # none, so no frame can inflate
    # On a slow link gRPC's pings wait behind the model. Deadlines are the mesh's affair.
    ("grpc.http2.ping_timeout_ms", NEVER),
    ("grpc.enable_channelz", 0),
]
DIAL_OPTIONS = [
    ("grpc.ssl_target_name_override", keys.TLS_NAME),
    ("grpc.use_local_subchannel_pool", 1),  # or an attempt would inherit the last one's backoff
    ("grpc.enable_retries", 0),  # they keep a copy of what was sent
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.http2.settings_timeout", NEVER),  # or a stall of a minute would end the link
]
UNLISTED = (
    "it hung up on our certificate; its members file does not list us yet, or its clock is wrong"
)
REFUSALS = {
    grpc.StatusCode.PERMISSION_DENIED: EXPELLED,
    grpc.StatusCode.UNAUTHENTICATED: Finding("certificate", UNLISTED),
    grpc.StatusCode.FAILED_PRECONDITION: Finding("setting", "its files give it no edge to us"),
    grpc.StatusCode.ALREADY_EXISTS: Finding("setting", "it is linked to another node with our key"),
    grpc.StatusCode.ABORTED: Finding("fault", "it ended our last link for a fault; we will retry"),
}
CHECKING = "only checking"
# gRPC reports all of these as UNAVAILABLE, and only its text tells them apart.
CAUSES = (
    (CHECKING, "port", "{address} runs `peerfl check`, and no node yet"),
    ("http proxy", "proxy", "the HTTP proxy would not connect us to {address}"),
    ("resolv|dns|lookup", "name", "the host of {address} cannot be resolved"),
    ("expired|not yet valid", "certificate", "a certificate is out of date, or a clock is wrong"),
    ("verify.failed", "certificate", "{address} answers with another certificate than we list"),
    ("refused|unreachable|no route|timed? ?out", "port", "nothing answers at {address}"),
    ("alert.(unknown.ca|certificate|bad|decrypt)", "certificate", UNLISTED),
    ("handshake|wrong.version", "port", "{address} is open, but no peerfl node answers there"),
    ("failed to connect", "certificate", UNLISTED),
)


@contextmanager
def deadline(cancel: Callable[[], object]) -> Iterator[None]:
    """For a handshake. gRPC's own deadline would be for the whole link."""
    timer = threading.Timer(SECONDS, cancel)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Call:
    """One attempt to reach a neighbour. `cancel` is safe from any thread."""

    def __init__(self, handshake: Handshake, peer: int, probe: int = False) -> None:
        self._handshake, self._entry = handshake, handshake.member_list.members[peer]
        self._link: Future[StreamLink | None] = Future()
        self._channel = _channel(handshake, self._entry)
        method = self._channel.stream_stream(f"/{SERVICE}/{METHOD}")
        self._stream = method(self._requests(handshake.hello(peer, probe)))

    def _requests(self, hello: bytes) -> Iterator[bytes]:
        yield hello
        if link := self._link.result():
            yield from link.outgoing()

    def greet(self) -> int:
        """Returns the size of the chunks, or raises `Refused`."""
        try:
            return self._handshake.check(self._entry.rank, next(self._stream, b"")).chunk
        except grpc.RpcError as error:
            finding = _explain(error, self._entry)
            if finding.step == "certificate":
                finding = check_dates(self._handshake.member_list, self._entry.rank) or finding
            raise Refused(finding) from None

    def open(self) -> StreamLink:
        link = StreamLink(self._responses(), self.cancel, self.greet())
        self._link.set_result(link)
        return link

    def _responses(self) -> Iterator[bytes]:
        with suppress(grpc.RpcError):
            yield from self._stream
        link, details = self._link.result(), self._stream.details() or ""
        if link and "CLIENT: Received message larger" in details:
            link.close("sent a frame over the size limit")

    def cancel(self) -> None:
        self._stream.cancel()

    def close(self) -> None:
        if not self._link.done():
            self._link.set_result(None)
        self._channel.close()


def probe(handshake: Handshake, peer: int) -> Finding:
    """Tries a neighbour as a run would, but opens no link and disturbs none."""
    if handshake.member_list.members[peer].address is None:
        waiting = Finding("waiting", "it has no address, so it must call us")
        return check_dates(handshake.member_list, peer) or waiting
    call = Call(handshake, peer, CHECK)
    try:
        with deadline(call.cancel):
            call.greet()
    except Refused as refusal:
        return refusal.finding
    finally:
        call.close()
    return Finding("ok", "it answers, and its settings fit")


def check_dates(member_list: MemberList, peer: int) -> Finding | None:
    """TLS refuses a certificate that is out of date like any other, so we look for ourselves."""
    for whose, entry in (("its", member_list.members[peer]), ("our", member_list.own)):
        if problem := keys.out_of_date(entry.certificate):
            why = f"{whose} certificate {problem}, by our clock; is a clock wrong?"
            return Finding("certificate", why)
    return None


def _channel(handshake: Handshake, entry: Member) -> grpc.Channel:
    assert entry.address
    member_list = handshake.member_list
    credentials = grpc.ssl_channel_credentials(
        entry.certificate.public_bytes(keys.PEM),  # the only root, which pins it
        keys.key_pem(member_list.key),
        member_list.own.certificate.public_bytes(keys.PEM),
    )
    target = f"dns:///{format_address(entry.address)}"
    options = [*OPTIONS, *DIAL_OPTIONS, *proxies.options(entry.address[0])]
    return grpc.secure_channel(target, credentials, options)


def _explain(error: Any, entry: Member) -> Finding:
    assert entry.address
    code, address = error.code(), format_address(entry.address)
    if code in REFUSALS:
        return REFUSALS[code]
    if code == grpc.StatusCode.CANCELLED:
        return Finding("port", f"no answer from {address}; is a firewall in the way?")
    details = (error.details() or "").lower().replace(entry.address[0], "")
    for pattern, step, why in CAUSES:
        if code == grpc.StatusCode.UNAVAILABLE and re.search(pattern, details):
            note = proxies.note(entry.address[0]) if step in ("name", "port") else ""
            return Finding(step, why.format(address=address) + note)
    return Finding("port", f"the call to {address} ended with {code.name}")
