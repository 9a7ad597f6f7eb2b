"""Which node's model to export, and whether it is safe to ship."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

from peerfl.config import Config
from peerfl.config.jobs import SCHEMA_FILE
from peerfl.data.files.disclosure import columns_that_list_people
from peerfl.data.files.fit import SPOILING
from peerfl.errors import InputError
from peerfl.jobs import Job
from peerfl.results.agreement import agreement_of, describe, holdings
from peerfl.results.audit import Audit
from peerfl.results.ending import Ending
from peerfl.results.folder import NodeFolder
from peerfl.results.privacy import spending_of
from peerfl.results.summary import Summary, summarise
from peerfl.results.tables import notes_of

log = logging.getLogger("peerfl")


def choose(config: Config, run: Path, rank: int | None) -> NodeFolder:
    """By default an honest node with a sound model of the latest round, which most nodes hold."""
    done = {node.rank: node for node in NodeFolder.all_in(run) if node.model.exists()}
    if rank is None:
        honest = [node for node in done.values() if node.rank not in config.attackers]
        if not honest:
            raise InputError(f"no honest node in {run} has finished and kept its model")
        digests = {node.rank: held["digest"] for node in honest if (held := agreement_of(node))}
        holders = Counter(digests.values())

        def drawbacks(node: NodeFolder) -> tuple[bool, bool, int]:
            flawed = bool(Ending.of(config, node).flaw)
            return flawed, not node.finished, -holders[digests.get(node.rank, "")]

        return min(honest, key=drawbacks)
    if rank not in done:
        others = f"; these have: {', '.join(map(str, done))}" if done else ""
        raise InputError(f"node {rank} has no finished model in {run}{others}")
    if rank in config.attackers:
        log.warning(f"node {rank} was an attacker")
    return done[rank]


def vet(job: Job, run: Path, audit: Audit, force: bool) -> dict[str, Any]:
    """What the export is to record of its run. Without `force`, any flaw is refused."""
    node, flaws = audit.folder, audit.faults[:1]
    if flaw := Ending.of(job.config, node).flaw:
        flaws.append(f"node {node.rank}'s model is not to be relied on, since {flaw}")
    try:
        summary = summarise(run)
    except InputError as damage:
        summary = {"status": "unknown"}
        flaws.append(str(damage))
    if job.schema and (names := columns_that_list_people(job.schema)):
        flaws.append(f"{SCHEMA_FILE} lists people in {', '.join(map(repr, names))}")
    if flaws and not force:
        raise InputError(f"{run}: {'; '.join(flaws)}. To export it all the same, add --force")
    if not node.finished:
        log.warning(f"the run has not finished; this is its model of round {node.model_rounds}")
    facts: dict[str, Any] = {"status": summary["status"]}
    if flaws:
        facts["flaw"] = "; ".join(flaws)
    if spent := spending_of(node):
        facts |= spent.model_dump(include={"epsilon", "delta"})
    return facts | _holders(job.config, node, summary) | _usual(run)


def _usual(run: Path) -> dict[str, Any]:
    """Where the training files here disagreed with the schema, which `predict` then allows."""
    notes = filter(None, map(notes_of, NodeFolder.all_in(run)))
    found = {(d.column, d.kind) for each in notes for d in each.training.disagreements}
    usual = [{"column": column, "kind": kind} for column, kind in sorted(found) if kind in SPOILING]
    return {"trained_despite": usual} if usual else {}


def _holders(config: Config, node: NodeFolder, summary: Summary) -> dict[str, Any]:
    """The model's digest, and who holds what. Being apart is no flaw, as any liar can cause it."""
    if not (agreement := agreement_of(node)):
        return {}
    held = holdings({node.rank: agreement}, config.attackers)
    if node.finished and summary.get("models"):  # which covers all the folders here
        held = {key: summary[key] for key in held}
    if words := describe(held, config):
        log.warning(words)
    return {"digest": agreement["digest"]} | held
