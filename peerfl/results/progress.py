"""Follows the records of a run under way, and sums up each round as it ends."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from peerfl.config import Config
from peerfl.results.folder import NodeFolder, Tail
from peerfl.results.record import Record, entries
from peerfl.results.totals import Totals, mean, mean_metrics


@dataclass(frozen=True)
class RoundNews:
    """A round's figures, over the honest nodes."""

    done: int
    accuracy: float | None
    loss: float | None
    accepted: int
    rejected: int
    saved: float | None  # fraction of the bytes of a full exchange, so far
    missing: list[int]
    metrics: dict[str, float | None]


def describe_plan(config: Config) -> str:
    settling = f" and {config.settling_rounds} to settle" if config.settling_rounds else ""
    return f"{config.rounds} rounds{settling}"


def describe_round(config: Config, done: int) -> str:
    """Such as "round 3/10", or "settling 1/4"."""
    if done <= config.rounds or not config.settling_rounds:
        return f"round {done}/{config.rounds}"
    return f"settling {done - config.rounds}/{config.settling_rounds}"


class Follower:
    def __init__(self, config: Config, out: Path) -> None:
        self._attackers = config.attackers
        self._tails = {each.rank: Tail(each, each.rounds_done()) for each in NodeFolder.all_in(out)}
        self.done = min(tail.done for tail in self._tails.values())
        self._pending: defaultdict[int, dict[int, Record]] = defaultdict(dict)
        self._missing: set[int] = set()
        self._so_far = Totals()

    def news(self, ended: bool = False) -> Iterator[RoundNews]:
        for rank, tail in self._tails.items():
            for record in tail.follow():
                if record["round"] >= self.done:
                    self._pending[record["round"]][rank] = record
        while self._pending:
            round = min(self._pending)
            records = self._pending[round]
            awaited = {rank for rank, tail in self._tails.items() if tail.done <= round}
            absent = {
                j
                for record in records.values()
                for j, entry in entries(record).items()
                if entry["verdict"] == "absent"
            }
            failed = {rank for rank, tail in self._tails.items() if tail.folder.error.exists()}
            if not ended and awaited - absent - failed - self._missing:
                return
            del self._pending[round]
            self.done, self._missing = round + 1, awaited
            yield self._sum_up([r for j, r in records.items() if j not in self._attackers])

    def _sum_up(self, honest: list[Record]) -> RoundNews:
        for record in honest:
            self._so_far.add(record)
        verdicts, traffic = Totals(honest).verdicts, self._so_far.bytes
        return RoundNews(
            self.done,
            mean(record["accuracy"] for record in honest),
            mean(record["loss"] for record in honest),
            verdicts["accepted"],
            verdicts["rejected"],
            1 - traffic["received"] / traffic["full"] if traffic["full"] else None,
            sorted(self._missing),
            mean_metrics(honest),
        )
