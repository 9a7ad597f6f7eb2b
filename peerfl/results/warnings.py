"""What a run was warned of at its start and in its first round, kept for its report."""

import json
from pathlib import Path

from peerfl.config.migrations import FORMAT
from peerfl.results.folder import NodeFolder
from peerfl.support.files import write_atomically

FILE = "warnings.json"
# Each start finds those of the set-up anew, but a resume does not repeat the first round.
KINDS = OF_SETUP, OF_TRAINING = "warnings", "training"


def keep_warnings(folder: NodeFolder, warnings: list[str], kind: str = OF_SETUP) -> None:
    """Replaces those of this kind."""
    kept = {each: warnings_of(folder, each) for each in KINDS} | {kind: warnings}
    if any(kept.values()):
        write_atomically(folder.path / FILE, json.dumps({"format": FORMAT} | kept, indent=2) + "\n")
    else:
        (folder.path / FILE).unlink(missing_ok=True)


def warnings_of(folder: NodeFolder, kind: str = OF_SETUP) -> list[str]:
    try:
        return list(map(str, json.loads((folder.path / FILE).read_bytes())[kind]))
    except (OSError, ValueError, LookupError, TypeError):
        return []


def warnings_in(out: Path) -> list[str]:
    """All the nodes' warnings, each once."""
    folders = NodeFolder.all_in(out)
    found = (text for kind in KINDS for each in folders for text in warnings_of(each, kind))
    return list(dict.fromkeys(found))
