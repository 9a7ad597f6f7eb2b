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
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import click
import psutil

from scripts.soak import Usage, conclude, process_of
from scripts.soak_network import HEALTHY, SEATS, SHARDED_SEATS, TIMEOUT, Mend, Network

ODDS = {"kill": 3, "freeze": 3, "cut": 3, "leave": 3, "replace": 1}
OUTAGE_EVERY = 50  # faults
SHORT, LONG = TIMEOUT / 2, 2 * TIMEOUT  # outages, in turn; a short one must cost nothing
RECOVERY = 4 * TIMEOUT  # for the healthy nodes to meet after a long one
PATIENCE = 24 * TIMEOUT  # for a round, and for a member to come back


class Outage(NamedTuple):
    first: int  # the rounds under way when it began and ended
    last: int
    ended: float


def is_present(record: dict[str, Any], rank: int) -> bool:
    return bool(record["neighbours"].get(str(rank), {}).get("verdict", "absent") != "absent")


class Soak:
    """A seat is struck again once its member exchanges again."""

    def __init__(self, network: Network, chance: random.Random) -> None:
        self.network, self._chance = network, chance
        self.fired, self.sharded = Counter[str](), 0
        self.usage: dict[int, list[Usage]] = defaultdict(list)
        self.rounds, self.longest_round, self.longest_return = 0, 0.0, 0.0
        self.outages: list[Outage] = []  # the long ones
        self.furthest_alone = 0  # in rounds, by which any member went on during an outage
        self.dead: set[int] = set()  # healthy nodes
        self._offset, self._moved, self._lengths = 0, time.monotonic(), cycle((LONG, SHORT))
        self._mending: dict[int, tuple[float, Mend]] = {}  # by seat
        # The round after which each must be seen again, and since when.
        self._due = dict.fromkeys(SEATS, (3, time.monotonic()))

    def run(self, faults: int) -> None:
        stopped = threading.Event()  # Ctrl-C ends it early, with the results so far
        signal.signal(signal.SIGINT, lambda *_: stopped.set())
        while self.fired.total() < faults or self._mending or self._due:
            self._pass_time()
            is_stuck = max(self.longest_round, self.longest_return) > PATIENCE
            if stopped.is_set() or self.dead or is_stuck:
                return
            for seat in set(SEATS) - self._mending.keys() - self._due.keys():
                if self.fired.total() < faults and self._chance.random() < 0.6:
                    is_due = self.fired.total() % OUTAGE_EVERY == OUTAGE_EVERY // 2
                    self._black_out() if is_due else self._strike(seat)

    def _strike(self, seat: int) -> None:
        (kind,) = self._chance.choices(list(ODDS), list(ODDS.values()))
        until = time.monotonic() + self._chance.triangular(0, 1.6, 0) * TIMEOUT
        self._mending[seat] = until, getattr(self.network, kind)(seat)
        self.fired[kind] += 1
        self.sharded += seat in SHARDED_SEATS

    def _black_out(self) -> None:
        click.echo(f"{time.strftime('%X')} {self.fired.total()} faults in {self.rounds} rounds")
        first, mend = min(self._progress(HEALTHY)), self.network.black_out()
        began = max(self._progress(everyone := [*HEALTHY, *self.network.ranks]))
        time.sleep(length := next(self._lengths))
        last = max(self._progress(HEALTHY))
        self.furthest_alone = max(self.furthest_alone, max(self._progress(everyone)) - began)
        mend()
        self.fired["outage"] += 1
        if length == LONG:
            self.outages.append(Outage(first, last, time.time()))

    def _progress(self, ranks: Iterable[int]) -> list[int]:
        return [self.network.node(rank).rounds_done() for rank in ranks]

    def _pass_time(self) -> None:
        """Follows the first healthy node's records, and mends the faults that are over."""
        time.sleep(self._chance.uniform(0.02, 0.2))  # so that faults fall in every phase
        for line in self.network.node(0).lines(self._offset):
            self._offset, self._moved = self._offset + len(line), time.monotonic()
            self._note(json.loads(line))
            self._measure()
        if self.rounds:
            self.dead |= {rank for rank in HEALTHY if not self.network.node(rank).running}
        now = time.monotonic()
        self.longest_round = max(self.longest_round, now - self._moved if self.rounds else 0)
        self.longest_return = max([self.longest_return, *(now - t for _, t in self._due.values())])
        for seat, (until, mend) in list(self._mending.items()):
            if until < now:
                mend()
                del self._mending[seat]
                self._due[seat] = self.network.node(0).rounds_done() + 1, now

    def _note(self, record: dict[str, Any]) -> None:
        self.rounds += 1
        for seat, (round, _) in list(self._due.items()):
            if self.rounds > round and is_present(record, self.network.ranks[seat]):
                del self._due[seat]

    def _measure(self) -> None:
        for rank in HEALTHY:
            with suppress(OSError, psutil.Error):
                each = process_of(self.network.node(rank))
                usage = each.num_threads(), each.num_fds(), each.memory_info().rss
                self.usage[rank].append(usage)


def check_exchanges(network: Network, outages: list[Outage]) -> dict[str, bool]:
    """Between the healthy nodes, which may lose some only from a long outage until they meet."""
    rounds = list(zip(*(network.node(rank).records() for rank in HEALTHY), strict=False))
    pairs = [(i, j) for i in HEALTHY for j in HEALTHY if i != j]
    lost = [sum(not is_present(records[i], j) for i, j in pairs) for records in rounds]
    excused, recovery = set[int](), 0.0
    for first, last, ended in outages:
        met = next((r for r in range(last, len(lost)) if not lost[r]), len(lost) - 1)
        excused |= set(range(first, met))
        when = datetime.fromisoformat(rounds[met][0]["chain"]["time"]).timestamp()
        recovery = max(recovery, when - ended)
    due = [round for round in range(len(rounds)) if round not in excused]
    failed = [round for round in due if lost[round]]
    return {
        f"the healthy nodes met within {recovery:.1f} s of {len(outages)} long outages, which "
        f"cost them {sum(lost[r] for r in excused)} exchanges": recovery <= RECOVERY,
        f"{len(pairs) * len(due)} others, with losses in rounds: {failed or 'none'}": not failed,
    }


@click.command()
@click.option("--faults", default=1000, show_default=True)
def main(faults: int) -> None:
    chance, folder = random.Random(0), Path(tempfile.mkdtemp(prefix="peerfl-soak-"))
    soak = Soak(network := Network(folder, 30 + faults // 5, chance), chance)
    click.echo(f"The runs are kept in {folder}")
    try:
        soak.run(faults)
        exchanges = check_exchanges(network, soak.outages)
    finally:
        network.close()
    crashes = sum("Traceback" in log.read_text() for log in folder.glob("*.log"))
    kinds = ", ".join(f"{kind} {count}" for kind, count in sorted(soak.fired.items()))
    longest, back, alone = soak.longest_round, soak.longest_return, soak.furthest_alone
    checks = {
        f"{kinds}; {soak.sharded} at sharded sites": soak.fired.total() == faults,
        f"{len(soak.dead)} healthy nodes died": not soak.dead,
        f"{crashes} logs hold a traceback": not crashes,
        f"{soak.rounds} rounds, the longest of {longest:.1f} s": longest <= PATIENCE / 2,
        f"every member was back within {back:.1f} s": back <= PATIENCE,
        f"none went on by over {alone} rounds in an outage": alone <= 2,  # those under way
    }
    conclude(checks | exchanges, soak.usage)


if __name__ == "__main__":
    main()
