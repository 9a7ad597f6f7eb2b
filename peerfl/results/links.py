"""Reads links.json, in which a member notes how each of its neighbours is reached."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from peerfl.errors import InputError
from peerfl.results.folder import NodeFolder
from peerfl.results.membership import read_membership
from peerfl.results.tail import Checked, Rank
from peerfl.support.files import read_text


class Link(Checked):
    name: str
    reachable: bool
    step: str
    why: str
    faults: list[str]
    waited_seconds: float
    slow: bool


class Links(Checked):
    format: Literal[1]
    name: str
    neighbours: dict[Rank, Link]


def read_links(folder: NodeFolder) -> Links | None:
    if not folder.links.exists():
        return None
    try:
        return Links.model_validate_json(read_text(folder.links))
    except ValidationError:
        raise InputError(f"{folder.links} is damaged; restore it, or delete it") from None


def names_in(out: Path) -> dict[int, str]:
    """The members' names, by rank. Sites' lists may differ, and then a member's own wins."""
    found = {each.rank: links for each in NodeFolder.all_in(out) if (links := read_links(each))}
    lists = filter(None, map(read_membership, NodeFolder.all_in(out)))
    names = {j: member.name for each in lists for j, member in enumerate(each.members)}
    names |= {j: link.name for links in found.values() for j, link in links.neighbours.items()}
    return dict(sorted((names | {rank: links.name for rank, links in found.items()}).items()))
