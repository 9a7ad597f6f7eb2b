"""Compares the members file with what a run folder remembers of it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.results.folder import NodeFolder
from peerfl.results.links import read_links
from peerfl.results.membership import read_membership

if TYPE_CHECKING:
    from peerfl.network.members import Member


class Remembered(NamedTuple):
    name: str
    now: int | None  # its rank in the members file, if it is there
    revoked: bool


def check_ranks(config: Config, members: Sequence["Member"], own: "Member") -> None:
    """Refuses a key or a members file with which this node would not continue its own folder.

    Records, trust and shares of a dataset all go by rank. Members may share one `out`.
    """
    if config.out is None:
        return
    folders = NodeFolder.all_in(config.out)
    for folder in (each for each in folders if each.recorded_bytes):
        known = _remembered(folder, members)
        if folder.rank not in known:
            continue
        owner = known[folder.rank]
        if own.rank not in (folder.rank, owner.now):
            continue
        if owner.now == folder.rank:
            ranks = sorted(_met(folder) & known.keys())
        elif owner.now == own.rank:
            ranks = [folder.rank]
        else:
            raise InputError(f"{folder.path} is {owner.name}'s, but --key belongs to {own.name}")
        for rank in ranks:
            _check_in_place(known[rank], rank, config.members, config.out)
    if config.resume and folders and own.rank not in (each.rank for each in folders):
        raise InputError(
            f"--key belongs to {own}, which has no run in {config.out} to resume; "
            "give the key and the order of members that the run had, or leave --resume out"
        )


def _check_in_place(member: Remembered, rank: int, path: Path | None, out: Path) -> None:
    if member.now != rank:
        change = "no longer lists it" if member.now is None else f"makes it node {member.now}"
        raise InputError(
            f"{member.name} is node {rank} in {out}, but {path} {change}; entries are never "
            "removed or reordered, so put them back, and shut one out with `revoked: true`"
        )


def revoked_before(config: Config, members: Sequence["Member"], own: "Member") -> set[int]:
    """The others that a resumed node had seen revoked."""
    if not (config.resume and config.out):
        return set()
    known = _remembered(NodeFolder(config.out, own.rank), members).values()
    return {each.now for each in known if each.revoked and each.now is not None} - {own.rank}


def _remembered(folder: NodeFolder, members: Sequence["Member"]) -> dict[int, Remembered]:
    """By the ranks that they had."""
    if membership := read_membership(folder):
        ranks = {each.fingerprint: each.rank for each in members}
        return {
            rank: Remembered(each.name, ranks.get(each.fingerprint), each.revoked)
            for rank, each in enumerate(membership.members)
        }
    if not (links := read_links(folder)):
        return {}
    # Release 0.1.0 kept only names. A site may change those, so a new name in an old place is
    # taken for the same member.
    names = {j: link.name for j, link in links.neighbours.items()} | {folder.rank: links.name}
    ranks = {each.name: each.rank for each in members}
    renamed = {each.rank: each.rank for each in members if each.name not in names.values()}
    revoked = {j for j, link in links.neighbours.items() if link.step == "revoked"}
    return {
        j: Remembered(name, ranks.get(name, renamed.get(j)), j in revoked)
        for j, name in names.items()
    }


def _met(folder: NodeFolder) -> set[int]:
    """A member that never came leaves nothing behind, so a mistaken entry may still be removed."""
    met = set[int]()
    with suppress(InputError):  # recovery names a damaged record, or cuts it off
        for record in folder.records():
            met |= {int(j) for j, n in record["neighbours"].items() if n["verdict"] != "absent"}
    return met
