"""summary.json: what came of a run, from the node folders that can be seen."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peerfl.config import settings
from peerfl.config.migrations import FORMAT
from peerfl.errors import InputError
from peerfl.results.agreement import holdings
from peerfl.results.ending import Ending
from peerfl.results.evaluation import evaluations_in, overview
from peerfl.results.folder import NodeFolder, is_running
from peerfl.results.record import Agreement, Entry, Record, entries, scores
from peerfl.results.totals import Totals, mean, mean_metrics
from peerfl.support.files import write_atomically

Summary = dict[str, Any]
EXIT_STATUS = {
    "complete": 0,
    "running": 0,
    "left": 0,
    "failed": 1,
    "diverged": 1,
    "degraded": 3,
}


def _whole_records(folder: NodeFolder, rounds: int) -> Iterator[Record]:
    """Refuses a file that lacks rounds which the node's model or checkpoints show were done."""
    # A checkpoint is written before its record.
    due = rounds if folder.finished else max(folder.checkpoints(), default=0) - 1
    count = 0
    for record in folder.records():
        count += 1
        yield record
    if count < due and not is_running(folder.path.parent):
        raise InputError(f"{folder.rounds} is damaged: it has {count} rounds, but {due} were done")


def summarise(out: Path) -> Summary:
    config, folders = settings.load(out), NodeFolder.all_in(out)
    attackers, running = config.attackers, is_running(out)
    finished = {folder.rank for folder in folders if folder.finished}
    left = {folder.rank for folder in folders if folder.left.exists()}
    stopped = {folder.rank for folder in folders if folder.stopped.exists()}
    lost = [
        folder.rank
        for folder in folders
        if folder.rank not in finished | left | stopped and (not running or folder.error.exists())
    ]
    endings = {folder.rank: Ending(config) for folder in folders}
    last_figures: dict[int, Record] = {}
    agreements: dict[int, Agreement] = {}
    honest = Totals()
    silent: set[int] = set()
    departed: set[int] = set()
    diverged = set()
    for folder in folders:
        last: dict[int, Entry] = {}  # what it last recorded of each neighbour
        for record in _whole_records(folder, config.total_rounds):
            endings[folder.rank].add(record)
            if folder.rank in attackers:
                continue
            honest.add(record)
            last |= entries(record)
            if record["diverged"]:
                diverged.add(folder.rank)
            # A script that measures before it mixes has no figures of the rounds that settle.
            early = record.get("measured_before_mixing") and record["round"] == config.rounds - 1
            is_last = record["round"] == config.total_rounds - 1
            if folder.rank in finished and (early or is_last):
                last_figures.setdefault(folder.rank, record)
            if folder.rank in finished and is_last and "agreement" in record:
                agreements[folder.rank] = record["agreement"]
        absent = {j: entry["reason"] for j, entry in last.items() if entry["verdict"] == "absent"}
        silent |= {j for j in absent if absent[j] not in ("left", "revoked")}
        departed |= {j for j in absent if absent[j] == "left"}
    finals = list(last_figures.values())

    def final(key: str) -> list[float]:
        return [value for record in finals if (value := scores(record)[key]) is not None]

    # A loss that overflowed is null, and a mean of the others alone would hide the damage.
    overflowed = any(record["loss"] is None and not record["skipped"] for record in finals)
    isolated = sorted(rank for rank in finished if endings[rank].ended_alone)
    diverging = [endings[rank].diverged for rank in finished - attackers]
    held = holdings(agreements, attackers)
    statuses = {  # the first that holds
        "running": running,
        "stopped": stopped,
        "left": left and not (finished or lost),
        "failed": all(endings[rank].always_alone for rank in finished),
        "diverged": diverging and all(diverging),
        "degraded": lost or isolated or any(diverging) or held["far_apart"],
        "complete": True,
    }
    seen = {folder.rank for folder in folders}
    byzantine_rate, honest_rate = honest.mixed_rates(attackers)
    return {
        "format": FORMAT,
        "status": next(status for status, holds in statuses.items() if holds),
        "rounds": config.rounds,
        "nodes_seen": [folder.rank for folder in folders],
        "byzantine_nodes": sorted(attackers),
        "lost_nodes": lost,
        "isolated_nodes": isolated,
        "silent_nodes": sorted(silent - seen),
        "left_nodes": sorted(left | (departed - seen)),
        "stopped_nodes": sorted(stopped),
        "diverged_nodes": sorted(diverged),
        **held,
        "honest_accuracy": mean(final("accuracy")),
        "worst_honest_accuracy": min(final("accuracy"), default=None),
        "honest_loss": None if overflowed else mean(final("loss")),
        "attack_success_rate": mean(final("attack_success_rate")),
        "metrics": mean_metrics(finals),
        "evaluation": overview(evaluations_in(out, config)),
        "measured_before_mixing": any(each.get("measured_before_mixing") for each in finals),
        "bytes_sent": honest.bytes.get("sent"),
        "bytes_received": honest.bytes.get("received"),
        "bytes_full": honest.bytes.get("full"),
        "byzantine_accepted_rate": byzantine_rate,
        "honest_accepted_rate": honest_rate,
    }


def write_summary(out: Path) -> Summary:
    summary = summarise(out)
    write_atomically(out / "summary.json", json.dumps(summary, indent=2) + "\n")
    return summary
