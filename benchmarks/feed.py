"""Generated neighbours in a second process, which plays them in turn over one real link."""

import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.neighbours import Neighbours, paper_model
from peerfl.config import Config
from peerfl.network.addresses import LOOPBACK, Address, Endpoint, listen
from peerfl.network.gloo.connector import GlooChannel
from peerfl.network.mesh import Mesh
from peerfl.network.parameters import Parameters
from peerfl.network.step import Step

NODE, FEEDER = 0, 1
RAW = "raw"


@dataclass
class Feed:
    mesh: Mesh
    raw: socket.socket  # a plain TCP connection to the same process
    orders: Connection

    def send_and_receive(self, model: str, step: Step) -> None:
        """Receives what the step expects, and sends nothing."""
        self.orders.send((model, step.name, step.incoming))
        ranks = iter(step.incoming)

        def deliver(_: int, message: Tensor) -> None:
            step.deliver(next(ranks), message)

        incoming = [FEEDER] * len(step.incoming)
        self.mesh.send_and_receive(replace(step, outgoing={}, incoming=incoming, deliver=deliver))
        assert next(ranks, None) is None, "the link failed"

    def pull_raw(self, model: str, rank: int, buffer: Tensor) -> None:
        self.orders.send((model, RAW, [rank]))
        received = self.raw.recv_into(buffer.numpy().data, buffer.nbytes, socket.MSG_WAITALL)
        assert received == buffer.nbytes, "the socket failed"


@contextmanager
def open_feed() -> Iterator[Feed]:
    with listen(LOOPBACK, 0) as server:
        far_end = socket.create_connection(server.getsockname())
        near_end, _ = server.accept()
    listeners = [listen(LOOPBACK, 0), listen(LOOPBACK, 0)]
    addresses = [listener.getsockname() for listener in listeners]
    context = multiprocessing.get_context("spawn")
    inbox, orders = context.Pipe(duplex=False)
    feeder = context.Process(target=_serve, args=(listeners[FEEDER], addresses, far_end, inbox))
    feeder.start()
    for theirs in (listeners[FEEDER], far_end, inbox):
        theirs.close()
    mesh = _connect(NODE, listeners[NODE], addresses)
    try:
        yield Feed(mesh, near_end, orders)
    finally:
        mesh.close(linger=False)
        feeder.kill()
        feeder.join()
        near_end.close()


def _connect(rank: int, listener: socket.socket, addresses: list[Address]) -> Mesh:
    endpoint, other = Endpoint(rank, listener, addresses, Path(), secret=b""), [1 - rank]
    mesh = Mesh(
        Config(nodes=2, timeout=120), rank, GlooChannel(endpoint, Parameters({}), other), other
    )
    mesh.rendezvous(0, other)
    return mesh


@lru_cache(maxsize=1)
def _neighbours(model: str) -> Neighbours:
    return Neighbours(paper_model(model).vector)


def _serve(
    listener: socket.socket, addresses: list[Address], raw: socket.socket, orders: Connection
) -> None:
    torch.set_num_threads(1)
    mesh = _connect(FEEDER, listener, addresses)
    while True:
        model, step, ranks = orders.recv()
        for rank in ranks:
            if step == RAW:
                raw.sendall(_neighbours(model).message("model", rank).numpy().data)
            else:
                sent = _neighbours(model).message(step, rank)
                mesh.send_and_receive(
                    Step(step, {NODE: sent}, [], len(sent), sent.dtype, lambda *_: None)
                )
