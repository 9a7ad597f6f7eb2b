"""Writes one node's final model as a folder that stands on its own."""

import json
import tempfile
from pathlib import Path
from typing import Any

from peerfl.config import script, settings
from peerfl.config.migrations import FORMAT
from peerfl.errors import InputError, PeerflError
from peerfl.export import card
from peerfl.export.vetting import choose, vet
from peerfl.jobs import Job, make_job
from peerfl.results.audit import Audit
from peerfl.results.folder import NodeFolder, make_directory

MANIFEST = "peerfl.json"


def export(
    run: Path, to: Path, rank: int | None = None, merge: bool = False, force: bool = False
) -> int:
    """Returns the rank that it took. The folder appears whole, or not at all."""
    # The run's own copy of the schema, wherever the original is by now.
    here = {"out": run, "resume": True, "schema": None, "device": "cpu", "backend": "gloo"}
    config = settings.load(run).model_copy(update=here)
    script.check_exportable(config, run)
    if merge and not config.lora:
        raise InputError(f"--merge folds in LoRA adapters, and the run in {run} has none")
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"{to} exists and is not an empty folder; choose another --to")
    node = choose(config, run, rank)
    job = make_job(config)
    verdict = vet(job, run, audit := Audit(node, config), force)
    job = job.reopened(run)
    make_directory(to.parent)
    try:
        with tempfile.TemporaryDirectory(prefix=".peerfl-", dir=to.parent) as scratch:
            folder = Path(scratch, "export")
            folder.mkdir()
            _write(job, node, folder, merge, verdict)
            (folder / card.FILE).write_text(card.model_card(config, audit, verdict), "utf-8")
            folder.replace(to.resolve())
    except OSError as error:
        raise PeerflError(f"cannot write {to}: {error.strerror}") from None
    return node.rank


def _write(job: Job, node: NodeFolder, folder: Path, merge: bool, verdict: dict[str, Any]) -> None:
    name = job.export(node, folder, merge)
    manifest = {"format": FORMAT, "model": name, "rank": node.rank, "rounds": node.model_rounds}
    (folder / MANIFEST).write_text(json.dumps(manifest | verdict, indent=2) + "\n")
