"""Kills, freezes, cuts off, stops, revokes and adds members at random, beside three healthy ones.

python -m scripts.soak_sites [--faults 1000]
"""

import json
import multiprocessing
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import click
import psutil
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.commands import free_addresses
from peerfl.config.settings import flag
from peerfl.results.folder import NodeFolder
from scripts.federation import Federation
from scripts.relay import LOOPBACK, Relay
from scripts.soak import Usage, conclude, process_of

HEALTHY, SEATS = range(3), 8
TIMEOUT, PACE = 5.0, 0.1
KINDS = {"kills": 3, "freezes": 3, "cuts": 3, "leaves": 3, "joins": 1}  # and their odds
FORKS = multiprocessing.get_context("forkserver")  # a start costs no import of torch
FORKS.set_forkserver_preload(["peerfl.launch.worker", "peerfl.network.sites", "peerfl.cli.display"])


def model() -> nn.Module:
    """It takes several chunks, so that faults fall in mid-message."""
    module = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 2))
    module.register_forward_hook(lambda module, *_: time.sleep(PACE * module.training))
    return module


def data(rank: int, nodes: int) -> tuple[TensorDataset, TensorDataset]:
    inputs = torch.randn(64, 64, generator=torch.Generator().manual_seed(rank))
    targets = (inputs[:, 0] > 0).long()
    return TensorDataset(inputs[:32], targets[:32]), TensorDataset(inputs[32:], targets[32:])


def _node(options: dict[str, object], log: Path) -> None:
    from peerfl.cli import main

    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(["node", *(flag(k) if v is True else f"{flag(k)}={v}" for k, v in options.items())])


class Network:
    """Each seat holds one member that suffers. Its neighbours are the healthy nodes.

    It dials the first two through relays. The third has no address, and dials every other seat.
    """

    def __init__(self, folder: Path, room: int) -> None:
        self.folder, self.federation = folder, Federation(folder)
        edges = (f"{i} {j}\n" for i in HEALTHY for j in range(i + 1, room))
        (folder / "graph.txt").write_text("".join(edges))
        addresses = free_addresses(len(HEALTHY) + SEATS)
        ports = [int(address.rpartition(":")[2]) for address in addresses]
        self.relays = [[Relay(ports[rank]) for rank in HEALTHY[:2]] for _ in range(SEATS)]
        self.addresses = [a if seat % 2 else None for seat, a in enumerate(addresses[-SEATS:])]
        for address in (*addresses[:2], None, *self.addresses):
            self.federation.add(address)
        self.ranks = [len(HEALTHY) + seat for seat in range(SEATS)]
        self.processes: dict[int, BaseProcess] = {}
        self.publish()
        for rank in (*HEALTHY, *self.ranks):
            self.start(rank)

    def publish(self) -> None:
        rows = self.federation.rows
        self.federation.save()
        for seat, relays in enumerate(self.relays):
            relayed = [rows[j] | {"address": f"{LOOPBACK}:{relays[j].port}"} for j in range(2)]
            self.federation.save(relayed + rows[2:], f"seat-{seat}.yaml")

    def node(self, rank: int) -> NodeFolder:
        return NodeFolder(self.folder / f"site-{rank}", rank)

    def start(self, rank: int) -> None:
        out = self.node(rank).path.parent
        options = self.federation.options(rank) | {"out": out, "threads": 1, "rounds": 10**6}
        options |= {"model": f"{__file__}:model", "dataset": f"{__file__}:data"}
        options |= {"rule": "sketchguard"}
        options |= {"timeout": TIMEOUT, "max_wait": 60, "restarts": 10**6 * (rank in self.ranks)}
        options |= {"topology": self.folder / "graph.txt", "min_rate": 10, "eval_every": 10**6}
        if rank in self.ranks:
            options["members"] = self.folder / f"seat-{self.ranks.index(rank)}.yaml"
        if (out / "config.yaml").exists():
            options["resume"] = True
        self.processes[rank] = FORKS.Process(target=_node, args=(options, out.with_suffix(".log")))
        self.processes[rank].start()

    def strike(self, kind: str, seat: int, long: float) -> Callable[[], bool]:
        """Returns what to call until it says that the fault is over."""
        rank, relays = self.ranks[seat], self.relays[seat]
        worker, process = process_of(self.node(rank)), self.processes[rank]
        until = time.monotonic() + long * (kind != "kills")
        if kind == "kills":
            worker.kill()
        elif kind == "freezes":
            worker.suspend()
        elif kind == "cuts":
            for relay in relays:
                relay.open = False
                relay.cut()
        elif kind == "leaves":
            process.terminate()
        else:  # a newcomer takes the seat of a member that is revoked
            self.federation.rows[rank]["revoked"] = True
            self.ranks[seat] = self.federation.add(self.addresses[seat], save=False)
            self.publish()

        def heal() -> bool:
            if time.monotonic() < until:
                return False
            if kind in ("leaves", "joins"):
                process.terminate()
                process.join()
                self.start(self.ranks[seat])
            elif kind == "freezes":
                worker.resume()
            for relay in relays:
                relay.open = True
            return True

        return heal


def disturb(network: Network, faults: int) -> tuple[Counter[str], dict[int, list[Usage]], float]:
    """A seat is struck again once its member exchanges again. Returns the longest round, too."""
    chance, fired = random.Random(0), Counter[str]()
    usage: dict[int, list[Usage]] = defaultdict(list)
    healing: dict[int, Callable[[], bool]] = {}
    due = dict.fromkeys(range(SEATS), 3)  # the round in which each seat must be seen again
    records, offset, moved, longest = 0, 0, time.monotonic(), 0.0
    stopped = threading.Event()  # Ctrl-C ends it early, with the results so far
    signal.signal(signal.SIGINT, lambda *_: stopped.set())
    while (fired.total() < faults or healing or due) and longest < 100 * TIMEOUT:
        time.sleep(chance.uniform(0.02, 0.2))  # so that faults fall in every phase
        faults = fired.total() if stopped.is_set() else faults
        longest = max(longest, time.monotonic() - moved) if records else 0.0
        for line in network.node(0).lines(offset):
            record, offset, moved = json.loads(line), offset + len(line), time.monotonic()
            records, seen = records + 1, record["neighbours"]
            for seat in [seat for seat in due if records > due[seat]]:
                if seen.get(str(network.ranks[seat]), {}).get("verdict", "absent") != "absent":
                    del due[seat]
            for rank in HEALTHY:
                each = process_of(network.node(rank))
                usage[each.pid].append((each.num_threads(), each.num_fds(), each.memory_info().rss))
        for seat in [seat for seat in healing if healing[seat]()]:
            del healing[seat]
            due[seat] = records + 1
        for seat in set(range(SEATS)) - healing.keys() - due.keys():
            if fired.total() < faults and chance.random() < 0.6:
                (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
                healing[seat] = network.strike(kind, seat, chance.triangular(0, 1.6, 0) * TIMEOUT)
                fired[kind] += 1
                if fired.total() % 50 == 0:
                    click.echo(f"{time.strftime('%X')} {fired.total()} faults in {records} rounds")
    return fired, usage, longest


@click.command()
@click.option("--faults", default=1000, show_default=True)
def main(faults: int) -> None:
    network = Network(Path(tempfile.mkdtemp(prefix="peerfl-soak-")), room=30 + faults // 5)
    click.echo(f"The runs are kept in {network.folder}")
    try:
        fired, usage, longest = disturb(network, faults)
        records = {rank: list(network.node(rank).records()) for rank in HEALTHY}
    finally:
        for process in network.processes.values():
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children() if process.is_alive() else ():
                    child.resume()
            process.terminate()
    others = len(HEALTHY) - 1
    verdicts = Counter(
        record["neighbours"][str(j)]["verdict"] != "absent"
        for rank in HEALTHY
        for record in records[rank]
        for j in HEALTHY
        if j != rank and not record["skipped"]
    )
    expected = others * sum(map(len, records.values()))
    crashes = sum("Traceback" in log.read_text() for log in network.folder.glob("*.log"))
    checks = {
        ", ".join(f"{fired[kind]} {kind}" for kind in KINDS): fired.total() == faults,
        f"{len(usage)} processes served the healthy ranks": len(usage) == len(HEALTHY),
        f"{crashes} logs hold a traceback": not crashes,
        f"{len(records[0])} rounds, the longest of {longest:.1f} s": longest < 60,
        f"{verdicts[True]} of {expected} exchanges between healthy nodes": (
            verdicts[True] == expected
        ),
    }
    conclude(checks, usage)


if __name__ == "__main__":
    main()
