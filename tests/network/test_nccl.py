"""The path that NCCL takes, on a gloo world group."""

import os
import queue
import socket
import sys
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import peerfl
from peerfl.build import make_parameters
from peerfl.jobs import make_job
from peerfl.launch.control import Launch
from peerfl.launch.worker import live
from peerfl.learning.replica import Replica
from peerfl.network.addresses import Endpoint
from peerfl.network.heartbeat_ring import HeartbeatRing
from peerfl.network.nccl import Batched, ordered
from peerfl.node.training import TrainingNode
from peerfl.results.folder import NodeFolder, prepare
from peerfl.results.store import NodeStore
from peerfl.topology import Topology
from tests.support.harness import FORKS, outcome

ranks = st.integers(0, 7)


def completes(queues):
    """With no tags and no buffering, a transfer happens only when it is next at both ends."""
    while ready := [q[0] for q in queues if q and all(queues[end][:1] == q[:1] for end in q[0])]:
        for end in ready[0]:
            queues[end].pop(0)
    return not any(queues)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sets(st.tuples(ranks, ranks).filter(lambda pair: pair[0] != pair[1])))
def test_the_order_cannot_deadlock_on_any_graph(transfers):
    queues = [
        ordered(i, [b for a, b in transfers if a == i], [a for a, b in transfers if b == i])
        for i in range(8)
    ]
    assert sum(map(len, queues)) == 2 * len(transfers)
    assert completes(queues)


def test_sending_first_would_deadlock():
    assert not completes([[(0, 1), (1, 0)], [(1, 0), (0, 1)]])


def _node(config, rank, launch):
    os.environ.update(launch.environment(), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    replica, topology = Replica(make_job(config).model(rank), own_storage=True), Topology.of(config)
    endpoint = Endpoint(rank, None, [], config.out, b"", launch.rendezvous)
    transport = Batched(
        "gloo", endpoint, config, make_parameters(config, replica, topology), replica.vector.device
    )
    store = NodeStore(config, NodeFolder(config.out, rank))
    live(
        TrainingNode(config, rank, replica, make_job(config).shards([rank])[0], topology, store),
        transport,
    )


def test_batches_over_a_world_group_match_the_simulation(bench):
    options = {"nodes": 5, "rounds": 5, "topology": "er:0.4", "model": "mlp", "max_samples": 64}
    options |= {"attack": "gaussian", "byzantine": 0.2, "max_pulls": 2, "threads": 1}
    config = peerfl.Config(**options, out=bench.out)
    prepare(config, range(5))
    (temporary := bench.folder / "my temp #1").mkdir()
    for rank in range(5):
        arguments = (config, rank, Launch(temporary, os.getpid()))
        bench.nodes[rank] = FORKS.Process(target=_node, args=arguments)
        bench.nodes[rank].start()
    assert set(bench.finish().values()) == {0}
    simulated = peerfl.simulate(**options, out=bench.folder / "simulated")
    assert outcome(bench.out, 5) == outcome(simulated.out, 5)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["fails", "freezes", "finishes"])
def test_all_nodes_hear_which_one_was_lost(end):
    config, heard = peerfl.Config(nodes=4, timeout=1.5), queue.SimpleQueue()
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(4)]
    addresses = [listener.getsockname() for listener in listeners]
    places = [Endpoint(rank, listeners[rank], addresses, None, b"") for rank in range(4)]
    lines = [HeartbeatRing(config, p, lambda lost, p=p: heard.put((p.rank, lost))) for p in places]
    if end == "freezes":
        lines[1]._closed.set()  # its heartbeats stop, and its connection stays
    else:
        lines[1].close(orderly=end == "finishes")
    if end == "finishes":
        time.sleep(2 * config.timeout)
        assert heard.empty()
    else:
        assert sorted(heard.get(timeout=60) for _ in range(3)) == [(0, 1), (2, 1), (3, 1)]
    for each in lines:
        each.close(orderly=True)


def test_a_node_chooses_its_gpu_before_the_group_forms(monkeypatch):
    chosen = []

    def form(*arguments):
        raise LookupError(chosen)

    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch.distributed, "init_process_group", form)
    with pytest.raises(LookupError, match="index=3"):
        Batched(
            "nccl", Endpoint(0, None, [], None, b""), peerfl.Config(), None, torch.device("cuda:3")
        )


@pytest.mark.parametrize("failed", [False, True])
def test_a_peer_enters_no_barrier_at_exit_after_a_failure(monkeypatch, failed):
    peer, lingered = object.__new__(peerfl.Peer), []
    peer.close = lambda linger: lingered.append(linger)
    monkeypatch.setattr(sys, "last_value", ValueError(), raising=False)
    if not failed:
        monkeypatch.delattr(sys, "last_value")
    peer._close_at_exit()
    assert lingered == [not failed]
