"""Starts the further processes of a node under `--processes`. No torch is imported here.

On one host, the node's supervisor forks them. Under a torchrun that spans hosts, each has a
supervisor of its own, which starts it anew whenever the first process starts.
"""

import logging
import math
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from peerfl.config import Config
from peerfl.errors import PeerflError, describe_bug
from peerfl.launch import joining
from peerfl.launch.directory import swap_entries
from peerfl.network.addresses import Endpoint
from peerfl.support.environment import local_nodes

log = logging.getLogger("peerfl")
_FORK = multiprocessing.get_context("fork")
InAChild = Callable[..., Any]


class Seat(NamedTuple):
    """A process's place in its node, and among all the processes of its host."""

    index: int  # type: ignore[assignment]
    on_host: int
    local_rank: int
    meeting: str | None = None  # a file's path, or a prefix in torchrun's store

    def store(self, processes: int) -> Any:
        import torch.distributed as dist

        if not str(self.meeting).startswith("/"):
            return dist.PrefixStore(f"peerfl/{self.meeting}", joining.torchrun_store())
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = socket.if_indextoname(1)  # loopback
        return dist.FileStore(str(self.meeting), processes)


@contextmanager
def seated(config: Config, endpoint: Endpoint, in_a_child: InAChild) -> Iterator[Seat]:
    """For one start of a node: its first process's seat, while the others run."""
    nodes, local_rank = joining.share_of_host(config, endpoint)
    count = config.processes
    if joining.spans_torchrun(config):
        start = [os.urandom(8).hex(), config.model_dump(mode="json"), endpoint.rank]
        in_a_child(_swap, start)
        yield Seat(0, nodes, local_rank, str(start[0]))
        return
    seat = Seat(0, nodes * count, local_rank * count)
    if count == 1 or endpoint.rank in config.attackers:  # an attack may need the gradient
        yield seat
        return
    with tempfile.TemporaryDirectory(prefix="peerfl-") as folder, ExitStack() as running:
        seat = seat._replace(meeting=str(Path(folder, "store").absolute()))
        for index in range(1, count):
            own = seat._replace(index=index, local_rank=seat.local_rank + index)
            running.enter_context(_running(config, endpoint.rank, own, endpoint.listener))
        yield seat


def dismiss(config: Config, in_a_child: InAChild) -> None:
    """Tells the supervisors on other hosts that the node will not start again."""
    if joining.spans_torchrun(config):
        in_a_child(_swap, None)


def follow(in_a_child: InAChild) -> None:
    """The supervisor of any process but the first, under a torchrun that is one site."""
    start = in_a_child(_swap, None)
    while start:
        meeting, settings, rank = start
        seat = Seat(int(os.environ["RANK"]), local_nodes(), int(os.environ["LOCAL_RANK"]), meeting)
        with _running(Config.model_validate(settings), rank, seat):
            start = in_a_child(_swap, None)


def _swap(entry: Any) -> Any:
    """The first process's entry. The others wait for its next one."""
    index, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return swap_entries(joining.torchrun_store(), index, count, entry, math.inf)[0]


@contextmanager
def _running(config: Config, rank: int, seat: Seat, listener: Any = None) -> Iterator[None]:
    process = _FORK.Process(target=_work, args=(config, rank, seat, listener))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def _work(config: Config, rank: int, seat: Seat, listener: socket.socket | None) -> None:
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the supervisor decides
    if listener:
        listener.close()
    threading.Thread(target=die_with_parent, daemon=True).start()
    try:
        from peerfl.launch.worker import assist

        assist(config, rank, seat)
    except Exception as error:
        failure = error if isinstance(error, PeerflError) else describe_bug()
        log.error(f"node {rank}, process {seat.index}: {failure}")
    os._exit(0)


def die_with_parent(first: Callable[[], object] = lambda: None) -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        first()
        os._exit(1)
