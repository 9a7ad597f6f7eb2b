"""members.json, in which a member keeps what it has made of its members file."""

from typing import Literal

from pydantic import Field, ValidationError

from peerfl.config import MAX_NODES
from peerfl.errors import InputError
from peerfl.results.folder import NodeFolder
from peerfl.results.tail import Checked
from peerfl.support.files import read_text, write_atomically

FILE = "members.json"


class Listed(Checked):
    name: str
    fingerprint: str  # SHA-256 of its certificate
    revoked: bool
    suspended: bool


class Membership(Checked):
    format: Literal[1] = 1
    members: list[Listed] = Field(max_length=MAX_NODES)  # by rank
    rejected: bool  # as the file was last read
    fault: str  # for which it was last rejected, if ever

    def describe_rejection(self) -> str:
        """What is wrong with the file, and who is shut out until it is mended."""
        names = ", ".join(each.name for each in self.members if each.suspended)
        return f"{self.fault}. " + (
            f"Suspended until it is mended: {names}"
            if names
            else "Until it is mended, only its revocations count"
        )


def read_membership(folder: NodeFolder) -> Membership | None:
    path = folder.path / FILE
    if not path.exists():
        return None
    try:
        return Membership.model_validate_json(read_text(path))
    except ValidationError:
        raise InputError(f"{path} is damaged; restore it, or delete it") from None


def write_membership(folder: NodeFolder, membership: Membership) -> None:
    write_atomically(folder.path / FILE, membership.model_dump_json(indent=2), durable=True)
