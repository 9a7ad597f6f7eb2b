"""How much PeerGuard pulls from whom. The loss is half the squared distance from all ones."""

import numpy as np
import pytest

from tests.support.rig import Network, cluster, length

DIM = 64 * 256
GOOD, BAD = [1, 2, 3], 4


def step_towards_the_optimum(network, round, harm):
    """Every node starts from one model, and one of them steps the wrong way."""
    start = cluster(1, DIM)[0]
    for member in network.members:
        member.replica.vector.numpy()[:] = start
        member.replica.write()
    trained = start + 0.05 * (1 - start) + 0.02 * np.random.default_rng(round).normal(size=(5, DIM))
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
    assert shares(network)[BAD] == 2 * 0.25 / 4
    assert sum(shares(network).values()) == 2
    assert network.reason(0, BAD) == "does not help on our data"

    for round in range(2, 12):
        step_towards_the_optimum(network, round, harm=0)
    assert BAD in network.mixed(0) and shares(network)[BAD] > 0.25


def test_a_share_s_gain_estimates_the_whole_model_s():
    def trust(**options):
        network = Network(cluster(5, DIM), rule="peerguard", **options)
        step_towards_the_optimum(network, 0, harm=0.1)
        return network.members[0].rule.memory["trust"].numpy()

    whole = trust() / 0.5
    assert whole[BAD] < 0 < whole[GOOD].min()
    assert trust(pull_budget=1) / 0.1 == pytest.approx(whole, rel=0.15)


def test_a_neighbour_whose_share_does_not_come_loses_trust():
    network = Network(cluster(5, DIM), rule="peerguard", pull_budget=1)
    trained = step_towards_the_optimum(network, 0, harm=0)
    before = network.members[0].rule.memory["trust"].clone()
    network.play(1, trained.astype(np.float32), silent={("model", 2)})
    assert network.members[0].rule.memory["trust"][2] == before[2] / 2 > 0


def test_a_share_is_clipped_to_its_part_of_three_of_our_steps():
    start = np.zeros((2, DIM), np.float32) + cluster(1, DIM)
    trained = start + [[0.001], [0.5]] * (1 - start)
    network = Network(start, rule="peerguard", pull_budget=0.25, alpha=0).play(trained=trained)
    step = length(trained[0] - start[0])
    assert length(network.models[0] - trained[0]) == pytest.approx(3 * step * 0.25**0.5, rel=1e-3)


def test_a_whole_model_that_is_long_distrusted_is_pulled_now_and_then_until_it_helps():
    network, pulled = Network(cluster(5, DIM), rule="peerguard", rounds=100), []
    for round in range(16):
        step_towards_the_optimum(network, round, harm=0.2 if round < 10 else 0)
        pulled += [round] * (BAD in network.pulled(0))
        assert network.mixed(0)[:3] == GOOD
        assert BAD in network.pulled(0) or network.reason(0, BAD) == "long distrusted"
    assert pulled == [0, 1, 2, 3, 4, 8, 12, 13, 14, 15]


def test_returning_our_own_model_wins_no_slope_on_shares():
    start = cluster(1, DIM).repeat(3, axis=0)
    noise = 0.2 * np.random.default_rng(1).normal(size=DIM)
    # Node 1 returns our noisy step with a little more; node 2 took a shorter one of its own.
    trained = start + [[0.1], [0.101], [0.09]] * (1 - start) + [[1], [1], [0]] * noise
    network = Network(start, rule="peerguard", pull_budget=1).play(trained=trained)
    assert network.mixed(0) == [1, 2]
    _, copier, honest = network.members[0].rule.memory["standing"]
    assert copier < honest
