"""The first message each way, and what can go wrong up to it.

TLS has told each end whose key the other holds. A hello adds the ranks, the handshake parameters
and a digest of each listed certificate. Both ends compare for themselves, so no text from a
neighbour reaches a log.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from peerfl.config import Config
from peerfl.network import keys
from peerfl.network.frames import MAX_CHUNK, MIN_CHUNK
from peerfl.network.members import Member, MemberList
from peerfl.network.parameters import SIZE, Parameters

MAGIC, VERSION = b"peerfl", 1
HEADER = struct.Struct("!6sHIIIIB")  # magic, version, SIZE, sender, addressee, chunk, probe
CHECK = 2  # as `probe`: the caller is `peerfl check`, not a node
DIGEST_SIZE = 16
SECONDS = 10.0


class Finding(NamedTuple):
    """How things stand with a neighbour. `why` is a sentence about it, for people.

    `step` is "ok"; or what failed when we called: "name", "port", "proxy", "certificate" or
    "setting"; or else "waiting", "lost", "fault", "left", "finished", "revoked" or "expelled".
    """

    step: str
    why: str


EXPELLED = Finding("expelled", "it has revoked our certificate in its members file")


class Refused(Exception):
    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.why)
        self.finding = finding


class Hello(NamedTuple):
    chunk: int  # the size that both ends use
    probe: bool  # the caller only wants to know whether it would be let in


def chunk_size(config: Config) -> int:
    """What crosses in half a timeout at the minimum rate, so that a slow link shows progress."""
    return int(min(max(config.min_rate * 1000 * config.timeout / 2, MIN_CHUNK), MAX_CHUNK))


@dataclass(frozen=True)
class Handshake:
    member_list: MemberList
    parameters: Parameters
    chunk: int = MAX_CHUNK

    def hello(self, peer: int, probe: int = False) -> bytes:
        header = HEADER.pack(MAGIC, VERSION, SIZE, self.member_list.rank, peer, self.chunk, probe)
        return b"".join(
            [header, self.parameters.digests(), *map(_digest, self.member_list.members)]
        )

    def check(self, peer: int, hello: bytes) -> Hello:
        """Raises `Refused` unless the holder of this rank's key fits our run."""
        start = HEADER.size + SIZE
        fields = HEADER.unpack_from(hello) if len(hello) > start else None
        if not fields or fields[:3] != (MAGIC, VERSION, SIZE):
            raise Refused(Finding("setting", "it runs another version of peerfl"))
        sender, addressee, chunk, probe = fields[3:]
        members, problems = self.member_list.members, []
        if sender != peer:
            owner = members[sender] if sender < len(members) else f"node {sender}"
            problems.append(f"it claims the rank of {owner}")
        elif addressee != self.member_list.rank:
            problems.append(f"it took us for node {addressee}")
        if entry := _first_difference(members, hello[start:]):
            problems.append(f"its members file first differs from ours where we list {entry}")
        if problems:
            raise Refused(Finding("certificate", "; ".join(problems)))
        if difference := self.parameters.difference(hello[HEADER.size : start]):
            raise Refused(Finding("setting", difference))
        return Hello(max(min(chunk, self.chunk), MIN_CHUNK), bool(probe))


def is_check(hello: bytes) -> bool:
    return len(hello) >= HEADER.size and HEADER.unpack_from(hello)[-1] == CHECK


def _digest(entry: Member) -> bytes:
    return keys.digest(entry.certificate)[:DIGEST_SIZE]


def _first_difference(members: list[Member], theirs: bytes) -> Member | None:
    """Within the part that both lists have."""
    for entry, start in zip(members, range(0, len(theirs), DIGEST_SIZE), strict=False):
        if theirs[start : start + DIGEST_SIZE] != _digest(entry):
            return entry
    return None
