"""What a run's records say, gathered in one pass that never holds them all."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np

from peerfl.report.backdoors import Suspicions
from peerfl.results.folder import NodeFolder
from peerfl.results.record import Record, entries, scores
from peerfl.results.totals import Totals

MAX_POINTS = 400


class Series:
    """The count, sum, least and greatest of a measure in each round."""

    def __init__(self) -> None:
        self._rounds: dict[int, tuple[int, float, float, float]] = {}
        self.ranks: set[int] = set()  # that `add_from` had a value of

    def __bool__(self) -> bool:
        return bool(self._rounds)

    def add(self, round: int, *values: float | None) -> None:
        if measured := [value for value in values if value is not None]:
            count, total, low, high = self._rounds.get(round, (0, 0, math.inf, -math.inf))
            count, total = count + len(measured), total + sum(measured)
            self._rounds[round] = count, total, min(low, *measured), max(high, *measured)

    def add_from(self, rank: int, round: int, value: float | None) -> None:
        if value is not None:
            self.ranks.add(rank)
            self.add(round, value)

    @property
    def fewest(self) -> int:
        """The number of values in the round that has the fewest."""
        return min((count for count, *_ in self._rounds.values()), default=0)

    def band(self) -> np.ndarray:
        """Four rows: the rounds done, and the mean, least and greatest value."""
        done, count, total, low, high = self._columns()
        return _thinned(np.stack([done, total / count, low, high]))

    def cumulative(self) -> np.ndarray:
        """Two rows: the rounds done, and the total so far."""
        done, _, total, _, _ = self._columns()
        return _thinned(np.stack([np.append(0, done), np.append(0, total.cumsum())]))

    def _columns(self) -> np.ndarray:
        return np.array([(t + 1, *self._rounds[t]) for t in sorted(self._rounds)], float).T


def _thinned(rows: np.ndarray) -> np.ndarray:
    count = rows.shape[1]
    return rows[:, np.linspace(0, count - 1, min(count, MAX_POINTS)).round().astype(int)]


class History:
    """A run's records, summed up. The series and verdicts are the honest nodes' alone."""

    def __init__(self, out: Path, attackers: Collection[int]) -> None:
        self.attackers = attackers
        self.series: defaultdict[str, Series] = defaultdict(Series)
        self.metrics: defaultdict[str, Series] = defaultdict(Series)
        self.totals: defaultdict[int, Totals] = defaultdict(Totals)  # by node
        self.honest = Totals()
        self.reasons: Counter[tuple[str, str, bool]] = Counter()  # verdict, reason, is an attacker
        self.suspicions = Suspicions()
        self.last: dict[int, Record] = {}  # each node's last round with an exchange
        for folder in NodeFolder.all_in(out):
            for record in folder.records():
                self._add(folder.rank, record)

    def _add(self, rank: int, record: Record) -> None:
        self.totals[rank].add(record)
        if record["skipped"]:
            return
        self.last[rank] = record
        if rank in self.attackers:
            return
        self.honest.add(record)
        traffic = {"bytes_received": record["bytes_received"], "bytes_full": record["bytes_full"]}
        for name, value in (scores(record) | traffic).items():
            self.series[name].add_from(rank, record["round"], value)
        for name, value in record.get("metrics", {}).items():
            self.metrics[name].add_from(rank, record["round"], value)
        self._add_verdicts(record)
        self.suspicions.add(rank, record)

    def _add_verdicts(self, record: Record) -> None:
        ratios: defaultdict[str, list[float]] = defaultdict(list)
        for neighbour, entry in entries(record).items():
            lies = neighbour in self.attackers
            self.reasons[entry["verdict"], str(entry["reason"]), lies] += 1
            if entry["distance"] and entry["threshold"]:
                ratio = entry["distance"] / entry["threshold"]
                ratios["attacker_distance" if lies else "honest_distance"].append(ratio)
        for key, values in ratios.items():
            self.series[key].add(record["round"], *values)
