"""Reads links.json, in which a member notes how each of its neighbours is reached."""

from pathlib import Path

from peerfl.results.folder import NodeFolder
from peerfl.results.membership import Checked, read_checked, read_membership
from peerfl.results.record import Rank


class Link(Checked):
    name: str
    reachable: bool
    step: str
    why: str
    faults: list[str]
    waited_seconds: float
    slow: bool


class Links(Checked):
    name: str
    neighbours: dict[Rank, Link]


def read_links(folder: NodeFolder) -> Links | None:
    return read_checked(folder.links, Links)


def names_in(out: Path) -> dict[int, str]:
    """The members' names, by rank. Sites' lists may differ, and then a member's own wins."""
    found = {each.rank: links for each in NodeFolder.all_in(out) if (links := read_links(each))}
    lists = filter(None, map(read_membership, NodeFolder.all_in(out)))
    names = {j: member.name for each in lists for j, member in enumerate(each.members)}
    names |= {j: link.name for links in found.values() for j, link in links.neighbours.items()}
    return dict(sorted((names | {rank: links.name for rank, links in found.items()}).items()))
