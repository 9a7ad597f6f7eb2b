"""Where a node listens, where its peers are, and the secret that makes it a member."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

from peerfl.config import MAX_NODES, Config
from peerfl.errors import InputError
from peerfl.support.files import read_rows, read_text

Address = tuple[str, int]
LOOPBACK = "127.0.0.1"
SECRET_VARIABLE = "PEERFL_SECRET"
HEADINGS = ("rank", "host", "hostname", "address", "peer", "port", "host:port")


@dataclass(frozen=True)
class Endpoint:
    rank: int
    listener: socket.socket | None  # gRPC opens its own
    addresses: list[Address]
    out: Path  # the run folder if none was named
    secret: bytes = field(repr=False)
    rendezvous: str = "env://"  # where a world group forms, for NCCL


def parse_address(text: str, where: str = "") -> Address:
    """From `host:port`, with an IPv6 host in brackets."""
    host, _, port = text.lower().rpartition(":")
    is_host = re.fullmatch(r"[\w.-]+|\[[\w.:%-]+\]", host)
    is_port = port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536
    if not (is_host and is_port and all(len(label) < 64 for label in host.split("."))):
        raise InputError(f"{where}expected host:port, not {text[:60]!r}")
    return host.strip("[]"), int(port)


def format_address(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def read_peers(path: Path) -> list[Address]:
    """One `host:port` or `host port` a line, in rank order or after its rank."""
    addresses: list[Address] = []
    for index, (where, cells) in enumerate(read_rows(path)):
        if index == 0 and all(cell.lower() in HEADINGS for cell in cells):
            continue
        if len(cells) > 1 and cells[0].isdecimal() and cells.pop(0) != str(len(addresses)):
            raise InputError(f"{where}: expected rank {len(addresses)}; list the ranks in order")
        address = parse_address(":".join(cells), f"{where}: ")
        if address in addresses:
            raise InputError(f"{where}: {format_address(address)} is listed twice")
        addresses.append(address)
        if len(addresses) > MAX_NODES:
            raise InputError(f"{where}: a run has at most {MAX_NODES} nodes")
    if not addresses:
        raise InputError(f"{path} lists no peers")
    return addresses


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
    except (OSError, UnicodeError):
        return False  # a container's name resolves only once it has started


def bind_address(address: Address) -> Address:
    """Where to listen, in order to be reached at this address.

    Debian maps a host's own name to 127.0.1.1, while others know the host by its real address.
    """
    host, port = address
    is_literal = ":" in host or host.replace(".", "").isdecimal()
    if is_literal or "localhost" in host.split(".") or not is_loopback(host):
        return address
    return "0.0.0.0", port


def read_secret(config: Config, exposed: bool) -> bytes:
    file = config.secret_file
    secret = (read_text(file, 4096) if file else os.environ.get(SECRET_VARIABLE, "")).strip()
    if file and not secret:
        raise InputError(f"--secret-file {file} is empty")
    if exposed and not config.insecure:
        if config.backend == "nccl":
            raise InputError("NCCL checks no secret; on a network that you trust, add --insecure")
        if not secret:
            raise InputError(
                f"listening beyond loopback needs a secret: set {SECRET_VARIABLE} or "
                "--secret-file, the same on every host, or opt out with --insecure"
            )
    return os.fsencode(secret)


def listen(host: str | None, port: int, ipv6: bool = False) -> socket.socket:
    """On one address, or with None on all."""
    family = socket.AF_INET6 if ipv6 else socket.AF_INET
    try:
        return socket.create_server(
            (host or "", port), family=family, backlog=512, dualstack_ipv6=ipv6 and host is None
        )
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}") from None
