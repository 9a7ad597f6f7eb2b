"""A node's one port. TLS admits the listed certificates, and follows the list as it grows."""

import socket
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
from cryptography import x509

from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.network import keys
from peerfl.network.addresses import Address, bind_address, format_address, parse_address
from peerfl.network.grpc.dialing import METHOD, NEVER, OPTIONS, SERVICE
from peerfl.network.grpc.handshake import SECONDS
from peerfl.network.members import Member, MemberList

Answer = Callable[[Member, Iterator[bytes], grpc.ServicerContext], Iterator[bytes]]
MAX_CALLS = 512
LISTEN_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second node on this port would take half the calls
    ("grpc.max_concurrent_streams", 1),
    ("grpc.max_allowed_incoming_connections", MAX_CALLS),  # within the usual 1,024 descriptors
    ("grpc.server_handshake_timeout_ms", int(SECONDS * 1000)),
    ("grpc.max_connection_idle_ms", int(SECONDS * 1000)),
]


def own_address(config: Config, member_list: MemberList) -> Address | None:
    """Where this member listens, if it does."""
    address = parse_address(config.listen) if config.listen else member_list.own.address
    return bind_address(address) if address else None


def _stall_options(timeout: float) -> list[tuple[str, int]]:
    """gRPC would drop a stalled connection after 20 s, however long the mesh is to wait.

    The limit stays finite, so that the connections of vanished hosts are freed.
    """
    milliseconds = min(int(1000 * (2 * timeout + 20)), NEVER)
    return [
        ("grpc.keepalive_timeout_ms", milliseconds),
        ("grpc.http2.settings_timeout", milliseconds),
    ]


class Listener:
    def __init__(
        self, address: Address, member_list: MemberList, answer: Answer, timeout: float
    ) -> None:
        self._member_list, self._answer = member_list, answer
        self._listed = 0
        self._pool = ThreadPoolExecutor(MAX_CALLS)
        method = grpc.stream_stream_rpc_method_handler(self._authenticate)
        self._server = grpc.server(
            self._pool,
            [grpc.method_handlers_generic_handler(SERVICE, {METHOD: method})],
            options=OPTIONS + LISTEN_OPTIONS + _stall_options(timeout),
            maximum_concurrent_rpcs=MAX_CALLS,
        )
        credentials = grpc.dynamic_ssl_server_credentials(self._roots(), self._roots, True)
        try:
            self._server.add_secure_port(format_address(address), credentials)
        except RuntimeError:
            raise InputError(_why_not(address)) from None
        self._server.start()

    def _roots(self) -> grpc.ServerCertificateConfiguration | None:
        """None if nothing has changed. Revoked members stay, so that they are refused by name."""
        member_list, members = self._member_list, self._member_list.members
        if len(members) == self._listed:
            return None
        self._listed = len(members)
        ours = keys.key_pem(member_list.key), member_list.own.certificate.public_bytes(keys.PEM)
        roots = b"".join(each.certificate.public_bytes(keys.PEM) for each in members)
        return grpc.ssl_server_certificate_configuration([ours], roots)

    def _authenticate(
        self, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        # The whole certificate must be listed: TLS would also admit one that a member has signed.
        (pem,) = context.auth_context()["x509_pem_cert"]
        certificate = x509.load_pem_x509_certificate(pem)
        for entry in self._member_list.members:
            if entry.certificate == certificate:
                return self._answer(entry, requests, context)
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "not a member")
        raise AssertionError("abort raises")

    def close(self) -> None:
        self._server.stop(grace=0.5).wait()
        self._pool.shutdown()


def _why_not(address: Address) -> str:
    """gRPC does not say, so the kernel is asked again."""
    cause = "it is in use"
    try:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        socket.create_server(address, family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
    return (
        f"cannot listen on {format_address(address)}: {cause}; if the others reach this machine "
        f"through a forwarded port, add --listen 0.0.0.0:PORT"
    )
