"""A rule withstands the attackers of its degree, however few of the honest neighbours answer."""

import pytest
from numpy.testing import assert_array_equal

import peerfl
from peerfl.build import make_rule
from peerfl.config.names import ASSUMING, RULES
from tests.support.liars import OneFails
from tests.support.rig import Network, cluster, length, simulate

LIARS, HONEST = [8, 9, 10], list(range(1, 8))  # node 0's neighbours


DEFENCES = [{"rule": rule} for rule in (*ASSUMING, "median", "geometric-median")]
DEFENCES += [{"rule": "median", "nnm": True}, {"rule": "tests.support.liars:Nearest"}]
each_defence = pytest.mark.parametrize(
    "defence", DEFENCES, ids=lambda each: each["rule"].rpartition(":")[2] + "+nnm" * ("nnm" in each)
)


def colluding():
    models = cluster(11, dim=20)
    models[LIARS] = 1000
    return models


def play(models, **options):
    silent = options.pop("silent", ())
    return Network(models, assumed_byzantine=0.3, **options).play(silent=silent)


@each_defence
@pytest.mark.parametrize("step", ["sketch", "request", "model"])
def test_absent_honest_neighbours_let_no_attacker_in(defence, step):
    models = colluding()
    for count in range(1, 8):
        network = play(models, silent={(step, j) for j in HONEST[:count]}, **defence)
        assert length(network.models[0] - models[0]) < 2, count


@each_defence
def test_one_absence_does_not_stop_the_mixing(defence):
    models = colluding()
    models[0] += 0.3  # so that Krum prefers another's
    assert play(models, silent={("model", 1)}, **defence).mixed(0)


def test_with_too_few_a_node_keeps_its_model_and_says_why():
    models = colluding()
    network = play(models, rule="trimmed-mean", silent={("model", j) for j in HONEST[:5]})
    assert_array_equal(network.models[0], models[0])
    assert "too few models" in network.reason(0, HONEST[-1])


@pytest.mark.parametrize("rule", ["median", "geometric-median"])
def test_a_median_is_never_the_mean_of_ours_and_the_only_model_that_came(rule):
    network = Network([[0], [1], [1000]], rule=rule).play(silent={("model", 1)})
    assert network.models[0].tolist() == [0]


@each_defence
def test_no_draw_of_max_pulls_lets_an_attacker_in(defence):
    models = colluding()
    network = Network(models, assumed_byzantine=0.3, max_pulls=7, **defence)
    for round in range(10):
        assert length(network.play(round, models).models[0] - models[0]) < 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "defence",
    [{"rule": "ios"}, {"rule": "gts"}, {"rule": "multi-krum"}, {"rule": "median", "nnm": True}],
)
def test_three_attackers_at_degree_ten_with_one_model_missing(tmp_path, defence):
    threat = {"attack": OneFails, "byzantine": 0.37, "assumed_byzantine": 0.3}
    result = simulate(tmp_path, nodes=11, rounds=1, **threat, **defence)
    for rank in set(range(11)) - peerfl.Config(nodes=11, attack="nan", byzantine=0.37).attackers:
        assert max(each.abs().max() for each in result.state_dict(rank).values()) < 1
    assert result.summary["honest_accepted_rate"] > 0.5


@pytest.mark.parametrize("rule", ["krum", "trimmed-mean", "median", "ubar", "clipped-gossip"])
def test_a_draw_that_attackers_may_fill_is_refused(tmp_path, rule):
    options = {"rule": rule, "nodes": 20, "attack": "gaussian", "byzantine": 0.3}
    with pytest.raises(peerfl.InputError, match=f"{rule} needs .* 5 attacker.*--max-pulls 4"):
        simulate(tmp_path / "out", max_pulls=4, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rule", ["trimmed-mean", "gts", "ios", "krum", "ubar"])
def test_a_site_assumes_an_attacker_even_when_its_degree_falls(rule):
    """As after a revocation, or in a sparse round of a random graph."""
    network = Network([[0], [1000]], rule=rule, assumed_byzantine=0.3)
    site = network.members[0]
    site.config = site.rule.config = network.config.deployed()
    assert network.play().models[0].tolist() == [0]


def test_the_names_of_the_rules_that_assume_attackers():
    assuming = [name for name in RULES if make_rule(peerfl.Config(rule=name)).assumes_attackers]
    assert sorted(assuming) == sorted(ASSUMING)
