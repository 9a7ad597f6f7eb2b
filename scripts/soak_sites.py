"""Kills, freezes, cuts off, stops, revokes and adds members at random, beside three healthy ones.

Two of the members are sharded, and now and then all links fail at once.

python -m scripts.soak_sites [--faults 1000]
"""

import json
import random
import signal
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from scripts.soak import Usage, conclude, process_of
from scripts.soak_network import HEALTHY, SEATS, SHARDED_SEATS, TIMEOUT, Mend, Network

ODDS = {"kill": 3, "freeze": 3, "cut": 3, "leave": 3, "replace": 1}
OUTAGE_EVERY = 50  # faults
PATIENCE = 12 * TIMEOUT  # for a round, and for the healthy nodes to meet after an outage


def is_present(record: dict[str, Any], rank: int) -> bool:
    return bool(record["neighbours"].get(str(rank), {}).get("verdict", "absent") != "absent")


class Soak:
    """A seat is struck again once its member exchanges again."""

    def __init__(self, network: Network, chance: random.Random) -> None:
        self.network, self._chance = network, chance
        self.fired, self.sharded = Counter[str](), 0
        self.usage: dict[int, list[Usage]] = defaultdict(list)
        self.rounds, self.longest_round, self.longest_recovery = 0, 0.0, 0.0
        self.outages: set[int] = set()  # rounds, until the healthy nodes met again
        self._offset, self._moved = 0, time.monotonic()
        self._mending: dict[int, tuple[float, Mend]] = {}  # by seat
        self._due = dict.fromkeys(SEATS, 3)  # the round after which each must be seen again

    def run(self, faults: int) -> None:
        stopped = threading.Event()  # Ctrl-C ends it early, with the results so far
        signal.signal(signal.SIGINT, lambda *_: stopped.set())
        while self.fired.total() < faults or self._mending or self._due:
            self._pass_time()
            if stopped.is_set() or self.longest_round > PATIENCE:
                return
            for seat in set(SEATS) - self._mending.keys() - self._due.keys():
                if self.fired.total() < faults and self._chance.random() < 0.6:
                    self._strike(seat)
                    if (self.fired.total() + 1) % OUTAGE_EVERY == 0 and self.fired.total() < faults:
                        self._black_out()

    def _strike(self, seat: int) -> None:
        (kind,) = self._chance.choices(list(ODDS), list(ODDS.values()))
        until = time.monotonic() + self._chance.triangular(0, 1.6, 0) * TIMEOUT
        self._mending[seat] = until, getattr(self.network, kind)(seat)
        self.fired[kind] += 1
        self.sharded += seat in SHARDED_SEATS

    def _black_out(self) -> None:
        first, mend = min(self._progress()), self.network.black_out()
        until = time.monotonic() + self._chance.uniform(0.5, 2) * TIMEOUT
        self.fired["outage"] += 1
        while time.monotonic() < until:
            self._pass_time()
        mend()
        furthest, met = max(self._progress()), False
        while not met and self.longest_recovery <= PATIENCE:
            met = any(
                record["round"] > furthest and all(is_present(record, j) for j in HEALTHY[1:])
                for record in self._pass_time()
            )
            self.longest_recovery = max(self.longest_recovery, time.monotonic() - until)
        self.outages |= set(range(first, self.rounds))
        click.echo(f"{time.strftime('%X')} {self.fired.total()} faults in {self.rounds} rounds")

    def _progress(self) -> list[int]:
        return [self.network.node(rank).rounds_done() for rank in HEALTHY]

    def _pass_time(self) -> list[dict[str, Any]]:
        """Mends the faults that are over. Returns the first healthy node's new records."""
        time.sleep(self._chance.uniform(0.02, 0.2))  # so that faults fall in every phase
        if self.rounds:
            self.longest_round = max(self.longest_round, time.monotonic() - self._moved)
        records = list(self._new_records())
        for seat, (until, mend) in list(self._mending.items()):
            if until < time.monotonic():
                mend()
                del self._mending[seat]
                self._due[seat] = self.network.node(0).rounds_done() + 1
        return records

    def _new_records(self) -> Iterator[dict[str, Any]]:
        for line in self.network.node(0).lines(self._offset):
            self._offset, self._moved = self._offset + len(line), time.monotonic()
            record, self.rounds = json.loads(line), self.rounds + 1
            for seat, round in list(self._due.items()):
                if self.rounds > round and is_present(record, self.network.ranks[seat]):
                    del self._due[seat]
            for each in (process_of(self.network.node(rank)) for rank in HEALTHY):
                usage = each.num_threads(), each.num_fds(), each.memory_info().rss
                self.usage[each.pid].append(usage)
            yield record


@click.command()
@click.option("--faults", default=1000, show_default=True)
def main(faults: int) -> None:
    chance, folder = random.Random(0), Path(tempfile.mkdtemp(prefix="peerfl-soak-"))
    soak = Soak(network := Network(folder, 30 + faults // 5, chance), chance)
    click.echo(f"The runs are kept in {folder}")
    try:
        soak.run(faults)
        exchanges = [
            (record["round"], is_present(record, j))
            for rank in HEALTHY
            for record in network.node(rank).records()
            for j in HEALTHY
            if j != rank and record["round"] not in soak.outages
        ]
    finally:
        network.close()
    lost = [round for round, happened in exchanges if not happened]
    crashes = sum("Traceback" in log.read_text() for log in folder.glob("*.log"))
    kinds = ", ".join(f"{kind} {count}" for kind, count in sorted(soak.fired.items()))
    checks = {
        f"{kinds}; {soak.sharded} at sharded sites": soak.fired.total() == faults,
        f"{len(soak.usage)} processes served the healthy ranks": len(soak.usage) == len(HEALTHY),
        f"{crashes} logs hold a traceback": not crashes,
        f"{soak.rounds} rounds, the longest of {soak.longest_round:.1f} s": (
            soak.longest_round <= PATIENCE
        ),
        f"the healthy nodes met at most {soak.longest_recovery:.1f} s after an outage": (
            soak.longest_recovery <= PATIENCE
        ),
        f"{len(lost)} of their {len(exchanges)} other exchanges lost {sorted({*lost})}": not lost,
    }
    conclude(checks, soak.usage)


if __name__ == "__main__":
    main()
