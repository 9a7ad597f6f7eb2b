"""How much PeerGuard pulls from whom. The loss is half the squared distance from all ones."""

import numpy as np
import pytest

from peerfl.defense.limits import MOST_STEPS
from peerfl.defense.rules.peerguard import EQUAL_PART, PATIENCE, RETRY
from peerfl.defense.trials import LARGEST_SCORE
from tests.support.judges import restart
from tests.support.rig import Network, cluster, length

DIM = 64 * 256
GOOD, BAD = [1, 2, 3], 4


def step_towards_the_optimum(network, round, harm):
    """Every node starts from one model, and one of them steps the wrong way."""
    start = cluster(1, DIM)[0]
    restart(network, start)
    trained = start + 0.05 * (1 - start) + 0.05 * np.random.default_rng(round).normal(size=(5, DIM))
    trained[BAD] -= harm * (1 - start)
    network.play(round, trained.astype(np.float32))
    return trained


def shares(network):
    return {int(j): each["share"] for j, each in network.records[0]["neighbours"].items()}


def test_trust_sets_the_size_of_a_share_and_can_be_earned_back():
    network = Network(cluster(5, DIM), rule="peerguard", compress=True, sketch_size=1000)
    step_towards_the_optimum(network, 0, harm=0.2)
    assert shares(network) == dict.fromkeys(range(1, 5), 0.5)
    assert network.mixed(0) == GOOD

    step_towards_the_optimum(network, 1, harm=0.2)
    assert shares(network)[BAD] == pytest.approx(2 * EQUAL_PART / 4, abs=1 / 64)
    assert sum(shares(network).values()) == 2
    assert network.reason(0, BAD) == "does not help on our data"

    for round in range(2, 10):
        step_towards_the_optimum(network, round, harm=0)
    assert BAD in network.mixed(0) and shares(network)[BAD] > 0.25


def test_a_share_s_score_estimates_the_whole_model_s():
    def trust(**options):
        network = Network(cluster(5, DIM), rule="peerguard", **options)
        step_towards_the_optimum(network, 0, harm=0.04)
        return network.members[0].rule.trust_in(BAD)

    assert 1 < abs(trust()) < LARGEST_SCORE
    assert trust(pull_budget=1) == pytest.approx(trust(), rel=0.15)


def test_a_neighbour_whose_shares_do_not_come_is_asked_for_less():
    network = Network(cluster(5, DIM), rule="peerguard", pull_budget=1, rounds=100)
    trained = step_towards_the_optimum(network, 0, harm=0).astype(np.float32)
    for round in range(1, 16):
        restart(network, cluster(1, DIM)).play(round, trained, silent={("model", 2)})
    network.play(16, trained)
    assert shares(network)[2] < 0.7 * shares(network)[1]


def test_a_share_is_clipped_to_its_part_of_the_radius():
    start = np.zeros((2, DIM), np.float32) + cluster(1, DIM)
    trained = start + 0.001 * np.random.default_rng(0).normal(size=(2, DIM)) + [[0], [0.5]]
    options = {"rule": "peerguard", "pull_budget": 0.25, "outer_momentum": 0}
    network = Network(start, **options).play(trained=trained)
    changed = network.models[0] != trained[0].astype(np.float32)
    assert changed.mean() == 0.25
    longest = MOST_STEPS * length(trained[0] - start[0]) * 0.25**0.5
    share = 1 - network.members[0].rule.own_share()
    assert length(network.models[0] - trained[0]) == pytest.approx(share * longest, rel=0.01)


def test_a_whole_model_that_is_long_distrusted_is_pulled_now_and_then_until_it_helps():
    network, pulled = Network(cluster(5, DIM), rule="peerguard", rounds=100), []
    for round in range(24):
        step_towards_the_optimum(network, round, harm=0.2 if round < 10 else 0)
        pulled += [round] * (BAD in network.pulled(0))
        assert network.mixed(0)[:3] == GOOD
        assert BAD in network.pulled(0) or network.reason(0, BAD) == "long distrusted"
    retries = [round for round in range(PATIENCE, 12) if (round + BAD) % RETRY == 0]
    assert [round for round in pulled if round < 12] == [*range(PATIENCE), *retries]
    assert pulled[-3:] == [21, 22, 23] and BAD in network.mixed(0)
