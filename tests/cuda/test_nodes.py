"""Real processes with their models on a GPU."""

from unittest import mock

import pytest
import torch

import peerfl
from tests.cuda.device import gpu, real_only
from tests.support.harness import FORKS, PEERFL, flags, records, summary, until
from tests.support.sites import Members
from tests.test_peer import together

JOB = {"dataset": "demo", "model": "mlp", "max_samples": 200, "rounds": 3, "rule": "sketchguard"}


def _on_gpu(target, *args):
    with gpu():
        target(*args)


def with_gpus():
    """Within this, the nodes that a bench starts have a GPU."""
    process = FORKS.Process
    return mock.patch.object(
        FORKS, "Process", lambda target, args: process(target=_on_gpu, args=(target, *args))
    )


@real_only
@pytest.mark.parametrize(("backend", "nodes"), [("gloo", 2), ("nccl", 1), ("nccl", 2)])
def test_nodes_train_under_torchrun(bench, backend, nodes):
    if backend == "nccl" and nodes > torch.cuda.device_count():
        pytest.skip(f"needs {nodes} GPUs")
    options = flags(nodes=nodes, rounds=3, device="cuda", backend=backend, out=bench.out)
    bench.run([*PEERFL, "run", *options])
    assert summary(bench.out)["honest_accuracy"] > 0.7
    assert all(len(record["mixed"]) == nodes - 1 for record in records(bench.out, 0))


@pytest.mark.parametrize(
    ("channel", "compress"),
    [
        ("gloo", {}),
        ("grpc", {"compress": True}),
        pytest.param("gloo", {"compress": True}, marks=real_only),
        pytest.param("grpc", {}, marks=real_only),
    ],
)
def test_nodes_with_and_without_a_gpu_train_together(bench, channel, compress):
    network = bench if channel == "gloo" else Members(bench)
    network.plan(3, **JOB, **compress)
    with with_gpus():
        network.start(0, 1, device="cuda")
    network.start(2)
    assert bench.finish() == {0: 0, 1: 0, 2: 0}
    on_cpus = peerfl.simulate(**JOB, **compress, nodes=3, out=bench.folder / "simulated")
    for rank in range(3):
        assert all(len(record["mixed"]) == 2 for record in bench.records(rank))
        expected = pytest.approx(on_cpus.records(rank)[-1]["loss"], rel=0.05 if compress else 1e-3)
        assert bench.records(rank)[-1]["loss"] == expected


def _mix(rank, options):
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 1).to("cuda" if rank else "cpu")
    with peerfl.Peer(model, rounds=1, **options) as peer:
        for _ in peer.rounds():
            model.weight.data.fill_(2 + rank)
            peer.mix()
    return model.weight.device.type, model.weight.unique().tolist()


def test_a_peer_mixes_where_its_model_lies(bench):
    with with_gpus():
        assert together(bench, _mix, 2) == [("cpu", [2.5]), ("cuda", [2.5])]


def _join(rank, options):
    """Node 3 comes when the others have done two rounds, and they wait for it in the third."""
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 1).to("cuda" if rank % 2 else "cpu", torch.bfloat16)

    def score(model):
        return (model.weight - 2).square().sum().item()

    with peerfl.Peer(model, score=score, **options) as peer:
        for round in peer.rounds():
            if rank < 3:
                model.weight.data.fill_(2)
                if round == 2:
                    until(options["out"].with_name("go").exists)
            peer.mix()
    assert model.weight.unique().tolist() == [2]


def test_a_newcomer_on_a_gpu_catches_up(bench):
    members = Members(bench)
    members.plan(3)
    options = {"rounds": 4, "rule": "fedavg", "timeout": 600, "out": bench.out}
    for rank in range(4):
        if rank == 3:
            until(lambda: all(len(bench.records(j)) == 2 for j in range(3)))
            members.enrol()
        arguments = _join, rank, options | members.options(rank)
        bench.nodes[rank] = FORKS.Process(target=_on_gpu, args=arguments)
        bench.nodes[rank].start()
    until(lambda: all(members.links(j).get("3", {}).get("reachable") for j in range(3)))
    until(lambda: len(bench.records(3)) == 2)
    (bench.folder / "go").touch()
    assert set(bench.finish().values()) == {0}
    assert bench.records(3)[2]["caught_up_from"] == [0, 1, 2]
