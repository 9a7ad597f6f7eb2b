"""The peerguard rule: on vectors with a known loss, and in small simulations."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from peerfl import Config, CountSketch
from peerfl.defense.base import Context
from peerfl.defense.line_search import BLOCK, LineSearch
from peerfl.defense.rules import peerguard
from peerfl.defense.rules.peerguard import PeerGuard
from peerfl.defense.update import Dense, FullOffset
from peerfl.jobs import make_job
from peerfl.learning.judge import DataJudge
from peerfl.learning.learner import Learner
from peerfl.learning.replica import Replica
from tests.support.rig import Bowl, Network, cluster, length, plug, simulate


class Score:
    """Only what `peerfl.Peer` can offer: one function from parameters to a loss."""

    def __init__(self, loss):
        self.batch_loss = self.balanced_loss = lambda parameters: float(loss(parameters))


def towards(target):
    """A loss that wants the second parameter at `target`, and to which our step is nothing."""
    return Score(lambda parameters: (parameters[1] - target) ** 2)


def play(offsets, judge, rule=None, step=1.0, round=0, **options):
    """One round at w = (10, 0, 0). Returns how far w moved, and who was mixed in."""
    rule = rule or PeerGuard(Config(**options))
    w, sketch = torch.tensor([10.0, 0, 0]), CountSketch(3)
    models = {j: w + torch.tensor(offset) for j, offset in enumerate(offsets, 1)}
    before = w.clone()
    rule.begin(Context(rule.config, 0, round, w, w - torch.tensor([step, 0, 0]), sketch, judge))
    screened = rule.screen(list(models), {j: sketch(model) for j, model in models.items()})
    for j, model in models.items():
        lent = model.clone()
        if screened[j].passed and rule.receive(j, Dense(w, lent)).passed:
            rule.add_update(j, Dense(w, lent))
        assert torch.equal(lent, model)
        assert torch.equal(w, before)
        lent.fill_(torch.nan)
    mixed = rule.finish()
    return (w - before).tolist(), mixed


def reference(w, start, past, models, trust, standing, early):
    """The rule in docs/algorithms.md, for a model of one block and the loss of `Bowl`."""

    def loss(vector):
        return ((vector - 1) ** 2).sum(axis=-1)

    def gain(offset, step_size=0.25, wary=False):
        before = max(loss(w), (1 - step_size) * loss(w) + step_size * loss(start))
        back = start - w * (start @ w) / (w @ w)
        before = np.where(wary, min(before, loss(w + 0.25 * back)), before)
        return (before - loss(w + step_size * offset)) / (before + loss(w + step_size * offset))

    offsets = models - w
    offsets -= np.outer(offsets @ w, w) / (w @ w)
    offsets *= np.minimum(1, 3 * length(w - start) / length(offsets))[:, None]
    trust = (trust + gain(offsets, wary=early & (trust <= 0))) / 2
    trusted, standing = trust > 0, standing.copy()
    if not trusted.any():
        return w, trust, standing
    mean = np.average(offsets, axis=0, weights=(trusted * trust * standing) ** 2)
    step, ahead = w - start, start - past
    ahead -= w * (ahead @ w) / (w @ w)
    ahead /= length(ahead) or 1
    mean -= min(0, mean @ ahead + max(0, step @ ahead) / 0.75) * ahead
    undone = np.clip(-offsets @ step / (step @ step), 0, 1)
    places = (-loss(start + 0.1 * (offsets + np.outer(undone, step))[trusted])).argsort().argsort()
    standing[trusted] = (standing[trusted] + (2 * places + 1) / len(places)) / 2
    return w + next((s for s in (0.75, 0.5, 0.25) if gain(mean, s) > 0), 0) * mean, trust, standing


@pytest.mark.parametrize(
    ("noise", "descent", "first"), [(0.02, 0, 5), (0.02, 0.002, 0), (0.1, 0.01, 0), (0.1, 0.01, 2)]
)
def test_three_rounds_match_numpy(noise, descent, first):
    network, mixed = Network(cluster(8), rule="peerguard", rounds=10), 0
    trust, standing, memory = np.zeros(7), np.ones(7), network.members[0].rule.memory
    past = network.models[0].astype(float)
    for round in range(3):
        start = network.models.astype(float)
        past += 0.3 * (start[0] - past)
        trained = start + descent * (1 - start)
        trained += noise * np.random.default_rng(round).normal(size=start.shape)
        expected, trust, standing = reference(
            trained[0], start[0], past, trained[1:], trust, standing, first + round < 2.5
        )
        network.play(first + round, trained)
        assert_allclose(memory["trust"][1:], trust, atol=1e-6)
        assert_allclose(memory["standing"][1:], standing)
        assert_allclose(network.models[0], expected, atol=1e-4)
        mixed += len(network.mixed(0))
    assert 0 < mixed < 21


def test_a_gain_that_comes_from_lack_of_noise_loses_to_one_that_comes_from_progress():
    rule, judge = PeerGuard(Config()), Score(lambda p: 100 - 2 * p[1] + 3 * p[2] ** 2)
    noisy, quiet = (0, 2.0, 2.0), (0, 0.5, 0)  # both gain 0.25 at the probe
    for share in (1 / 2, 1.25**2 / (1.25**2 + 0.75**2)):
        moved = np.array(play([noisy, quiet], judge, rule)[0])
        mean = np.average([noisy, quiet], axis=0, weights=[share, 1 - share])
        assert_allclose(moved / length(moved), mean / length(mean), atol=1e-4)


def test_keeping_our_own_step_earns_no_slope():
    w, start = torch.tensor([10.0, 1, 0]), torch.tensor([10.0, 0, 0])
    search = LineSearch(w, start, Score(lambda p: 5 - p[1] - p[2]))
    for undone in (0, 0.5, 1):
        offset = FullOffset(torch.tensor([0, -undone, 1.0]))
        search.take_out_our_step(offset)
        assert search.loss_towards(offset.applied_to(w)) == pytest.approx(4.9)


@pytest.mark.parametrize(("way", "moved"), [(1.0, 0.75), (-1.0, 0)])
def test_mixing_does_not_undo_earlier_rounds_where_the_loss_cannot_tell(way, moved):
    rule = PeerGuard(Config())
    rule.memory["past"] = torch.tensor([9.0, 0, -1])
    assert play([(0, 1.0, way)], towards(5), rule)[0] == pytest.approx([0, 0.75, moved])


def test_a_large_model_keeps_no_average_of_its_past(monkeypatch):
    monkeypatch.setattr(peerguard, "LARGEST_AVERAGED", 2)
    rule = PeerGuard(Config())
    assert play([(0, 1.0, 0)], towards(5), rule)[1] == [1]
    assert "past" not in rule.memory


def test_equal_neighbours_keep_an_equal_slope_rank():
    rule = PeerGuard(Config())
    play([(0, 1.0, 0)] * 3, towards(5), rule)
    assert rule.memory["standing"].unique().tolist() == [1]


def test_a_checkpoint_without_slope_ranks_starts_them_level():
    network = Network(cluster(3), rule="peerguard").play()
    member = network.members[0]
    member.restore({key: value for key, value in member.state().items() if key != "rule/standing"})
    network.play(1)
    assert member.rule.memory["standing"].tolist() == [1, 1, 1]


def test_a_far_model_is_not_downloaded():
    models = cluster(3)
    models[2] *= 10
    network = Network(models, rule="peerguard").play(0, models + 0.1)
    assert network.pulled(0) == [1]


def test_only_a_neighbour_that_helps_is_mixed():
    assert play([(0, 1.0, 0), (0, -1.0, 0)], towards(5)) == ([0, 0.75, 0], [1])


def test_an_offset_is_clipped_to_three_of_our_steps():
    moved, _ = play([(0, 8.0, 0)], towards(9), step=0.5)
    assert moved == pytest.approx([0, 0.75 * 1.5, 0])


def test_those_that_only_just_pass_do_not_dilute_a_useful_neighbour():
    moved, mixed = play([(0, 1.0, 0)] + [(0, 1e-3, 0)] * 6, towards(5))
    assert len(mixed) == 7
    assert moved[1] > 0.74


def test_shrinking_wins_nothing_even_where_it_lowers_the_loss():
    assert play([(-2.0, 0, 0)], Score(lambda parameters: parameters[0])) == ([0, 0, 0], [])


def test_one_block_cannot_be_shrunk_by_growing_another():
    w = torch.randn(2 * BLOCK, generator=torch.Generator().manual_seed(0))
    tilted = torch.cat([0.5 * w[:BLOCK], 1.5 * w[BLOCK:]])
    assert LineSearch(w, 0 * w, Bowl()).offset(Dense(w, tilted)).norm() < 1e-4


@pytest.mark.parametrize(("target", "step_size"), [(1, 0.75), (0.3, 0.5), (0.2, 0.25)])
def test_the_step_size_is_the_longest_that_lowers_the_loss(target, step_size):
    assert play([(0, 1.0, 0)], towards(target))[0] == [0, step_size, 0]


@pytest.mark.parametrize(("alpha", "step_size"), [(0, 1), (0.75, 0.375), (1, 0)])
def test_alpha_sets_the_step_size(alpha, step_size):
    assert play([(0, 1.0, 0)], towards(5), alpha=alpha)[0] == [0, step_size, 0]


@pytest.mark.parametrize(("cost", "mixed"), [(0.9, [1]), (1.1, [])])
def test_a_neighbour_may_cost_as_much_as_our_own_step_gained(cost, mixed):
    judge = Score(lambda parameters: 20 - parameters[0] + cost * parameters[1])
    assert play([(0, 1.0, 0)], judge, round=3)[1] == mixed


@pytest.mark.parametrize(
    ("rounds", "round", "trusted"), [(40, 2, False), (40, 3, True), (4, 0, False), (4, 1, True)]
)
def test_taking_back_our_step_wins_no_trust_early_on(rounds, round, trusted):
    start = cluster(1).repeat(2, axis=0)
    trained = start + [[0.5], [-0.05]] * (1 - start)
    network = Network(start, rule="peerguard", rounds=rounds, gamma=100).play(round, trained)
    assert bool(network.members[0].rule.memory["trust"][1] > 0) == trusted


def test_the_model_that_all_began_with_wins_no_trust(tmp_path):
    options = {"nodes": 4, "topology": "full", "attack": "stale", "byzantine": 0.25, "rounds": 1}
    summary = simulate(tmp_path, rule="peerguard", **options).summary
    assert summary["byzantine_accepted_rate"] == 0
    assert summary["honest_accepted_rate"] > 0.5


def test_a_suspicion_lowers_the_weight_and_fades():
    rule = PeerGuard(Config())
    play([(0, 1.0, 0)] * 2, towards(5), rule)
    for suspicion, counted in ((0.5, 0.5), (2.0, 2.0), (0.5, 1.8), (0.0, 1.62)):
        rule.examined(1, suspicion)
        assert rule.weight(1) / rule.weight(2) == pytest.approx(math.exp(-6 * counted))


def test_trust_alone_does_not_move_the_model():
    rule, judge = PeerGuard(Config()), towards(5)
    play([(0, 3.0, 0)], judge, rule)
    assert play([(0, -1.0, 0)], judge, rule) == ([0, 0, 0], [])
    assert rule.memory["trust"][1] > 0


def test_harm_is_remembered_and_then_forgiven():
    rule, judge = PeerGuard(Config()), towards(5)
    play([(0, -3.0, 0)], judge, rule)
    assert [play([(0, 0.5, 0)], judge, rule)[1] for _ in range(3)] == [[], [1], [1]]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_model_that_breaks_the_loss_is_refused(bad):
    rule, judge = PeerGuard(Config()), Score(lambda p: bad if p[2] else 5 - p[1])
    assert play([(0, 1.0, 1.0), (0, 1.0, 0)], judge, rule) == ([0, 0.75, 0], [2])
    assert rule.memory["trust"].isfinite().all()


@pytest.mark.parametrize(("loss", "mixed"), [(lambda p: -7 - p[1], [1]), (lambda p: 0, [])])
def test_the_loss_may_be_negative_or_zero(loss, mixed):
    assert play([(0, 1.0, 0), (0, -1.0, 0)], Score(loss))[1] == mixed


def test_all_zero_weights_stay_finite():
    network = Network(np.zeros((3, 5)), rule="peerguard").play()
    assert not network.models.any()
    zeros, ones = torch.zeros(5), torch.ones(5)
    assert LineSearch(zeros, ones, Bowl()).offset(Dense(zeros, ones)).values.tolist() == [1] * 5


def test_memory_survives_a_checkpoint_and_matters():
    models = cluster(8)
    whole = Network(models, rule="peerguard").play(5, models + 0.3 * cluster(8, seed=1))
    resumed, forgetful = Network(models, rule="peerguard"), Network(whole.models, rule="peerguard")
    for old, new in zip(whole.members, resumed.members, strict=True):
        new.restore(old.state())
    trained = whole.models + 0.3 * cluster(8, seed=2)
    assert np.array_equal(resumed.play(6, trained).models, whole.play(6, trained).models)
    assert not np.allclose(forgetful.play(6, trained).models, whole.models)


def test_regression_learns_under_an_attack_that_stops_the_papers_rule(tmp_path):
    options = {"dataset": plug("line"), "model": plug("scalar"), "nodes": 6, "rounds": 8}
    options |= {"attack": "reverse", "byzantine": 0.5, "omniscient": True}
    runs = {
        rule: simulate(tmp_path / rule, rule=rule, **options).summary
        for rule in ("peerguard", "local", "sketchguard")
    }
    assert runs["peerguard"]["honest_accepted_rate"] > 0.5
    assert runs["peerguard"]["honest_loss"] < runs["local"]["honest_loss"]
    assert runs["sketchguard"]["honest_loss"] > 2 * runs["local"]["honest_loss"]


def test_a_model_that_starts_at_zero_learns(tmp_path):
    summary = simulate(tmp_path, rule="peerguard", model=plug("zeros")).summary
    assert summary["honest_accuracy"] > 0.95
    assert summary["honest_accepted_rate"] > 0


@pytest.mark.parametrize(("skill", "rare_share"), [(5.0, 1 / 2), (0.0, 2 / 500)])
def test_classes_count_alike_once_our_model_beats_chance(skill, rare_share):
    config = Config(dataset=plug("blobs"), model=plug("zeros"))
    shard = make_job(config).shards([0])[0]
    labels = (torch.arange(500) < 2).long()
    shard[0].dataset = torch.utils.data.TensorDataset(torch.eye(16)[labels], labels)
    replica = Replica(make_job(config).model(0), own_storage=True)
    replica.parameters[:64] = skill * torch.eye(4, 16).flatten()
    judge = DataJudge(Learner(config, 0, replica, shard))
    logits = torch.tensor([3.0, 0, 0, 0])
    common, rare = (-logits.log_softmax(0)[:2]).tolist()
    for round in range(8):
        judge.begin(round)
        loss = judge.balanced_loss(torch.cat([torch.zeros(64), logits]))
        assert loss == pytest.approx(common + rare_share * (rare - common), abs=0.02)
