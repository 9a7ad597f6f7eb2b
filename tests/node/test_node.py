"""What training changes is exchanged, local or refused; and whose fault an exception is."""

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import peerfl
from peerfl.cli import main
from peerfl.defense.base import TrainingStats
from peerfl.protocol.exchange import Exchange
from peerfl.topology import Topology
from tests.support.rig import Network, cluster, plug, simulate


def node_with_a_frozen_layer():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    return model, Network([model]).members[0]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: model[0].requires_grad_(), "0.weight"),
        (lambda model: model.append(nn.Linear(2, 2)), "2.weight"),
        (lambda model: setattr(model[1], "bias", nn.Parameter(torch.ones(2))), "1.bias"),
    ],
)
def test_a_parameter_that_trains_unexchanged_is_named(change, name):
    model, node = node_with_a_frozen_layer()
    change(model)
    with pytest.raises(peerfl.InputError, match=f"{name} trains, but it was frozen or absent"):
        node.exchange(TrainingStats())


def test_a_frozen_parameter_that_is_changed_by_hand_is_named(caplog):
    model, node = node_with_a_frozen_layer()
    model[0].bias.data += 1
    node.exchange(TrainingStats())
    assert "0.bias is frozen, yet it changed" in caplog.text


def test_a_buffer_that_changes_its_shape_is_named():
    model = nn.Linear(2, 2)
    model.register_buffer("queue", torch.zeros(1))
    node = Network([model]).members[0]
    model.queue = torch.zeros(5)
    with pytest.raises(peerfl.InputError, match="--personal queue"):
        node.exchange(TrainingStats())


class Eraser(peerfl.Attack):
    def craft_buffers(self, buffers):
        return torch.zeros_like(buffers)


class WithBuffers(nn.Linear):
    def __init__(self):
        super().__init__(16, 4)
        self.register_buffer("constant", torch.ones(3))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, inputs):
        self.count += self.training
        return super().forward(inputs)


def test_an_attacker_reaches_only_the_buffers_that_training_changes(tmp_path):
    threat = {"attack": Eraser, "byzantine": 0.34, "rule": "sketchguard"}
    result = simulate(tmp_path, model=WithBuffers, rounds=1, **threat)
    rank = min({0, 1} - set(result.summary["byzantine_nodes"]))
    assert result.state_dict(rank)["constant"].tolist() == [1, 1, 1]
    assert result.state_dict(rank)["count"] == 0.5 * 2 + 0.25 * 2 + 0.25 * 0


def test_memory_by_rank_grows_with_the_members():
    network = Network(cluster(3), rule="peerguard").play(0, cluster(3) + 0.1)
    member = network.members[0]
    trust = member.rule.memory["trust"].tolist()
    member.topology = Topology.of(member.config.replace(nodes=5))
    next(member.make_exchange(TrainingStats()).steps())
    assert member.rule.memory["trust"].tolist() == [*trust, 0, 0]


class Fails(peerfl.Rule):
    def own_weight(self):
        raise KeyError("the user's mistake")


class ReturnsBool(peerfl.Rule):
    def verify(self, rank, model, distance):
        return True


@pytest.mark.parametrize(
    ("rule", "message"), [(Fails, "the user's mistake"), (ReturnsBool, "verify gave bool")]
)
def test_a_mistake_in_the_users_rule_is_theirs(tmp_path, rule, message):
    with pytest.raises(peerfl.InputError, match=message):
        simulate(tmp_path, rule=rule)


def test_our_own_mistake_is_ours_although_the_users_code_is_in_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(Exchange, "record", None)
    own = [
        f"--model={plug('perceptron')}",
        f"--dataset={plug('blobs')}",
        f"--rule={plug('EvenRanks')}",
    ]
    result = CliRunner().invoke(main, ["simulate", *own, "--nodes=2", f"--out={tmp_path}"])
    assert result.exit_code == 1
    assert "a bug in peerfl" in result.output and "your code" not in result.output
