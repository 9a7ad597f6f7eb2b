"""The rows of a members file, and whom they still let in when the file as a whole is rejected.

A member stays in only while a row has its certificate and no sign of a revocation. A plain
`revoked: true` counts whatever else is wrong. Any other member is suspended, for a line that was
deleted cannot be told from one that is yet to be written.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cryptography import x509
from pydantic import TypeAdapter, ValidationError

from peerfl.errors import InputError, nearest
from peerfl.network import keys
from peerfl.support.files import parse_yaml

if TYPE_CHECKING:
    from peerfl.network.members import Member

BOOLEAN = TypeAdapter(bool)
FIELDS = ("name", "certificate", "address", "revoked")
COMMENT = re.compile(r"(^|\s)#.*")
Row = dict[str, Any]


def field(row: Row, key: str) -> str:
    return str(row.get(key) or "").strip()


def is_revoked(row: Row) -> bool:
    word = field(row, "revoked")
    try:
        return "revoked" in row and BOOLEAN.validate_python(word)
    except ValidationError:
        raise InputError(f"revoked must be true or false, not {word[:20]!r}") from None


def certificate_of(row: Row, folder: Path) -> x509.Certificate:
    path = field(row, "certificate")
    if "-----BEGIN" in path or not path.isprintable():
        raise InputError("certificate takes the path of a .pem file, not its content")
    return keys.read_certificate(folder / expanduser(path.replace("\\", "/")))


class ShutOut(NamedTuple):
    revoked: frozenset[int]
    suspended: frozenset[int]


def shut_out(path: Path, text: str, members: Sequence["Member"]) -> ShutOut:
    """The ranks that the text of a rejected file does not let in."""
    everyone = {each.rank for each in members}
    listed, revoked, doubted = set[int](), set[int](), set[int]()
    for piece in _pieces(path, text):
        if isinstance(piece, dict) and "certificate" in (row := _respelt(piece)):
            owners, revokes = _owners(row, path.parent, members), _revokes(row)
            name = field(row, "name").casefold()
            named = {each.rank for each in members if each.name.casefold() == name}
            if revokes is None or (revokes and len(owners | named) > 1):
                doubted |= owners | named
            elif revokes:
                revoked |= owners | named
            else:
                listed |= owners
        else:
            words = str(piece).casefold()
            named = {each.rank for each in members if _mentions(words, each.name.casefold())}
            is_stray = "revok" in words and "certificate" not in words
            doubted |= named or (everyone if is_stray else set())
    return ShutOut(frozenset(revoked), frozenset(((everyone - listed) | doubted) - revoked))


def _pieces(path: Path, text: str) -> Iterator[Any]:
    """Each row by itself, so that a fault costs only its own. What is no row stays text."""
    with suppress(InputError):
        content = parse_yaml(path, text)
        if content.keys() == {"members"} and isinstance(content["members"], list):
            yield from content["members"]
            return
    for block in _blocks(text):
        try:
            yield parse_yaml(path, f"rows:\n{block}")["rows"][0] if _is_item(block) else block
        except InputError:
            yield block


def _blocks(text: str) -> list[str]:
    """Each list item, and each other line, with the lines that are indented below it."""
    blocks, depth = list[str](), 0
    for line in text.expandtabs().splitlines():
        if content := COMMENT.sub("", line).strip():
            indent = len(line) - len(line.lstrip())
            if not blocks or indent <= depth or _is_item(content):
                blocks.append("")
                depth = indent
            blocks[-1] += COMMENT.sub("", line) + "\n"
    return blocks


def _is_item(text: str) -> bool:
    return text.split()[0] == "-"


def _respelt(row: Row) -> Row:
    """With slips in the keys corrected, unless two keys would then be one."""
    respelt = {nearest(key, FIELDS) or key: value for key, value in row.items()}
    return respelt if len(respelt) == len(row) else row


def _owners(row: Row, folder: Path, members: Sequence["Member"]) -> set[int]:
    with suppress(InputError):
        certificate = certificate_of(row, folder)
        return {each.rank for each in members if each.certificate == certificate}
    return set()


def _revokes(row: Row) -> bool | None:
    """None if it may be meant to, as `disabled: true` or `revoked: ture` is."""
    with suppress(InputError):
        if is_revoked(row):
            return True
        if row.keys() <= set(FIELDS) and "revok" not in field(row, "address").casefold():
            return False
    return None


def _mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))
