"""The triggers, the attacks that plant them, and the measure of their success."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from pydantic import ValidationError

import peerfl
from peerfl.attacks import backdoors
from peerfl.config.datasets import DATASETS
from peerfl.data.triggers import make_trigger
from peerfl.jobs import make_job
from peerfl.node.preflight import preflight
from peerfl.node.training import TrainingNode
from tests.defense.test_anti_backdoor import ATTACKER, HONEST, TASK, THREAT, plug
from tests.support import trigger_code
from tests.support.harness import outcome

BLANK = torch.zeros(1, 1, 28, 28)
IMAGES = {"model": "mlp", "nodes": 4, "max_samples": 96, "byzantine": 0.25, "threads": 1}


def config(**options):
    return peerfl.Config(**{"attack": "backdoor", "nodes": 10, "byzantine": 0.5} | options)


def marked(images):
    return {(int(row), int(column)) for *_, row, column in images.nonzero()}


def square(top, left):
    return {(top + row, left + column) for row in range(4) for column in range(4)}


@pytest.mark.parametrize(
    ("place", "corner"),
    [
        (None, (24, 24)),
        ("top-right", (0, 24)),
        ("Bottom-Left", (24, 0)),
        ("center", (12, 12)),
        ("3, 17", (3, 17)),
        ([24, 1], (24, 1)),
    ],
)
def test_the_patch_lies_where_it_is_placed(place, corner):
    assert marked(peerfl.Backdoor(config(trigger_place=place)).trigger(BLANK)) == square(*corner)


def test_blend_adds_the_seeds_faint_pattern_to_every_image():
    images = torch.randn(2, 1, 28, 28)
    first, again, other = (
        peerfl.Backdoor(config(trigger="blend", seed=seed)).trigger(images) - images
        for seed in (0, 0, 1)
    )
    assert_allclose(first.abs(), 0.2, atol=1e-6)
    assert_allclose(first[0], first[1], atol=1e-6)
    assert torch.equal(first, again) and 0.4 < (first * other > 0).float().mean() < 0.6


@pytest.mark.parametrize("attackers", [1, 2, 3, 4, 7])
def test_split_shares_the_patch_out_and_is_tested_whole(attackers):
    settings, parts = config(trigger="split", byzantine=attackers / 10), []
    for rank in settings.attackers:
        attack = peerfl.Backdoor(settings)
        attack.prepare(type("Learner", (), {"rank": rank}))
        parts.append(frozenset(marked(attack.poison(BLANK, torch.tensor([5]), None)[0])))
        assert marked(attack.triggered(BLANK)) == square(24, 24)
    assert len(set(parts)) == min(attackers, 4)
    assert sum(map(len, set(parts))) == 16 and frozenset.union(*parts) == square(24, 24)


def test_a_part_of_the_text_trigger_is_one_token():
    tweet = torch.tensor([[5, 6, 0, 0, 0]])
    assert make_trigger(DATASETS["sent140"])(tweet, (1,)).tolist() == [[5, 6, 9998, 0, 0]]


@pytest.mark.parametrize(("options", "target"), [({}, 0), ({"backdoor_target": 7}, 7)])
def test_poison_adds_triggered_copies_with_the_target(options, target):
    inputs, labels = peerfl.Backdoor(config(**options)).poison(BLANK, torch.tensor([5]), None)
    assert labels.tolist() == [5, target] and not inputs[0].any() and inputs[1].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backdoor_target": 10}, "classes 0 to 9"),
        ({"trigger_place": "25,0"}, "outside the image"),
        ({"trigger_place": "middle"}, "unknown place"),
        ({"trigger_place": "-1,3"}, "unknown place"),
        ({"trigger": "blend", "trigger_place": "centre"}, "places a patch"),
        ({"trigger": "blend", "dataset": "sent140"}, "needs images"),
        ({"attack": "neurotoxin", "dataset": "a:b", "model": "mlp"}, "subclass peerfl.Backdoor"),
    ],
)
def test_a_trigger_that_cannot_be_is_refused(options, message):
    with pytest.raises((ValidationError, peerfl.InputError), match=message):
        config(**options)


INHERITED = {"attack": plug("Untriggered"), "dataset": "demo", "model": "mlp", "max_samples": 50}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": plug("Forgetful")}, "Forgetful.trigger must return a batch"),
        ({"attack": plug("Untriggered")}, r"needs a trigger\(inputs\)"),
        ({"backdoor_target": 4}, "not one of 0 to 3"),
        ({"trigger": "split"}, "has its own trigger"),
        ({"trigger_place": "centre"}, "--trigger-place does not apply"),
        (INHERITED | {"trigger_place": "100,100"}, "outside the image"),
        (INHERITED | {"trigger": "blend", "trigger_place": "centre"}, "places a patch"),
        ({"dataset": plug("numbers"), "model": plug("one_output")}, "needs a classifier"),
    ],
)
def test_a_users_backdoor_is_tried_before_the_run(options, message):
    with pytest.raises(peerfl.InputError, match=message):
        preflight(make_job(peerfl.Config(**TASK | THREAT | options)))


def test_a_users_trigger_is_measured_on_their_data(tmp_path):
    result = peerfl.simulate(out=tmp_path, **TASK | THREAT | {"rounds": 3, "backdoor_target": 2})
    model, (inputs, labels) = trigger_code.model(), trigger_code.sample(96, -1 - HONEST[0])
    model.load_state_dict(result.state_dict(HONEST[0]))
    inputs[:, trigger_code.QUIET + 1] = 6
    success = np.mean(model(inputs).argmax(dim=1).numpy()[labels != 2] == 2)
    assert 0.1 < success < 1
    assert result.records(HONEST[0])[-1]["attack_success_rate"] == pytest.approx(success)


def attackers_rounds(monkeypatch, out, **options):
    """The attacker's update in each round, and its memory before that round."""
    train, seen = TrainingNode.train, []

    def watched(node):
        adversary = node.adversary
        memory = dict(adversary.attack.memory) if adversary else None
        exchange = train(node)
        seen.append((exchange.context.w - exchange.context.start, memory))
        return exchange

    monkeypatch.setattr(TrainingNode, "train", watched)
    peerfl.simulate(out=out, eval_every=9, **IMAGES | options)
    return [seen[first : first + 4] for first in range(0, len(seen), 4)]


def test_neurotoxin_leaves_alone_what_honest_nodes_move_most(monkeypatch, tmp_path):
    options = {"attack": "neurotoxin", "rounds": 3, "weight_decay": 0}
    rounds = attackers_rounds(monkeypatch, tmp_path, **options)
    moves = np.abs(np.mean([rounds[0][rank][0].numpy() for rank in HONEST], axis=0))
    update, memory = rounds[2][ATTACKER]
    avoided = memory["avoided"].numpy()
    assert avoided.mean() == pytest.approx(backdoors.AVOIDED, abs=1e-4)
    assert moves[avoided].min() >= moves[~avoided].max() - 1e-6
    assert not update[avoided].any() and (update[~avoided] != 0).float().mean() > 0.5


@pytest.mark.slow
def test_the_adaptive_attacker_gets_past_where_the_plain_one_is_refused(tmp_path):
    options = IMAGES | {"rounds": 6, "max_samples": 320, "eval_every": 6, "anti_backdoor": True}
    plain, adaptive = (
        peerfl.simulate(out=tmp_path / attack, attack=attack, attack_scale=1, **options).summary
        for attack in ("backdoor", "adaptive-backdoor")
    )
    assert plain["byzantine_accepted_rate"] < 0.35 < 0.7 < adaptive["byzantine_accepted_rate"]
    assert adaptive["attack_success_rate"] > plain["attack_success_rate"]


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["neurotoxin", "adaptive-backdoor"])
def test_an_attacker_with_a_memory_resumes_exactly(attack, tmp_path, monkeypatch):
    options, train = IMAGES | {"attack": attack, "rounds": 4, "eval_every": 4}, TrainingNode.train

    def interrupted(node):
        if node.round == 2:
            raise KeyboardInterrupt
        return train(node)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingNode, "train", interrupted)
        peerfl.simulate(out=tmp_path / "cut", **options)
    peerfl.simulate(out=tmp_path / "cut", resume=True, **options)
    peerfl.simulate(out=tmp_path / "whole", **options)
    assert outcome(tmp_path / "cut", 4) == outcome(tmp_path / "whole", 4)
