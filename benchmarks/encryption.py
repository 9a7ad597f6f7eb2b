"""Encrypted links: their speed against the gRPC channel's, and the memory that they add."""

import multiprocessing
import socket
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import torch

from benchmarks.commands import free_addresses
from benchmarks.results import MB, Result, Row, Setup
from benchmarks.timing import median_seconds
from benchmarks.tls import PAPER_MODEL, RECEIVER, SENDER, rendezvous
from peerfl.config import Config
from peerfl.network.addresses import LOOPBACK, Address, Endpoint, listen
from peerfl.network.gloo.connector import GlooChannel
from peerfl.network.gloo.encrypted import EncryptedLink, chunk_size
from peerfl.network.gloo.handshake import OFF_HOST, Handshake, Hello
from peerfl.network.mesh import Mesh
from peerfl.network.parameters import Parameters
from peerfl.network.step import Step
from scripts.federation import Federation

_SPAWN = multiprocessing.get_context("spawn")


def measure(setup: Setup) -> Result:
    torch.set_num_threads(1)
    size, degree = setup.pick((PAPER_MODEL, 19), (100_000, 3))
    seconds = _race(size, degree, setup.pick(31, 3))
    growth = {how: _growth(size, degree, how == "encrypted") for how in ("plain", "encrypted")}
    model, ratio = 4 * size, seconds["grpc"] / seconds["encrypted"]
    rows = [
        Row(
            f"a {model / MB:.0f} MB model over an encrypted link on loopback",
            f"{model / seconds['encrypted'] / MB:.0f} MB/s: {ratio:.2f}× the gRPC channel's rate",
        ),
        Row(
            f"a node's peak memory with {degree} encrypted links, against plain ones",
            f"{(growth['encrypted'] - growth['plain']) / model:+.2f} model copies",
        ),
    ]
    return Result(rows, {"seconds": seconds, "bytes": model, "growth_bytes": growth})


class _Distant(Handshake):
    """Takes loopback for a network, so that no relay has to be timed with the link."""

    def _hello(self, connection: socket.socket, peer: int) -> Hello:
        return super()._hello(connection, peer)._replace(route=OFF_HOST)


def _places(count: int) -> list[Endpoint]:
    listeners = [listen(LOOPBACK, 0) for _ in range(count)]
    addresses: list[Address] = [each.getsockname() for each in listeners]
    return [
        Endpoint(rank, each, addresses, Path(), b"secret") for rank, each in enumerate(listeners)
    ]


def _link(endpoint: Endpoint, contacts: list[int], chunk: int, encrypted: bool = True) -> Mesh:
    channel = GlooChannel(endpoint, Parameters({}), contacts)
    kind = _Distant if encrypted else Handshake
    channel.handshake = kind(endpoint.rank, Parameters({}), endpoint.secret, chunk=chunk)
    mesh = Mesh(
        Config(nodes=len(endpoint.addresses), timeout=120), endpoint.rank, channel, contacts
    )
    mesh.rendezvous(0, contacts)
    assert [isinstance(mesh._met[j], EncryptedLink) for j in contacts] == [encrypted] * len(
        contacts
    )
    return mesh


def _carry(mesh: Mesh, model: torch.Tensor, to: list[int], pull: list[int]) -> None:
    step = Step("model", dict.fromkeys(to, model), pull, len(model), model.dtype, lambda *_: None)
    mesh.send_and_receive(step)
    assert (sorted(step.sent), sorted(step.received)) == (to, pull), "a link failed"


def _race(size: int, degree: int, turns: int) -> dict[str, float]:
    """One way between two processes, in the chunks that a node of this degree would use."""
    places, chunk, model = _places(2), chunk_size(4 * size, degree), torch.empty(size)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        federation = Federation(Path(folder))
        federation.add(free_addresses(1)[0])
        federation.add(None)
        inbox, orders = _SPAWN.Pipe(duplex=False)
        sender = _SPAWN.Process(target=_send, args=(federation, places[SENDER], size, chunk, inbox))
        sender.start()
        stack.callback(sender.kill)
        meshes = _both(federation, places[RECEIVER], chunk)
        for mesh in meshes.values():
            stack.callback(mesh.close, linger=False)

        def pull(name: str) -> None:
            orders.send(name)
            _carry(meshes[name], model, [], [SENDER])

        return median_seconds({name: partial(pull, name) for name in meshes}, turns)


def _both(federation: Federation, endpoint: Endpoint, chunk: int) -> dict[str, Mesh]:
    site = rendezvous(federation, endpoint.rank)
    return {"grpc": site, "encrypted": _link(endpoint, [1 - endpoint.rank], chunk)}


def _send(
    federation: Federation, endpoint: Endpoint, size: int, chunk: int, orders: Connection
) -> None:
    torch.set_num_threads(1)
    meshes, model = _both(federation, endpoint, chunk), torch.randn(size)
    while True:
        _carry(meshes[orders.recv()], model, [RECEIVER], [])


def _growth(size: int, degree: int, encrypted: bool) -> int:
    """Of a node in a process of its own, which swaps models with threads of this one."""
    hub, *others = _places(degree + 1)
    model, chunk = torch.randn(size), chunk_size(4 * size, degree)
    with ProcessPoolExecutor(1, _SPAWN) as process, ThreadPoolExecutor(degree) as threads:
        growth = process.submit(_hub, hub, size, chunk, encrypted)
        swap = partial(_swap, contacts=[0], model=model, chunk=chunk, encrypted=encrypted)
        list(threads.map(swap, others))
        return growth.result()


def _hub(endpoint: Endpoint, size: int, chunk: int, encrypted: bool) -> int:
    model = torch.randn(size)
    before = psutil.Process().memory_info().rss
    _swap(endpoint, list(range(1, len(endpoint.addresses))), model, chunk, encrypted)
    # Not `getrusage`, whose peak starts at the parent's.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return 1024 * int(peak) - before


def _swap(
    endpoint: Endpoint, contacts: list[int], model: torch.Tensor, chunk: int, encrypted: bool
) -> None:
    mesh = _link(endpoint, contacts, chunk, encrypted)
    for _ in range(3):
        _carry(mesh, model, contacts, contacts)
    mesh.leave(0)
    mesh.close(linger=True)
