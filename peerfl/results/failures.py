"""Why nodes were lost, kept in their folders so that a shared cause is told only once."""

import json
import logging
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from peerfl.config.migrations import FORMAT
from peerfl.errors import PeerflError
from peerfl.results.folder import NodeFolder
from peerfl.support.files import write_atomically
from peerfl.support.redaction import PICTURE, without_cells

log = logging.getLogger("peerfl")


class Failure(NamedTuple):
    message: str
    exit_status: int


def record_failure(folder: NodeFolder, error: PeerflError) -> None:
    message = without_cells(str(error))
    if PICTURE.search(str(error)):  # only its name leads to it, so the terminal has that
        log.error(f"node {folder.rank}: {error}")
    content = {"format": FORMAT, "message": message, "exit_status": error.exit_status}
    try:
        write_atomically(folder.error, json.dumps(content, indent=2))
    except PeerflError:
        log.error(f"node {folder.rank}: {error}")  # the disk may be the very cause


def failures(out: Path) -> dict[Failure, list[int]]:
    """The ranks of the failed nodes, by failure."""
    ranks = defaultdict(list)
    for folder in NodeFolder.all_in(out):
        if folder.error.exists():
            ranks[read_failure(folder)].append(folder.rank)
    return dict(ranks)


def read_failure(folder: NodeFolder) -> Failure:
    path = folder.error
    try:
        content = json.loads(path.read_bytes())
        return Failure(content["message"], content["exit_status"])
    except (OSError, ValueError, KeyError, TypeError):
        return Failure(f"it failed, and {path.name} is too damaged to say why", 1)
