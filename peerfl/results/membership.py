"""members.json, in which a member keeps what it has made of its members file."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, Field
from pydantic_core import from_json

from peerfl.config import MAX_NODES
from peerfl.config.migrations import FORMAT, check_format
from peerfl.errors import InputError
from peerfl.results.folder import NodeFolder
from peerfl.results.record import STRICT
from peerfl.support.files import read_text, write_atomically

FILE = "members.json"
Model = TypeVar("Model", bound=BaseModel)


class Checked(BaseModel):
    model_config = STRICT


def read_checked(path: Path, model: type[Model]) -> Model | None:
    """The content of a JSON file, or None if there is no such file."""
    if not path.exists():
        return None
    text = read_text(path)
    try:
        check_format(path, {"format": from_json(text)["format"]})
        return model.model_validate_json(text)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; restore it, or delete it") from None


class Listed(Checked):
    name: str
    fingerprint: str  # SHA-256 of its certificate
    revoked: bool
    suspended: bool


class Membership(Checked):
    format: int = FORMAT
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
    return read_checked(folder.path / FILE, Membership)


def write_membership(folder: NodeFolder, membership: Membership) -> None:
    write_atomically(folder.path / FILE, membership.model_dump_json(indent=2), durable=True)
