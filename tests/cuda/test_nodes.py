"""Real processes with their models on a GPU."""

import pytest
import torch

import peerfl
from tests.support.harness import PEERFL, flags, records, summary
from tests.support.sites import Members
from tests.test_peer import together

JOB = {"dataset": "demo", "model": "mlp", "max_samples": 200, "rounds": 3, "rule": "sketchguard"}


@pytest.mark.parametrize(("backend", "nodes"), [("gloo", 2), ("nccl", 1), ("nccl", 2)])
def test_nodes_train_under_torchrun(bench, backend, nodes):
    if backend == "nccl" and nodes > torch.cuda.device_count():
        pytest.skip(f"needs {nodes} GPUs")
    options = flags(nodes=nodes, rounds=3, device="cuda", backend=backend, out=bench.out)
    bench.run([*PEERFL, "run", *options])
    assert summary(bench.out)["honest_accuracy"] > 0.7
    assert all(len(record["mixed"]) == nodes - 1 for record in records(bench.out, 0))


@pytest.mark.parametrize("compress", [{}, {"compress": True}], ids=["whole", "compress"])
@pytest.mark.parametrize("channel", ["gloo", "grpc"])
def test_nodes_with_and_without_a_gpu_train_together(bench, channel, compress):
    network = bench if channel == "gloo" else Members(bench)
    network.plan(3, **JOB, **compress)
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
    assert together(bench, _mix, 2) == [("cpu", [2.5]), ("cuda", [2.5])]
