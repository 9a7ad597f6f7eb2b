"""What `peerfl node` shows: a plain line for each round, between the lines of the node's log.

The supervisor asks for them between its polls. A thread would not survive its forks.
"""

import shlex
import time
from collections import deque
from datetime import timedelta
from pathlib import Path

from peerfl.cli.display import describe_metrics, echo
from peerfl.config import Config
from peerfl.results.folder import NodeFolder, Tail
from peerfl.results.progress import describe_plan, describe_round
from peerfl.results.record import Record
from peerfl.results.totals import Totals
from peerfl.support.text import printable

RECENT = 10  # sightings of a new round, from which the time left is estimated


class NodeProgress:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._tail: Tail | None = None
        self._seen: deque[tuple[float, int]] = deque(maxlen=RECENT)

    def __call__(self, folder: NodeFolder) -> None:
        if self._tail is None:
            self._tail, config = Tail(folder, folder.rounds_done()), self._config
            out = printable(shlex.quote(str(folder.path.parent)))
            echo(
                f"node {folder.rank}: {Path(config.rule).name}, {describe_plan(config)}. "
                f"To see its neighbours: peerfl status {out}"
            )
        records, total = list(self._tail.follow()), self._config.total_rounds
        for record in records:
            done = record["round"] + 1
            parts = [
                f"node {folder.rank}: {describe_round(self._config, done)}",
                *_describe(record),
            ]
            if record["skipped"]:
                self._seen.clear()  # such rounds say nothing of the time left
            elif record is records[-1] and done < total:
                parts += self._time_left(done, total - done)
            echo("  ".join(parts))

    def _time_left(self, done: int, to_do: int) -> list[str]:
        self._seen.append((now := time.monotonic(), done))
        then, done_then = self._seen[0]
        if done <= done_then:
            return []
        return [f"{timedelta(seconds=round((now - then) / (done - done_then) * to_do))} left"]


def _describe(record: Record) -> list[str]:
    if record["skipped"]:
        return ["skipped, to catch up"]
    if record["accuracy"] is None:
        parts = describe_metrics({"loss": record["loss"]})
    else:
        parts = [f"accuracy {record['accuracy']:.1%}"]
    parts += describe_metrics(record.get("metrics", {}))
    count = Totals([record]).verdicts
    absent = f", absent {count['absent']}" if count["absent"] else ""
    return [*parts, f"accepted {count['accepted']}, rejected {count['rejected']}{absent}"]
