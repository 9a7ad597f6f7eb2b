"""The members that `soak_sites.py` runs, and the faults that befall them."""

import multiprocessing
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.commands import free_addresses
from peerfl.config.settings import flag
from peerfl.results.folder import NodeFolder
from scripts.federation import Federation
from scripts.relay import LOOPBACK, Relay
from scripts.soak import process_of

HEALTHY, SEATS, SHARDED_SEATS = range(3), range(8), range(2)
TIMEOUT, PACE = 5.0, 0.1
FORKS = multiprocessing.get_context("forkserver")  # a start costs no import of torch
FORKS.set_forkserver_preload(
    ["peerfl.launch.worker", "peerfl.launch.site", "peerfl.network.sites", "peerfl.cli.display"]
)
Mend = Callable[[], object]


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

    Every link passes a relay, and a seat has two of its own, to the first two healthy nodes. The
    third has no address, and dials every other seat.
    """

    def __init__(self, folder: Path, room: int, chance: random.Random) -> None:
        self.folder, self.federation, self._chance = folder, Federation(folder), chance
        edges = (f"{i} {j}\n" for i in HEALTHY for j in range(i + 1, room))
        (folder / "graph.txt").write_text("".join(edges))
        ports = [int(each.rpartition(":")[2]) for each in free_addresses(2 + len(SEATS))]
        doors = [Relay(port) for port in ports]
        self._own_relays = [[Relay(port) for port in ports[:2]] for _ in SEATS]
        self._relays = [*doors, *(relay for pair in self._own_relays for relay in pair)]
        self._doors: dict[int, Relay | None] = {}  # by rank
        self._processes: dict[int, BaseProcess] = {}
        for door in (*doors[:2], None):
            self._enrol(door)
        self.ranks = [self._enrol(doors[2 + seat] if seat % 2 else None) for seat in SEATS]
        self._publish()
        for rank in (*HEALTHY, *self.ranks):
            self._start(rank)

    def node(self, rank: int) -> NodeFolder:
        return NodeFolder(self.folder / f"site-{rank}", rank)

    def close(self) -> None:
        for process in self._processes.values():
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children() if process.is_alive() else ():
                    child.resume()
            process.terminate()

    def kill(self, seat: int) -> Mend:
        self._worker(seat).kill()
        return lambda: None  # --restarts does it

    def freeze(self, seat: int) -> Mend:
        (worker := self._worker(seat)).suspend()
        # A site of several processes ends one that stays frozen.
        return lambda: worker.resume() if worker.is_running() else None

    def cut(self, seat: int) -> Mend:
        """Resets its links to the first two healthy nodes, and drops its calls to them."""
        for relay in self._own_relays[seat]:
            relay.open = False
            relay.cut()

        def mend() -> None:
            for relay in self._own_relays[seat]:
                relay.open = True

        return mend

    def leave(self, seat: int) -> Mend:
        (process := self._processes[self.ranks[seat]]).terminate()
        return lambda: self._succeed(process, seat)

    def replace(self, seat: int) -> Mend:
        """A newcomer takes the seat of a member that is revoked."""
        rank = self.ranks[seat]
        self.federation.rows[rank]["revoked"] = True
        self.ranks[seat] = self._enrol(self._doors[rank])
        self._publish()
        return lambda: self._succeed(self._processes[rank], seat)

    def black_out(self) -> Mend:
        """No link carries anything, not even those between the healthy nodes."""
        for relay in self._relays:
            relay.flowing.clear()

        def mend() -> None:
            for relay in self._relays:
                relay.flowing.set()

        return mend

    def _worker(self, seat: int) -> psutil.Process:
        """Any of the processes that train."""
        return self._chance.choice(process_of(self.node(self.ranks[seat])).parent().children())  # type: ignore[union-attr]

    def _succeed(self, process: BaseProcess, seat: int) -> None:
        process.terminate()
        process.join()
        self._start(self.ranks[seat])

    def _enrol(self, door: Relay | None) -> int:
        rank = self.federation.add(f"{LOOPBACK}:{door.port}" if door else None, save=False)
        self._doors[rank] = door
        return rank

    def _publish(self) -> None:
        rows = self.federation.rows
        self.federation.save()
        for seat, relays in enumerate(self._own_relays):
            relayed = [rows[j] | {"address": f"{LOOPBACK}:{relays[j].port}"} for j in range(2)]
            self.federation.save(relayed + rows[2:], f"seat-{seat}.yaml")

    def _start(self, rank: int) -> None:
        out = self.node(rank).path.parent
        options = self.federation.options(rank) | {"out": out, "threads": 1, "rounds": 10**6}
        options |= {"model": f"{__file__}:model", "dataset": f"{__file__}:data"}
        options |= {"timeout": TIMEOUT, "max_wait": 60, "min_rate": 10, "eval_every": 10**6}
        options |= {"topology": self.folder / "graph.txt"}
        if door := self._doors[rank]:
            options["listen"] = f"{LOOPBACK}:{door.target}"
        if rank in self.ranks:
            seat = self.ranks.index(rank)
            options |= {"members": self.folder / f"seat-{seat}.yaml", "restarts": 10**6}
            options |= {"processes": 2, "shard": True} if seat in SHARDED_SEATS else {}
        if (out / "config.yaml").exists():
            options["resume"] = True
        self._processes[rank] = FORKS.Process(target=_node, args=(options, out.with_suffix(".log")))
        self._processes[rank].start()
