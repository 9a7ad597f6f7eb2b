"""Compressed pulls between real processes, on each transport, against the simulation."""

import os

import pytest
import torch
from torch import nn

import peerfl
from peerfl.launch.control import Launch
from peerfl.results.folder import prepare
from tests.network.test_nccl import _node
from tests.support.entropy import draw_as_a_simulation
from tests.support.harness import FORKS, outcome, until
from tests.support.rig import plug
from tests.support.sites import Members
from tests.support.tables import MINILM, reviews, write_csv
from tests.test_peer import together

MLP = {"rounds": 3, "model": "mlp", "dataset": "demo", "max_samples": 64, "threads": 1}
MLP |= {"rule": "sketchguard"}
TRUST = MLP | {"compress": True, "rule": "peerguard", "attack": "splinter", "byzantine": 0.25}


def assert_simulated(bench, options):
    assert set(bench.finish().values()) == {0}
    simulated = peerfl.simulate(**options, nodes=4, out=bench.folder / "simulated")
    assert outcome(bench.out, 4) == outcome(simulated.out, 4)
    assert simulated.summary["honest_accepted_rate"] > 0.3


def test_gloo_with_buffers_and_personal_layers(bench, monkeypatch):
    draw_as_a_simulation(monkeypatch)
    options = TRUST | {"model": plug("batch_norm"), "dataset": plug("blobs"), "personal": "3.*"}
    bench.plan(4, **options)
    bench.start()
    assert_simulated(bench, options)


def test_grpc(bench, monkeypatch):
    draw_as_a_simulation(monkeypatch)
    members = Members(bench)
    members.plan(4, hidden=[1], **TRUST)
    members.start()
    assert_simulated(bench, TRUST)


def test_batches(bench):
    options = MLP | {"compress": True, "wire_bits": 3, "topology": "er:0.7"}
    options |= {"settle": "auto", "attack": "bait", "byzantine": 0.25}
    config = peerfl.Config(**options, nodes=4, out=bench.out)
    prepare(config, range(4))
    for rank in range(4):
        arguments = (config, rank, Launch(bench.folder, os.getpid()))
        bench.nodes[rank] = FORKS.Process(target=_node, args=arguments)
        bench.nodes[rank].start()
    assert_simulated(bench, options)


def test_a_member_joins_and_another_is_killed(bench):
    members = Members(bench)
    members.plan(3, **MLP | {"compress": True, "rounds": 10_000, "timeout": 5, "eval_every": 999})

    def shares():
        last = bench.records(0)[-1:]
        return {j: last[0]["neighbours"][str(j)]["share"] for j in last[0]["mixed"]} if last else {}

    members.start()
    until(lambda: shares() == {1: 0.5, 2: 0.5})
    members.start(members.enrol())
    until(lambda: shares() == pytest.approx(dict.fromkeys([1, 2, 3], 1 / 3), abs=0.01))
    bench.nodes[1].kill()
    until(lambda: shares() == {2: 0.5, 3: 0.5})


def _shift_and_mix(rank, options):
    torch.manual_seed(0)
    model = nn.Linear(64, 64, bias=False)
    start = model.weight.detach().clone()
    with peerfl.Peer(model, rounds=1, pull_budget=1 / (rank + 1), **options) as peer:
        for _ in peer.rounds():
            model.weight.data += 0.01 * (rank + 1)
            peer.mix()
    return float((model.weight.detach() - start).mean())


def test_peers_may_each_have_a_budget_of_their_own(bench):
    moves = together(bench, _shift_and_mix, 2, wire_bits=4)
    assert moves == pytest.approx([0.015, 0.0175], abs=1e-4)


@pytest.mark.slow
def test_lora_adapters_draw_together_in_a_sixteenth_of_the_bytes(tmp_path):
    options = {"dataset": str(write_csv(tmp_path / "a.csv", reviews(24))), "text": "Review"}
    options |= {"model": f"hf://{MINILM}", "target": "Mood", "lora": 8, "nodes": 2, "rounds": 1}
    options |= {"rule": "sketchguard"}
    result = peerfl.simulate(**options, settle=4, compress=True, threads=1, out=tmp_path / "out")
    gaps = [record["neighbours"]["1"]["distance"] for record in result.records(0)]
    assert 0 < gaps[-1] < gaps[0] / 10
    sketches = 2 * (5 * 4000 + 4032)  # the last comes with a digest
    assert result.summary["bytes_received"] - sketches < result.summary["bytes_full"] / 15.5
