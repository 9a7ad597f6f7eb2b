"""The files that settings name. A resume compares their contents, wherever they now lie.

The user's code is the exception: it may be edited in place, to mend what stopped the run.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from peerfl.config.jobs import HUB, RANK, for_rank
from peerfl.config.migrations import FORMAT
from peerfl.errors import InputError
from peerfl.support.files import write_atomically
from peerfl.support.pictures import pictures_in

FILE = "inputs.json"
Digests = dict[str, str]  # by rank, or under "" for a file that all nodes read


class Location(NamedTuple):
    """A setting's value, cut around its path."""

    prefix: str
    path: Path
    symbol: str  # what is taken from a file of code, with its colon

    def __str__(self) -> str:
        return f"{self.prefix}{self.path}{self.symbol}"

    def files(self, nodes: int) -> dict[str, Path]:
        """Those that are here. A host may hold only its own nodes' files."""
        ranks = range(nodes) if RANK in str(self.path) else ()
        paths = {str(rank): for_rank(self.path, rank) for rank in ranks} or {"": self.path}
        return {key: path for key, path in paths.items() if os.path.exists(path)}

    def digests(self, nodes: int) -> Digests:
        return {key: _digest(path, self.prefix == HUB) for key, path in self.files(nodes).items()}


def locate(value: object) -> Location | None:
    """Settings hold their paths as absolute ones."""
    prefix = HUB if str(value).startswith(HUB) else ""
    text = str(value).removeprefix(prefix)
    source, colon, name = text.rpartition(":")
    path, symbol = (source, colon + name) if source.endswith(".py") else (text, "")
    return Location(prefix, Path(path), symbol) if path.startswith("/") else None


def _digest(path: Path, is_model: bool) -> str:
    """Of a file, of the visible files at the top of a model's folder, or of a folder's pictures."""
    digest = hashlib.sha256()

    def add(each: Path) -> None:
        if each.is_file():
            with each.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())

    try:
        if path.is_dir() and not is_model:
            for name in pictures_in(path):
                digest.update(os.fsencode(name))  # which gives its class, and its place in a split
                add(path / name)
        else:
            for each in sorted(path.glob("[!.]*")) if path.is_dir() else [path]:
                add(each)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    return digest.hexdigest()


class Inputs:
    """What the run in `out` noted of its files. Folders from before such notes have none."""

    def __init__(self, out: Path, nodes: int) -> None:
        self._out, self._nodes = out.absolute(), nodes
        self._origin, self._digests = self._out, dict[str, Digests]()
        try:
            notes = json.loads((out / FILE).read_bytes())
            self._origin = Path(notes["out"])
            self._digests = {key: dict(each) for key, each in notes["sha256"].items()}
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"{out / FILE} is damaged; restore it, or delete it") from None

    @staticmethod
    def note(out: Path, nodes: int, values: Mapping[str, Any], resumed: bool) -> None:
        known = Inputs(out, nodes)._digests if resumed else {}
        located = {key: place for key, value in values.items() if (place := locate(value))}
        digests = {key: known.get(key, {}) | place.digests(nodes) for key, place in located.items()}
        notes = {"format": FORMAT, "out": str(out.absolute()), "sha256": digests}
        write_atomically(out / FILE, json.dumps(notes, indent=2) + "\n")

    def follow(self, value: Any) -> Any:
        """A path that is gone is looked for where it would lie had it moved with the run."""
        if (place := locate(value)) is None or place.files(self._nodes):
            return value
        path = os.path.normpath(self._out / os.path.relpath(place.path, self._origin))
        moved = place._replace(path=Path(path))
        return str(moved) if moved.files(self._nodes) else value

    def difference(self, key: str, before: Any, now: Any) -> str | None:
        """How a setting differs from the stored one, if it does."""
        old, new, other = locate(before), locate(now), f"{before}, not {now}"
        if old is None or new is None or (old.prefix, old.symbol) != (new.prefix, new.symbol):
            return None if before == now else other
        moved = old.path.name == new.path.name and not old.files(self._nodes)
        noted = self._digests.get(key) or old.digests(self._nodes)
        if (old.path == new.path or moved) and (new.symbol or not noted):
            return None
        found = new.digests(self._nodes)
        if not found:
            return None if new.symbol else f"{new.path}, which is gone; say where it now lies"
        if changed := [rank for rank in found if noted.get(rank, found[rank]) != found[rank]]:
            return (
                f"{before}, whose contents were not those of {new.files(self._nodes)[changed[0]]}"
            )
        return None if noted.keys() & found.keys() or old.path == new.path or moved else other
