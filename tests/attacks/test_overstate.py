"""What a neighbour wins by overstating its work, on a user's own model and the travel radius."""

import pytest
import torch

from peerfl import Config
from tests.defense.test_travel import pretrained_like
from tests.support.liars import Truthful
from tests.support.rig import simulate

pytestmark = pytest.mark.slow
THREAT = {"nodes": 4, "byzantine": 0.25, "omniscient": True}


def test_it_wins_a_radius_wide_enough_to_ruin_the_model(tmp_path):
    truthful, lying = (
        simulate(tmp_path / name, model=pretrained_like, attack=attack, **THREAT).summary
        for name, attack in (("truthful", Truthful), ("lying", "overstate"))
    )
    assert truthful["byzantine_accepted_rate"] == 0 < lying["byzantine_accepted_rate"]
    assert lying["honest_accuracy"] < truthful["honest_accuracy"] - 0.2


@pytest.mark.parametrize(("weigh", "nodes"), [("equal", 2), ("samples", 4)])
def test_it_moves_a_node_farther_than_peerguard_lets_a_truthful_neighbour(tmp_path, weigh, nodes):
    """That is three quarters of the way along an offset of three of the node's own steps."""
    threat = {"nodes": nodes, "byzantine": 1 / nodes}
    victim = min(set(range(nodes)) - Config(attack="overstate", **threat).attackers)

    def model(name, **options):
        result = simulate(tmp_path / name, rounds=1, omniscient=True, **threat | options)
        return torch.cat([each.flatten() for each in result.state_dict(victim).values()])

    start = model("start", rule="local", attack="stale", lr=1e-30)
    trained = model("trained", rule="local", attack="stale")
    truthful, lying = (
        (model(name, rule="peerguard", attack=attack, weigh=weigh) - trained).norm()
        / (trained - start).norm()
        for name, attack in (("truthful", Truthful), ("lying", "overstate"))
    )
    assert truthful < 2.251 and lying > (15 if weigh == "equal" else 4)
