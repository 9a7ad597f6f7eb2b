"""What a run was warned of at its start, kept for its report."""

import json
from itertools import chain
from pathlib import Path

from peerfl.config.migrations import FORMAT
from peerfl.results.folder import NodeFolder
from peerfl.support.files import write_atomically

FILE = "warnings.json"


def keep_warnings(folder: NodeFolder, warnings: list[str]) -> None:
    if warnings:
        content = {"format": FORMAT, "warnings": warnings}
        write_atomically(folder.path / FILE, json.dumps(content, indent=2) + "\n")
    else:
        (folder.path / FILE).unlink(missing_ok=True)


def warnings_of(folder: NodeFolder) -> list[str]:
    try:
        return list(map(str, json.loads((folder.path / FILE).read_bytes())["warnings"]))
    except (OSError, ValueError, LookupError, TypeError):
        return []


def warnings_in(out: Path) -> list[str]:
    """All the nodes' warnings, each once."""
    return list(dict.fromkeys(chain.from_iterable(map(warnings_of, NodeFolder.all_in(out)))))
