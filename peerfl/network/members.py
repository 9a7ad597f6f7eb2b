"""The members file, and a node's own place in it. No torch is imported.

A member's rank is its position. Entries are added and revoked but never removed, so that two
copies of different ages still agree on every rank that both have.
"""

import datetime
import logging
import time
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import networkx as nx
import numpy as np
from cryptography import x509

from peerfl.config import MAX_NODES, Config
from peerfl.errors import InputError, PeerflError, Revoked, unknown
from peerfl.network import keys
from peerfl.network.addresses import Address, parse_address
from peerfl.network.member_rows import FIELDS, Row, certificate_of, field, is_revoked, shut_out
from peerfl.network.rejoining import check_ranks, revoked_before
from peerfl.results.folder import NodeFolder
from peerfl.results.membership import Listed, Membership, read_membership, write_membership
from peerfl.results.signing import Identity
from peerfl.support import heartbeat
from peerfl.support.files import MAX_YAML_BYTES, parse_yaml, read_text
from peerfl.support.text import printable
from peerfl.topology import OpenTopology

log = logging.getLogger("peerfl")
_parse_yaml = lru_cache(maxsize=1)(parse_yaml)  # a running node keeps reading the same text


@dataclass(frozen=True)
class Member:
    rank: int
    name: str
    certificate: x509.Certificate
    address: Address | None  # without one, it only dials out
    revoked: bool

    def __str__(self) -> str:
        return f"{self.name} (node {self.rank})"

    @property
    def fingerprint(self) -> str:
        return keys.digest(self.certificate).hex()

    @property
    def identity(self) -> Identity:
        return Identity(self.rank, self.name, self.certificate)


def read_members(path: Path) -> list[Member]:
    return _parse_members(path, read_text(path, MAX_YAML_BYTES))


def _parse_members(path: Path, text: str) -> list[Member]:
    content = _parse_yaml(path, text)
    for key in content.keys() - {"members"}:
        raise InputError(f"{getattr(key, 'where', path)}: {unknown('key', key, ['members'])}")
    rows = content.get("members")
    if not (rows and isinstance(rows, list)):
        raise InputError(f"{path} lists no members; expected `members:` and a line for each")
    if len(rows) > MAX_NODES:
        raise InputError(f"{path}: a run has at most {MAX_NODES} members")
    members: list[Member] = []
    owners: dict[tuple[str, object], Member] = {}
    for rank, row in enumerate(rows):
        where = f"{path}, entry {rank + 1}"
        if not (row and isinstance(row, dict)):
            raise InputError(f"{where}: expected {{name: ..., certificate: ..., address: ...}}")
        try:
            members.append(entry := _entry(rank, row, path.parent))
            _check_distinct(entry, owners)
        except InputError as error:
            raise InputError(f"{next(iter(row)).where}: {error}") from None
    return members


def _entry(rank: int, row: Row, folder: Path) -> Member:
    for key, value in row.items():
        if key not in FIELDS:
            raise InputError(unknown("key", key, FIELDS))
        if not isinstance(value, str | None):
            raise InputError(f"{key} must be one value, in quotes if it holds brackets")
    name, address = field(row, "name"), field(row, "address")
    if not (name and field(row, "certificate")):
        raise InputError("a member needs a name and a certificate")
    if len(name) > 64 or not name.isprintable():
        raise InputError("a name is up to 64 printable characters")
    revoked, pinned = is_revoked(row), certificate_of(row, folder)
    return Member(rank, name, pinned, parse_address(address) if address else None, revoked)


def _check_distinct(entry: Member, owners: dict[tuple[str, object], Member]) -> None:
    marks = {
        "name": entry.name.casefold(),
        "key": entry.certificate.public_key().public_numbers(),  # type: ignore[union-attr]
        # TLS finds a certificate by its subject, and would lock one of the two out.
        "certificate subject": entry.certificate.subject.rfc4514_string().casefold(),
        "address": None if entry.revoked else entry.address,
    }
    for what, mark in marks.items():
        if mark is not None and (owner := owners.setdefault((what, mark), entry)) is not entry:
            raise InputError(f"{entry} has the same {what} as {owner}")


def possible_edges(members: list[Member]) -> np.ndarray:
    """The pairs that could be linked: neither is revoked, and one at least has an address."""
    active = np.array([not each.revoked for each in members])
    listens = np.array([each.address is not None for each in members])
    return np.outer(active, active) & (listens[:, None] | listens)


class MemberList:
    """The members as this node last read them, with its key and the graph that they make.

    A suspended member is nobody's neighbour in any round, but is still a contact. Given the node's
    folder, `refresh` keeps members.json there.
    """

    def __init__(self, config: Config, folder: NodeFolder | None = None) -> None:
        assert config.members and config.key
        self.path, self.key = config.members, keys.read_key(config.key)
        members = read_members(self.path)
        own = next(
            (m for m in members if m.certificate.public_key() == self.key.public_key()), None
        )
        if not own:
            raise InputError(f"{self.path} lists no certificate that belongs to --key {config.key}")
        check_ranks(config, members, own)
        if config.rank not in (None, own.rank):
            raise InputError(f"--rank is {config.rank}, but --key belongs to {own}")
        self.rank, self.topology = own.rank, OpenTopology.of(config)
        self.members: list[Member] = []
        self.suspended: frozenset[int] = frozenset()
        self._adopt(_revoking(members, revoked_before(config, members, own)), self.suspended)
        self.check_own_entry()
        for entry, listed in zip(self.members, members, strict=True):
            if folder and entry != listed:
                log.warning(f"node {self.rank}: {entry} was revoked in this run, and stays so")
        self._folder = folder
        self._written = read_membership(folder) if folder and config.resume else None
        fault = self._written.fault if self._written else ""
        self.membership = Membership(members=[], rejected=False, fault=fault)

    @property
    def own(self) -> Member:
        return self.members[self.rank]

    def contacts(self) -> list[int]:
        return self._contacts

    def check_own_entry(self) -> None:
        """Refuses a node that is revoked, or whose certificate has run out."""
        if self.own.revoked:
            raise Revoked(f"{self.own} is revoked in {self.path}")
        if (end := self.own.certificate.not_valid_after_utc) < datetime.datetime.now(datetime.UTC):
            raise InputError(f"the certificate of {self.own} expired on {end:%Y-%m-%d}")

    def missing_edges(self) -> list[tuple[Member, Member]]:
        """The graph's edges between two members without an address, which cannot be linked."""
        hidden = [each for each in self.members if not (each.address or each.revoked)]
        pairs = ((a, b) for a in hidden for b in hidden if a.rank < b.rank)
        return [(a, b) for a, b in pairs if self.topology.joins(a.rank, b.rank)]

    def check_connected(self) -> None:
        """Refuses a graph that the missing edges cut in two."""
        graph = nx.from_numpy_array(self.topology.links)
        parts = {j: n for n, part in enumerate(nx.connected_components(graph)) for j in part}
        for a, b in self.missing_edges():
            if parts[a.rank] != parts[b.rank]:
                raise InputError(
                    f"neither {a} nor {b} has an address in {self.path}, and without their edge "
                    "the graph is cut in two; give one of them an address"
                )

    def wait_while_cut_off(self, seconds: float) -> None:
        """Waits while all contacts are suspended, so as not to spend the run's rounds alone.

        Another thread must keep calling `refresh`.
        """
        deadline = time.monotonic() + seconds
        while self._contacts and self.suspended.issuperset(self._contacts):
            if time.monotonic() > deadline:
                raise InputError(
                    f"{self.membership.fault}. It lets no neighbour in, and was not mended "
                    "within --max-wait; mend it, and continue with --resume"
                )
            heartbeat.beat()
            time.sleep(0.05)

    def refresh(self, tell: Callable[[str], None] = log.warning) -> bool:
        """Reads the file and its certificates again. Returns whether the members changed.

        A rejected file adds and changes nobody, but it does shut members out.
        """
        before, text = self.members, ""
        try:
            text = read_text(self.path, MAX_YAML_BYTES)
            self._adopt(self._as_update(_parse_members(self.path, text)), frozenset())
            fault = ""
        except InputError as error:
            fault, (revoked, suspended) = str(error), shut_out(self.path, text, before)
            members = _revoking(before, revoked)
            others = {each.rank for each in members if not each.revoked} - {self.rank}
            self._adopt(members, suspended & others)
        for entry in self.members:
            if entry.revoked and not (entry.rank < len(before) and before[entry.rank].revoked):
                tell(f"{entry} is revoked")
            elif entry.rank >= len(before):
                tell(f"{entry} is a new member")
        self._record(fault, tell)
        return self.members != before

    def _as_update(self, members: list[Member]) -> list[Member]:
        for old in self.members:
            if old.rank >= len(members) or members[old.rank].certificate != old.certificate:
                raise InputError(
                    f"{self.path} no longer has {old} in its place; "
                    "entries are added at the end or revoked, never removed or changed"
                )
        # A file that is cut off before its last line must not let a member back in.
        return _revoking(members, {old.rank for old in self.members if old.revoked})

    def _adopt(self, members: list[Member], suspended: frozenset[int]) -> None:
        if (members, suspended) == (self.members, self.suspended):
            return
        edges = possible_edges(members)
        reachable = np.flatnonzero(edges[self.rank]).tolist()
        edges[list(suspended), :] = edges[:, list(suspended)] = False
        self.topology.allow(edges)
        self.members, self.suspended = members, suspended
        self._contacts = [
            j for j in reachable if j != self.rank and self.topology.joins(self.rank, j)
        ]

    def _record(self, fault: str, tell: Callable[[str], None]) -> None:
        before = self.membership
        listed = [
            Listed(
                name=each.name,
                fingerprint=each.fingerprint,
                revoked=each.revoked,
                suspended=each.rank in self.suspended,
            )
            for each in self.members
        ]
        self.membership = now = Membership(
            members=listed, rejected=bool(fault), fault=printable(fault) or before.fault
        )
        if fault and now != before:
            tell(f"keeping the last good list of members: {now.describe_rejection()}")
        elif not fault and any(each.suspended for each in before.members):
            tell(f"{self.path} is mended, and nobody is suspended any more")
        if self._folder and now != self._written:
            with suppress(PeerflError):  # a full disk is named by the next record
                write_membership(self._folder, now)
                self._written = now


def _revoking(members: list[Member], ranks: Set[int]) -> list[Member]:
    return [replace(each, revoked=True) if each.rank in ranks else each for each in members]
