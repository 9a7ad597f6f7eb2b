"""Steps, schedules, clipping, a lasting optimizer, personal layers, settling and extending."""

import math
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset

from peerfl import Config, InputError
from peerfl.jobs import make_job
from peerfl.learning import learner as learning
from tests.learning.test_learning import learner_of
from tests.support.rig import plug, simulate

FACTORS = {
    "constant": lambda progress: 1,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


@pytest.mark.parametrize("schedule", FACTORS)
def test_training_is_one_plain_loop_over_the_whole_run(schedule):
    ours, theirs = (make_job(Config(model=plug("tied"))).model(0) for _ in range(2))
    options = {"rounds": 3, "local_steps": 2, "schedule": schedule, "clip_grad": 0.1}
    learner = learner_of(ours, 70, keep_optimizer=True, weight_decay=0, **options)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.03, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: FACTORS[schedule](step / 6)
    )
    batches = list(islice(learner.batches(0), 6))
    for inputs, targets in batches:
        optimizer.zero_grad()
        cross_entropy(theirs(inputs), targets).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    for round in range(3):
        learner.train(round)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)
    for epoch in (batches[:3], batches[3:]):
        assert len(torch.cat([inputs for inputs, _ in epoch]).unique(dim=0)) == 70


@pytest.mark.parametrize(("spent", "steps"), [(0, 10), (6, 4), (50, 1)])
def test_round_seconds_trains_until_the_time_is_up(monkeypatch, spent, steps):
    learner = learner_of(nn.Linear(16, 4), 70, round_seconds=10)
    monkeypatch.setattr(learning.time, "monotonic", lambda: float(learner.steps))
    learner.train(0, spent=spent)
    assert learner.steps == steps


EVERYTHING = {"local_steps": 2, "keep_optimizer": True, "schedule": "cosine", "clip_grad": 1}


@pytest.mark.parametrize(
    "options",
    [
        EVERYTHING | {"optimizer": "adamw", "rule": "peerguard", "weigh": "samples"},
        EVERYTHING | {"model": plug("batch_norm"), "personal": ["1.*", "3.bias"]},
        EVERYTHING | {"optimizer": "torch.optim:NAdam", "attack": "stale", "byzantine": 0.34},
    ],
)
def test_an_extended_run_is_the_longer_run_with_the_same_horizon(tmp_path, options):
    whole = simulate(tmp_path / "whole", rounds=4, horizon=2, settle=2, **options)
    simulate(tmp_path / "parts", rounds=2, **options)
    simulate(tmp_path / "parts", rounds=4, settle=1, resume=True, **options)
    parts = simulate(tmp_path / "parts", rounds=4, settle=2, resume=True, **options)
    assert parts.summary == whole.summary
    assert len(parts.records(0)) == 6
    for rank in range(3):
        torch.testing.assert_close(parts.state_dict(rank), whole.state_dict(rank), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({}, {"rounds": 2}, "has --rounds 3, not 2"),
        ({"settle": 2, "checkpoint_every": 0}, {"rounds": 4}, "no checkpoint"),
        ({"settle": 2}, {"settle": 1}, "has --settle 2, not 1"),
        ({"checkpoint_every": 0}, {"rounds": 4}, "no checkpoint"),
    ],
)
def test_an_extension_that_cannot_be_is_refused_and_loses_nothing(tmp_path, first, then, message):
    simulate(tmp_path, **first)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(InputError, match=message):
        simulate(tmp_path, resume=True, **then)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def spread(result):
    """Of the models' directions, since peerguard never mixes their scale."""
    states = [result.state_dict(rank).values() for rank in range(3)]
    weights = normalize(torch.stack([parameters_to_vector(state) for state in states]))
    return float((weights - weights.mean(dim=0)).norm())


@pytest.mark.parametrize("rule", ["sketchguard", "peerguard"])
def test_settling_brings_the_nodes_together_without_training(tmp_path, rule):
    apart, close = (simulate(tmp_path / str(n), rule=rule, settle=n) for n in (0, 4))
    assert spread(close) < spread(apart) / 20
    assert close.summary["honest_accuracy"] >= apart.summary["honest_accuracy"] - 0.02
    assert [record["mixed"] for record in close.records(0)[:3]] == [
        r["mixed"] for r in apart.records(0)
    ]
    if rule == "sketchguard":
        mean = sum(apart.state_dict(rank)["0.weight"] for rank in range(3)) / 3
        torch.testing.assert_close(close.state_dict(0)["0.weight"], mean, atol=1e-4, rtol=0)


def own_units(rank, nodes):
    generator = torch.Generator().manual_seed(rank)
    offset, scale = (
        6 * torch.randn(4, generator=generator),
        torch.randn(4, generator=generator).exp(),
    )
    draws = (torch.randn(count, 4, generator=generator) for count in (512, 128))
    return tuple(TensorDataset(offset + scale * x, x[:, :3].argmax(dim=1)) for x in draws)


def test_layers_that_belong_to_a_site_are_hinted_at_and_can_stay_local(tmp_path, caplog):
    options = {"model": lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)), "rounds": 4}
    shared = simulate(tmp_path / "shared", dataset=own_units, **options)
    assert "--personal" in caplog.text
    caplog.clear()
    local = simulate(tmp_path / "local", dataset=own_units, personal="0.*", **options)
    assert local.summary["honest_accuracy"] > 0.9 > shared.summary["honest_accuracy"]
    assert local.records(0)[0]["bytes_full"] == 2 * 4 * 15
    simulate(tmp_path / "alike", rounds=5)
    assert "--personal" not in caplog.text


@pytest.mark.parametrize(("pattern", "message"), [("9.*", "matches no name"), ("*", "besides")])
def test_a_personal_pattern_must_match_a_part(tmp_path, pattern, message):
    with pytest.raises(InputError, match=message):
        simulate(tmp_path, personal=pattern)


def test_divergence_is_undone_in_personal_layers_and_the_optimizer_too(tmp_path):
    result = simulate(tmp_path, lr=1e30, personal="0.*", keep_optimizer=True, rounds=1)
    start = make_job(Config(model=plug("perceptron"))).model(0).state_dict()
    torch.testing.assert_close(result.state_dict(0), start)
    assert "learner/layout" not in load_file(tmp_path / "node-0" / "checkpoint-1.safetensors")


def test_tied_weights_are_checkpointed_once_and_exported_under_both_names(tmp_path):
    result = simulate(tmp_path, model=plug("tied"), rounds=1)
    stored = load_file(tmp_path / "node-0" / "checkpoint-1.safetensors")
    assert {"model/0.weight", "model/2.weight"} & stored.keys() == {"model/0.weight"}
    assert torch.equal(result.state_dict(0)["2.weight"], stored["model/0.weight"])
