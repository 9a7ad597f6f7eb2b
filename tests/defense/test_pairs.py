"""Every rule with every option that changes an exchange: refused by name, or it works."""

import numpy as np
import pytest
import torch
from torch import nn

from peerfl import Config, InputError
from peerfl.build import make_rule
from peerfl.config import settings
from peerfl.config.names import RULES
from peerfl.config.options import Defence, Traffic
from peerfl.defense import capabilities
from peerfl.defense.base import TrainingStats
from peerfl.node.warnings import setup_warnings
from tests.support.rig import Network, length, simulate

# A new option of the defence or the traffic goes here, or among the numbers below.
OPTIONS = [
    {},
    {"max_pulls": 8},
    {"max_pulls": 2},
    {"max_pulls": 1},
    {"reciprocal": True},
    {"wire_dtype": "float16"},
    {"fallback": "nearest"},
    {"verify": "sketch"},
    {"radius": "travel"},
    {"weigh": "samples"},
    {"nnm": True},
    {"outer_momentum": 0.1},
    {"anti_backdoor": True},
    {"pull_budget": 2},
    {"wire_bits": 4},
    {"compress": True},
    {"personal": ["1"]},
]
NUMBERS = {"rule", "gamma", "kappa", "alpha", "sketch_size", "hash_seed", "assumed_byzantine"}
NODES, SIZE, ROUNDS = 10, 400, 3
SETTING = {"nodes": NODES, "byzantine": 0.2, "assumed_byzantine": 0.25, "sketch_size": 200}
SETTING |= {"outer_momentum": 0}  # which goes beyond where training alone would


def test_no_option_is_left_out():
    tried = {key for option in OPTIONS for key in option}
    assert Defence.model_fields.keys() | Traffic.model_fields.keys() <= tried | NUMBERS


def play(options):
    """Nodes walk from one start towards the lowest point of the rig's bowl, with some noise."""
    rng = np.random.default_rng(0)
    start = torch.tensor(3 + rng.normal(size=SIZE), dtype=torch.float32)
    models = [nn.ParameterList([start.clone(), torch.ones(4)]) for _ in range(NODES)]
    network, mixed = Network(models, **options), {rank: set() for rank in range(NODES)}
    for round in range(ROUNDS):
        now = network.models
        trained = now + 0.2 * (1 - now) + 0.05 * rng.normal(size=now.shape)
        network.play(round, trained.astype(np.float32), work=[TrainingStats(1, 100)] * NODES)
        for rank in network.honest:
            mixed[rank].update(network.mixed(rank))
    # Training alone would have brought every model here, but for the noise.
    goal = 1 + 0.8**ROUNDS * (start.numpy() - 1)
    error = length(network.models[network.honest, :SIZE] - goal) / length(goal)
    return network, mixed, error.max()


@pytest.mark.parametrize(
    "option", OPTIONS, ids=lambda each: "".join(f"{k}={v}" for k, v in each.items())
)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.slow
def test_a_pair_is_refused_by_name_or_mixes_and_keeps_poison_out(rule, option):
    options = SETTING | {"rule": rule} | option
    try:
        config = settings.validate(options | {"attack": "nan"})
        capabilities.check(make_rule(config), config)
    except InputError as refusal:
        assert rule in str(refusal) and any(settings.flag(key) in str(refusal) for key in option)
        return
    warned = [each for each in setup_warnings(config) if "has no effect" not in each]
    assert not warned

    network, mixed, error = play(options | {"attack": "nan"})
    assert error < 0.1 and not any(set(network.attackers) & each for each in mixed.values())
    mixing = [rank for rank in network.honest if mixed[rank]]
    enough = len(network.honest) // 2 + 1
    assert not mixing if rule == "local" else len(mixing) >= enough

    error = play(options | {"attack": "gaussian"})[2]
    if rule == "fedavg":
        assert error > 0.5  # so the attack is one that shows
    else:
        assert error < 0.1


def warnings(parameters=None, **options):
    return "\n".join(setup_warnings(Config(**options), parameters))


@pytest.mark.parametrize("rule", ["trimmed-mean", "krum", "ubar", "clipped-gossip"])
def test_a_rule_that_assumes_no_attackers_says_so(rule):
    assert "no defence" in warnings(rule=rule) and "--assumed-byzantine" in warnings(rule=rule)
    assert "assumes 0 attackers among 7" in warnings(rule=rule, assumed_byzantine=0.1)
    assert not warnings(rule=rule, assumed_byzantine=0.3) + warnings(rule=rule, assumed_byzantine=0)
    met = warnings(rule=rule, nodes=10, attack="gaussian", byzantine=0.2)
    assert "assumes 1 attackers among 9 neighbours" in met and "meets 2" in met


def test_options_that_do_nothing_or_harm_are_warned_of():
    assert "--sketch-size 1000 is above the model's 18" in warnings(18)
    assert not warnings(18, rule="balance") + warnings(5000, verify="sketch", fallback="nearest")
    assert "--verify sketch has no effect on --rule balance" in warnings(
        rule="balance", verify="sketch"
    )
    assert "--trigger blend has no effect" in warnings(trigger="blend")
    assert not warnings(trigger="blend", attack="neurotoxin", byzantine=0.25)
    assert "smallest share of this model, 1/100" in warnings(25_450, pull_budget=0.001)
    assert not warnings(25_450, pull_budget=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["nan", "gaussian"])
@pytest.mark.parametrize("rule", ["sketchguard", "peerguard"])
def test_the_search_for_backdoors_mixes_and_keeps_poison_out(tmp_path, rule, attack):
    """It needs a real model and data, which the bare vectors above lack."""
    options = {"nodes": 4, "rounds": 2, "byzantine": 0.25, "anti_backdoor": True}
    summary = simulate(tmp_path, rule=rule, attack=attack, **options).summary
    assert summary["byzantine_accepted_rate"] == 0 and summary["honest_accepted_rate"] > 0.5
