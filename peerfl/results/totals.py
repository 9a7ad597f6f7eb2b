"""Sums over records, for the summary, the progress line, the status and the report."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any

from peerfl.results.record import Record, entries

# Test rows of one class, or with one target, leave these undefined though nothing went wrong.
MAY_BE_UNDEFINED = ("auc", "average_precision", "balanced_accuracy", "r2")


class Totals:
    """The sums over one node's records, or over several nodes'."""

    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.rounds = self.skipped = 0
        self.bytes: Counter[str] = Counter()  # sent, received and full; empty without a record
        self.seconds: defaultdict[str, float] = defaultdict(float)  # by phase
        self.verdicts: Counter[str] = Counter()
        self.met: Counter[int] = Counter()  # rounds, by neighbour
        self.mixed: Counter[int] = Counter()
        for record in records:
            self.add(record)

    def add(self, record: Record) -> None:
        self.rounds += 1
        self.skipped += record["skipped"]
        self.bytes.update(
            sent=record["bytes_sent"], received=record["bytes_received"], full=record["bytes_full"]
        )
        for phase, seconds in record["seconds"].items():
            self.seconds[phase] += seconds
        verdicts = {j: entry["verdict"] for j, entry in entries(record).items()}
        self.verdicts.update(verdicts.values())
        self.met.update(j for j in verdicts if verdicts[j] != "absent")
        self.mixed.update(record["mixed"])

    def mean_seconds(self) -> dict[str, float]:
        """The mean time in each phase, over the rounds that were not skipped."""
        played = max(self.rounds - self.skipped, 1)
        return {phase: total / played for phase, total in self.seconds.items()}

    def mixed_rates(self, attackers: Collection[int]) -> tuple[float | None, float | None]:
        """The fraction of meetings that ended in a mix: with attackers, and with the others."""

        def rate(ranks: list[int]) -> float | None:
            met = sum(self.met[j] for j in ranks)
            return sum(self.mixed[j] for j in ranks) / met if met else None

        return (
            rate([j for j in self.met if j in attackers]),
            rate([j for j in self.met if j not in attackers]),
        )


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that were measured."""
    measured = [value for value in values if value is not None]
    return fmean(measured) if measured else None


def mean_metrics(records: Iterable[Record]) -> dict[str, float | None]:
    """Each metric's mean. It is None if a value was not finite, which the others' would hide."""
    values: dict[str, list[Any]] = {}
    for record in records:
        for name, value in record.get("metrics", {}).items():
            undefined = value is None and name in MAY_BE_UNDEFINED and record["loss"] is not None
            values.setdefault(name, []).extend([] if undefined else [value])
    return {name: None if None in each else mean(each) for name, each in values.items()}
