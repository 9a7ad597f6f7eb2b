"""Each rule against a few lines of NumPy, through the real protocol."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from peerfl import Config, CountSketch, InputError
from peerfl.build import make_rule
from peerfl.config.names import RULES
from peerfl.defense import capabilities
from peerfl.jobs import make_job
from tests.support.rig import Network, cluster, length, plug, quick

DIM, SIZE = 300, 200
BUCKETS, SIGNS = (table.numpy() for table in CountSketch(DIM, SIZE).hashes())


def sketched(models):
    return np.array([np.bincount(BUCKETS, SIGNS * model, minlength=SIZE) for model in models])


def scattered(count, seed):
    """Some near the centre and some far from it, so that every test has something to decide."""
    rng = np.random.default_rng(seed)
    spreads = rng.uniform(0.05, 1.5, size=(count, 1))
    return (rng.normal(size=DIM) + spreads * rng.normal(size=(count, DIM))).astype(np.float32)


# A reference takes the models, ours first, and gives the new model and the rows mixed into it.


def blend(models, rows, alpha):
    rows = sorted(rows)
    return (alpha * models[0] + (1 - alpha) * models[rows].mean(0) if rows else models[0]), rows


def inside(vectors, factor):
    return set(np.flatnonzero(length(vectors - vectors[0]) <= factor * length(vectors[0]))) - {0}


def balance(models, factor, alpha, **_):
    return blend(models, inside(models, factor), alpha)


def sketchguard(models, factor, alpha, **_):
    return blend(models, inside(sketched(models), factor) & inside(models, factor), alpha)


def krum_scores(points, f):
    squared = np.sort(length(points[:, None] - points) ** 2)[:, 1:]
    return squared[:, : max(1, len(points) - f - 2)].sum(1)


def multi_krum(models, f, **_):
    best = krum_scores(models, f).argsort(kind="stable")[: len(models) - f]
    return models[best].mean(0), sorted(set(best) - {0})


def geometric_median(models, **_):
    point = models.mean(0)
    for _ in range(60):
        point = np.average(models, axis=0, weights=1 / np.maximum(length(models - point), 1e-9))
    return point, range(1, len(models))


def ios(models, f, **_):
    rows = list(range(len(models)))
    for _ in range(f):
        rows.pop(1 + length(models[rows[1:]] - models[rows].mean(0)).argmax())
    return models[rows].mean(0), rows[1:]


def gts(models, f, **_):
    rows = length(models - models[0]).argsort(kind="stable")[1 : len(models) - f]
    return models[0] + (models[rows] - models[0]).sum(0) / len(models), sorted(rows)


def krum(models, f, seen=np.asarray, **_):
    winner = krum_scores(seen(models), f).argmin()
    return models[winner], [winner] if winner else []


def ubar(models, share, alpha, seen=np.asarray, **_):
    points, losses = seen(models), length(models - 1)
    places = max(1, int((1 - share) * (len(models) - 1)))
    nearest = length(points - points[0]).argsort()[1 : 1 + places]
    better = [j for j in nearest if losses[j] <= losses[0]]
    return blend(models, better or [nearest[losses[nearest].argmin()]], alpha)


def trimmed_mean(models, f, **_):
    return np.sort(models, axis=0)[f : len(models) - f].mean(0), range(1, len(models))


def clipped_gossip(models, f, **_):
    offsets = models[1:] - models[0]
    if len(offsets) <= 2 * f:
        return models[0], []
    tau = np.sort(length(offsets))[::-1][2 * f]
    clipped = offsets * np.minimum(1, tau / length(offsets).clip(1e-12))[:, None]
    return models[0] + clipped.sum(0) / len(models), range(1, len(models))


REFERENCES = {
    "sketchguard": sketchguard,
    "balance": balance,
    "fedavg": lambda models, **_: (models.mean(0), range(1, len(models))),
    "local": lambda models, **_: (models[0], []),
    "oracle": lambda models, alpha, **_: blend(models, range(1, len(models)), alpha),
    "krum": krum,
    "sketch-krum": lambda models, **given: krum(models, seen=sketched, **given),
    "ubar": ubar,
    "sketch-ubar": lambda models, **given: ubar(models, seen=sketched, **given),
    "median": lambda models, **_: (np.median(models, axis=0), range(1, len(models))),
    "trimmed-mean": trimmed_mean,
    "clipped-gossip": clipped_gossip,
    "multi-krum": multi_krum,
    "geometric-median": geometric_median,
    "ios": ios,
    "gts": gts,
}
HOLD_ALL = ["krum", "multi-krum", "ubar", "median", "trimmed-mean", "clipped-gossip"]
HOLD_ALL += ["geometric-median", "ios", "gts"]


@pytest.mark.parametrize("rule", REFERENCES)
@quick
@given(
    count=st.integers(2, 9),
    seed=st.integers(0, 10**6),
    round=st.integers(0, 9),
    alpha=st.sampled_from([0.3, 0, 0.5, 1]),
    share=st.sampled_from([0.25, 0, 0.5]),
)
def test_rule_matches_numpy(rule, count, seed, round, alpha, share):
    models = scattered(count, seed)
    options = {"gamma": 1.5, "kappa": 0.7, "alpha": alpha, "assumed_byzantine": share}
    network = Network(models, rule=rule, **options).play(round)
    factor, f = 1.5 * math.exp(-0.7 * round / 10), int(share * (count - 1))
    for rank in range(count):
        order = [rank, *(j for j in range(count) if j != rank)]
        expected, rows = REFERENCES[rule](
            models[order].astype(float), factor=factor, alpha=alpha, share=share, f=f
        )
        assert network.mixed(rank) == [order[row] for row in rows]
        assert_allclose(network.models[rank], expected, atol=tolerance(rule))


def tolerance(rule):
    return 1e-3 if rule == "geometric-median" else 1e-5  # the one rule that iterates


@pytest.mark.parametrize("rule", HOLD_ALL)
@pytest.mark.parametrize(("count", "f"), [(5, 1), (9, 2)])
def test_nnm_comes_before_the_rule(rule, count, f):
    models = scattered(count, seed=count).astype(float)
    network = Network(models, rule=rule, nnm=True, assumed_byzantine=0.25).play()
    groups = length(models[:, None] - models).argsort()[:, : count - f]
    mixed = models[np.sort(groups)].mean(1)
    expected, _ = REFERENCES[rule](mixed, f=f, alpha=0.5, share=0.25)
    assert_allclose(network.models[0], expected, atol=tolerance(rule))


def test_the_record_names_all_that_nnm_mixed_in():
    network = Network([[0], [1], [2], [9]], rule="krum", nnm=True, assumed_byzantine=0.34).play()
    assert network.models[:, 0].tolist() == [1, 1, 1, 1]
    assert [network.mixed(rank) for rank in range(4)] == [[1, 2], [0, 2], [0, 1], [0, 1, 2]]


@pytest.mark.parametrize("rule", sorted(RULES.keys() - HOLD_ALL))
def test_nnm_is_refused_by_a_rule_that_does_not_hold_all_models(rule):
    config = Config(rule=rule, nnm=True)
    with pytest.raises(InputError, match=f"--rule {rule} cannot honour --nnm"):
        capabilities.check(make_rule(config), config)


@pytest.mark.parametrize("far", [1e2, 1e17])
def test_the_geometric_median_is_not_dragged_away_by_a_minority(far):
    models = cluster(5)
    models[3:] = far
    median = Network(models, rule="geometric-median").play().models[0]
    assert length(median - models[:3].mean(0)) < length(models[0] - models[1])


def test_the_geometric_median_of_a_majority_of_equal_models():
    network = Network([[1, 2], [1, 2], [7, 7]], rule="geometric-median").play()
    assert_allclose(network.models, [[1, 2]] * 3, atol=1e-3)


def test_the_oracle_mixes_exactly_the_honest():
    network = Network(cluster(6), rule="oracle", attack="alie", byzantine=0.34).play()
    for rank in network.honest:
        others = [j for j in network.honest if j != rank]
        assert network.mixed(rank) == network.pulled(rank) == others


def test_a_worked_example_with_its_record():
    network = Network([[3, 4], [3, 8], [3, 10]], gamma=1, alpha=0.75).play()
    assert network.models[0].tolist() == [3, 5]
    small, model = 4 * (network.config.sketch_size + 2), 4 * 2  # a sketch and a request
    assert network.records[0]["neighbours"] == {
        "1": {"distance": 4, "threshold": 5, "verdict": "accepted", "reason": "passed"}
        | {"bytes_sent": small + model, "bytes_received": small + model},
        "2": {"distance": 6, "threshold": 5, "verdict": "rejected", "reason": "sketch too far"}
        | {"bytes_sent": small + model, "bytes_received": small},
    }
    assert network.mixed(2) == [0, 1]  # screening is not symmetric


def test_a_screened_out_model_is_never_sent():
    models = scattered(8, seed=1)
    network = Network(models, gamma=1).play()
    for rank in range(8):
        sketches = sketched(models)
        near = length(sketches - sketches[rank]) <= length(sketches[rank])
        assert network.pulled(rank) == [j for j in np.flatnonzero(near) if j != rank]
    assert 0 < sum(len(network.pulled(rank)) for rank in range(8)) < 8 * 7


@pytest.mark.parametrize(("rule", "most"), [("sketch-krum", 1), ("sketch-ubar", 4), ("local", 0)])
def test_only_the_chosen_are_pulled(rule, most):
    network = Network(scattered(9, seed=1), rule=rule, assumed_byzantine=0.5).play()
    assert max(len(network.pulled(rank)) for rank in range(9)) == most


@pytest.mark.parametrize("rule", ["sketch-krum", "sketch-ubar"])
def test_a_chosen_model_must_agree_with_its_sketch(rule):
    network = Network(cluster(6), rule=rule, attack="bait", byzantine=0.2)
    [liar], models = network.attackers, cluster(6)
    models[liar] = models.mean(0)  # nearest to everyone
    network.play(trained=models)
    for rank in network.honest:
        assert network.reason(rank, liar) == "model does not match its sketch"
        assert liar not in network.mixed(rank)


@pytest.mark.parametrize("wire_dtype", ["float32", "float16"])
@pytest.mark.parametrize("attack", ["nan", plug("HiddenNan")], ids=["all", "one"])
@pytest.mark.parametrize("rule", RULES)
def test_a_non_finite_model_is_dropped(rule, attack, wire_dtype):
    options = {"attack": attack, "byzantine": 0.2, "wire_dtype": wire_dtype, "fallback": "nearest"}
    network = Network(cluster(6), rule=rule, **options).play()
    assert np.isfinite(network.models).all()
    assert not any(network.attackers[0] in network.mixed(rank) for rank in network.honest)


@pytest.mark.parametrize("rule", RULES)
def test_an_isolated_node_keeps_its_model(rule):
    network = Network(cluster(2), rule=rule, topology="er:0").play()
    assert_array_equal(network.models, cluster(2))
    assert network.sent == {}


@pytest.mark.parametrize("step", ["sketch", "request", "model"])
def test_a_neighbour_that_falls_silent_is_absent_and_not_a_zero(step):
    models = cluster(3)
    network = Network(models).play(silent={(step, 2)})
    assert network.records[0]["neighbours"]["2"]["verdict"] == "absent"
    assert_allclose(network.models[0], models[:2].mean(0), atol=1e-6)


@pytest.mark.parametrize("rule", ["sketchguard", "balance"])
def test_when_nobody_passes(rule):
    models = np.array([[1, 0], [9, 0], [5, 0], [7, 0]])
    assert Network(models, rule=rule).play().models[0].tolist() == [1, 0]
    network = Network(models, rule=rule, fallback="nearest").play()
    assert network.models[0].tolist() == [3, 0]
    assert network.reason(0, 2) == "nearest, as nobody passed"


@pytest.mark.parametrize("rule", ["sketchguard", "balance"])
def test_no_fallback_when_somebody_passes(rule):
    network = Network([[1, 0], [5, 0], [2, 0]], rule=rule, fallback="nearest").play()
    assert network.models[0].tolist() == [1.5, 0]


@pytest.mark.parametrize("wire_dtype", ["float32", "float16"])
def test_verify_sketch_accepts_the_honest_and_catches_a_swapped_model(wire_dtype):
    options = {"attack": plug("Stretches"), "attack_scale": 1.01, "byzantine": 0.25}
    network = Network(cluster(4), verify="sketch", wire_dtype=wire_dtype, **options).play()
    rank, *others = network.honest
    assert network.mixed(rank) == others
    assert network.reason(rank, network.attackers[0]) == "model does not match its sketch"


def test_init():
    def start(rank, **options):
        return next(make_job(Config(model="mlp", **options)).model(rank).parameters())

    assert torch.equal(start(0), start(1))
    assert not torch.equal(start(0), start(0, seed=1))
    assert not torch.equal(start(0, init="independent"), start(1, init="independent"))
    assert torch.equal(start(1, init="independent"), start(1, init="independent"))


def test_max_pulls_is_a_fair_lot_that_looking_close_cannot_steer():
    models = cluster(6, dim=10)
    models[5] += 100  # never passes, so never takes a place
    close = models.copy()
    close[1] = models[0]
    plain, steered = (Network(models, max_pulls=2, rounds=100) for _ in range(2))
    drawn = Counter()
    for round in range(100):
        pulled = plain.play(round, models).pulled(0)
        assert len(pulled) == 2
        assert steered.play(round, close).pulled(0) == pulled == plain.mixed(0)
        drawn.update(pulled)
    assert sorted(drawn) == [1, 2, 3, 4]
    assert all(35 <= count <= 65 for count in drawn.values())
    assert {plain.reason(0, j) for j in {1, 2, 3, 4} - set(pulled)} == {"not drawn"}


@pytest.mark.parametrize("rule", ["clipped-gossip", "trimmed-mean", "median", "fedavg"])
def test_a_cap_on_pulls_does_not_stop_the_mixing(rule):
    network = Network(cluster(12), rule=rule, max_pulls=7, assumed_byzantine=0.3).play()
    assert len(network.mixed(0)) == 7


def test_float16_rounds_only_what_travels():
    models = cluster(2)
    network = Network(models, wire_dtype="float16").play()
    assert network.sent["model", 1, 0].nbytes == 2 * DIM
    assert_array_equal(network.models[0], (models[0] + models[1].astype(np.float16)) / 2)


def test_float16_saturates():
    network = Network([[1e5, -1e5], [1e5, -1e5]], wire_dtype="float16").play()
    assert network.sent["model", 1, 0].tolist() == [65504, -65504]
    assert network.mixed(0) == [1]


def test_reciprocal_serves_only_those_that_passed():
    models = [[3, 4], [3, 8], [3, 10]]  # 2 accepts 0, but 0 does not accept 2
    assert Network(models, gamma=1).play().pulled(2) == [0, 1]
    network = Network(models, gamma=1, reciprocal=True).play()
    assert network.pulled(2) == network.mixed(2) == [1]
    assert network.reason(2, 0) == "not served"


def test_reciprocal_still_serves_those_that_lost_the_lot():
    network = Network(cluster(6), reciprocal=True, max_pulls=2).play()
    assert [len(network.mixed(rank)) for rank in range(6)] == [2] * 6


@pytest.mark.parametrize(
    ("rule", "share", "fails", "holds"),
    [("krum", 0.4, 5, 6), ("sketch-krum", 0.4, 5, 6), ("clipped-gossip", 0.5, 4, 5)],
)
def test_a_rule_names_its_failed_condition(rule, share, fails, holds):
    made = make_rule(Config(rule=rule, assumed_byzantine=share))
    assert f"at degree {fails}" in made.warning(fails)
    assert made.warning(holds) is None


@pytest.mark.parametrize("rule", ["geometric-median", "ios", "gts"])
def test_a_rule_warns_without_an_honest_majority(rule):
    made = make_rule(Config(rule=rule, assumed_byzantine=0.6))
    assert "n = 6 and f = 3" in made.warning(5)
    assert made.warning(4) is None


def test_a_rule_of_your_own():
    models = cluster(5)
    network = Network(models, rule=plug("EvenRanks")).play()
    assert_allclose(network.models[0], blend(models, [2, 4], 0.5)[0], atol=1e-6)
    assert network.reason(0, 1) == "odd"
    with pytest.raises(InputError, match=r"must be a subclass of peerfl\.Rule"):
        Network(models, rule=plug("perceptron"))


def test_every_rule_but_peerguard_has_a_reference():
    assert set(REFERENCES) == set(RULES) - {"peerguard"}
