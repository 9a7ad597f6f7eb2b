"""The order in which a node pulls."""

import numpy as np
import pytest

from peerfl.config.names import RULES
from peerfl.defense.base import TrainingStats
from tests.support.rig import Network, cluster, plug


def orders(**options):
    exchanges = [
        each.make_exchange(TrainingStats()) for each in Network(cluster(5), **options).members
    ]
    for steps in zip(*(exchange.steps() for exchange in exchanges), strict=True):
        if steps[0].name == "model":
            return [step.incoming for step in steps]
        for rank, step in enumerate(steps):
            for sender in step.incoming:
                step.deliver(sender, steps[sender].outgoing[rank])


def test_at_each_turn_every_uplink_serves_one_neighbour():
    assert [sorted(turn) for turn in zip(*orders(), strict=True)] == [[0, 1, 2, 3, 4]] * 4


def test_a_user_s_rule_pulls_in_the_same_order():
    assert orders(rule=plug("EvenRanks"))[3] == [4, 0, 2]


@pytest.mark.parametrize("rule", RULES)
def test_the_order_changes_nothing_but_rounding(rule):
    starts = cluster(7, spread=0.3)
    trained = 0.8 * starts + 0.2
    trained[5] = trained[1]  # so that rules must break a tie
    staggered, ranked = (
        Network(starts, rule=rule, assumed_byzantine=0.2).play(trained=trained, order=order)
        for order in (list, sorted)
    )
    assert [staggered.mixed(j) for j in range(7)] == [ranked.mixed(j) for j in range(7)]
    assert np.allclose(staggered.models, ranked.models, atol=1e-5)
