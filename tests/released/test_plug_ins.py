"""Plug-ins written for 0.1.0 do what its manual promised. Node 0 is the attacker."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

import peerfl
from tests.released import programs
from tests.released.cases import ATTACKED, PLUG_INS, SMALL, honest, own


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return lambda options, **more: peerfl.simulate(
        out=tmp_path_factory.mktemp("run"), **options | more
    )


def model_of(result, rank):
    model = programs.model().eval()
    model.load_state_dict(result.state_dict(rank))
    return model


def vectors(result):
    models = (model_of(result, rank) for rank in range(4))
    return torch.stack([parameters_to_vector(each.parameters()).detach() for each in models])


@pytest.fixture(scope="module")
def trained(run):
    """Each node's model before the first mix."""
    return vectors(run(SMALL, rule="local", rounds=1))


def mix(own_weight, ours, theirs):
    return own_weight * ours + (1 - own_weight) * theirs.mean(dim=0)


@pytest.mark.parametrize("name", PLUG_INS)
def test_a_run_with_plug_ins_learns(run, name):
    result = run(PLUG_INS[name])
    assert result.summary["status"] == "complete"
    for rank in honest(result):
        first, *_, last = result.records(rank)
        assert last["loss"] < first["loss"] and last["mixed"]


@pytest.mark.slow
def test_the_loss_and_the_optimizer_are_used(run):
    result = run(PLUG_INS["loss-and-optimizer"], lr=0.05)
    inputs, targets = programs.data(1, 4)[1].tensors
    loss = programs.loss(model_of(result, 1)(inputs), targets).item()
    assert result.records(1)[-1]["loss"] == pytest.approx(loss, rel=1e-5)
    doubled = run(PLUG_INS["loss-and-optimizer"], optimizer="torch.optim:SGD", lr=0.1)
    assert_close(vectors(result), vectors(doubled))


def test_a_plain_rule_mixes_what_an_attack_crafts(run, trained):
    result = run(ATTACKED, rule=own("Plain"), attack=own("SignFlip"), rounds=1)
    shown = torch.stack([-3 * trained[0], trained[2], trained[3]])
    assert_close(vectors(result)[1], mix(0.5, trained[1], shown))


@pytest.mark.parametrize(
    ("name", "reason", "own_weight"),
    [
        ("screen", "in the far half", 0.5),
        ("plain-attributes", "far", 0.5),
        ("judge", "no help", 0.25),
    ],
)
def test_a_rules_verdicts_and_weight_decide_the_mix(run, trained, name, reason, own_weight):
    result = run(PLUG_INS[name], attack=own("SignFlip"), rounds=1)
    (record,) = result.records(1)
    assert (record["mixed"], record["neighbours"]["0"]["reason"]) == ([2, 3], reason)
    assert_close(vectors(result)[1], mix(own_weight, trained[1], trained[2:]))


def test_a_rule_keeps_its_attributes_between_rounds(run):
    records = run(PLUG_INS["plain-attributes"]).records(1)
    assert [each["neighbours"]["0"]["reason"] for each in records] == ["far"] + ["banned"] * 3


def test_a_rule_mixes_in_its_own_way(run, trained):
    result = run(PLUG_INS["add-and-mix"], attack=own("SignFlip"), rounds=1)
    shown = torch.stack([-3 * trained[0], trained[2], trained[3]])
    assert_close(vectors(result)[1], trained[1] + (shown - trained[1]).clamp(-0.1, 0.1).sum(0) / 4)


def test_a_rule_extends_every_hook(run, trained):
    result = run(PLUG_INS["every-hook"], rounds=1, attack="none", byzantine=0)
    start = vectors(run(SMALL, rule="local", rounds=1, lr=1e-30))[1]
    assert_close(vectors(result)[1], 0.99 * mix(0.25, trained[1], (trained[2:] + start) / 2))


def test_a_holding_rule_combines(run, trained):
    result = run(PLUG_INS["combine"], rounds=1)
    assert result.records(1)[0]["mixed"] == [2, 3]
    assert_close(vectors(result)[1], (trained[1:].amin(dim=0) + trained[1:].amax(dim=0)) / 2)


def shown_by_the_attacker(result, trained, rank):
    """Solves the plain mix for the attacker's model."""
    return 6 * vectors(result)[rank] - 2 * trained[rank] - trained[1:].sum(dim=0)


def test_an_attack_poisons_its_own_training(run, trained):
    shown = shown_by_the_attacker(run(PLUG_INS["poison"], rounds=1), trained, 1)
    poisoned = vectors(run(PLUG_INS["poison"], rule="local", rounds=1))[0]
    assert_close(shown, poisoned)
    assert (poisoned - trained[0]).norm() > 1e-3


@pytest.mark.parametrize("name", ["aim", "omniscient"])
def test_an_attack_aims_at_one_victim(run, trained, name):
    result = run(PLUG_INS[name], rounds=1)
    first, victim, third = (shown_by_the_attacker(result, trained, rank) for rank in (1, 2, 3))
    assert_close(first, third)
    assert (victim - first).norm() > 1e-3


def test_an_attack_hides_a_model_behind_its_honest_sketch(run):
    calm = run(SMALL, rule=own("NearestHalf"), rounds=1)
    result = run(PLUG_INS["shown"], attack_scale=100, rounds=1)
    for rank in honest(result):
        assert result.records(rank)[0]["mixed"] == calm.records(rank)[0]["mixed"]
    assert (vectors(result)[1:] - vectors(calm)[1:]).norm() > 10
