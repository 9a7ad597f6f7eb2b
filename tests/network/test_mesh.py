"""The mesh and its parts, in one process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch

from peerfl.config import Config
from peerfl.network.addresses import LOOPBACK, Endpoint, listen
from peerfl.network.buffers import LARGE_BYTES, Buffers
from peerfl.network.gloo.connector import GlooChannel
from peerfl.network.mesh import Mesh
from peerfl.network.parameters import Parameters
from peerfl.network.threads import Threads
from peerfl.protocol.exchange import Step


def test_no_thread_is_missed_when_two_are_spawned_at_once(monkeypatch):
    """Each spawner pauses while it looks through the list, until the other does so too."""
    threads, release, both = Threads(), threading.Event(), threading.Barrier(2)
    threads.spawn(release.wait)

    def is_alive(thread):
        with suppress(threading.BrokenBarrierError):
            both.wait(0.05)
        return True

    with monkeypatch.context() as patch, ThreadPoolExecutor() as pool:
        patch.setattr(threading.Thread, "is_alive", is_alive)
        list(pool.map(threads.spawn, [release.wait] * 2))
    joined = []
    monkeypatch.setattr(threading.Thread, "join", lambda thread: joined.append(thread))
    threads.join()
    release.set()
    assert len(set(joined)) == 3


def test_a_large_message_gets_one_buffer_which_is_not_kept():
    buffers = Buffers()
    (first,) = buffers.lend("model", LARGE_BYTES + 1, 5)
    assert buffers.lend("model", LARGE_BYTES + 1, 5)[0] is not first


def test_small_buffers_are_reused_and_grow_with_the_message():
    buffers = Buffers()
    first = buffers.lend("model", 100, 2)
    assert [id(each) for each in buffers.lend("model", 90, 2)] == [id(each) for each in first]
    assert [len(each) for each in buffers.lend("model", 200, 3)] == [200] * 3


@pytest.fixture
def pair():
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        listeners = [stack.enter_context(listen(LOOPBACK, 0)) for _ in range(2)]
        addresses, meshes = [each.getsockname() for each in listeners], []
        for rank in range(2):
            endpoint = Endpoint(rank, listeners[rank], addresses, Path(), b"")
            channel = GlooChannel(endpoint, Parameters({}), [1 - rank])
            meshes.append(Mesh(Config(nodes=2), rank, channel, [1 - rank]))
            stack.callback(meshes[-1].close, linger=False)
        list(pool.map(lambda mesh: mesh.rendezvous(0, [1 - mesh.rank]), meshes))
        yield meshes


@pytest.mark.parametrize(("sent", "expected"), [(50, [list(range(50))]), (30, [])])
def test_bytes_cross_gloo_and_a_short_message_is_not_delivered(pair, sent, expected):
    got = []
    out = Step("model", {1: torch.arange(sent, dtype=torch.uint8)}, [], 50, torch.uint8, None)
    into = Step("model", {}, [0], 50, torch.uint8, lambda _, message: got.append(message.tolist()))
    with ThreadPoolExecutor() as pool:
        list(pool.map(Mesh.send_and_receive, pair, [out, into]))
    assert got == expected


def test_gloo_gets_host_buffers_whatever_the_default_device(pair):
    got = []
    out = Step("model", {1: torch.ones(20)}, [], 20, torch.float32, None)
    into = Step("model", {}, [0], 20, torch.float32, lambda _, message: got.append(message.sum()))

    def send_and_receive(mesh, step):
        with torch.device("meta"):  # stands in for a GPU
            mesh.send_and_receive(step)

    with ThreadPoolExecutor() as pool:
        list(pool.map(send_and_receive, pair, [out, into]))
    assert got == [20]
