"""The peerguard rule, on vectors with a known loss."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import peerfl
from peerfl.defense import limits, similarity
from peerfl.defense import trials as t
from peerfl.defense import trust as tr
from peerfl.node.warnings import setup_warnings
from tests.support.judges import LeastSquares, Score, judged_by, restart
from tests.support.rig import Bowl, Network, cluster, length

DIM = 40  # so small that each sketch is exact
START, AXES = cluster(1, DIM)[0], np.eye(DIM, dtype=np.float32)


def network_of(count, judge=None, **options):
    options = {"rule": "peerguard", "outer_momentum": 0, "rounds": 100, "gamma": 50} | options
    return judged_by(Network([START] * count, **options), judge or Bowl())


def stepped(rates, seed=0, noise=0.1):
    """Each node goes so far towards all ones, with an error of its own."""
    errors = noise * np.random.default_rng(seed).normal(size=(len(rates), DIM))
    return (START + np.array(rates)[:, None] * (1 - START) + errors).astype(np.float32)


def moves(network, rates, rounds=1):
    """Plays rounds from the same start. Returns how far the last mix moved node 0."""
    trained = rates if np.ndim(rates) == 2 else stepped(rates)
    for round in range(rounds):
        restart(network, START).play(round, trained)
    return network.models[0] - trained[0]


class Reference:
    """The rule of docs/algorithms.md at one node, which meets all its neighbours in each round."""

    def __init__(self, judge, count, rounds):
        self.judge, self.rounds, self.first_loss, self.progress = judge, rounds, None, 0
        self.gain, (self.trust, self.merit, self.counts, self.opposed) = 0, np.zeros((4, count))

    def limits(self, round, start, w, steps, full):
        before, outputs = self.judge.measure(start)
        after, our_outputs = self.judge.measure(w)
        self.first_loss = self.first_loss or before.mean()
        self.progress = max(self.progress, self.first_loss - min(before.mean(), after.mean()))
        unit, progress = self.judge.unit, min(self.progress, before.mean())
        self.gain = max(self.gain, before.mean() - after.mean())
        tolerance = limits.TOLERANCE_OF_PROGRESS * progress
        if unit:
            pace = self.gain / (limits.BRISK_GAIN * min(self.first_loss, unit))
            tolerance = limits.TOLERANCE * unit * np.clip(pace, limits.LEAST_PACE, 1)
        weights = np.minimum(self.merit * tr.FADE, full) if round else np.ones(len(steps))
        lengths = length(steps)
        median = min(each for each in lengths if weights @ (lengths <= each) >= weights.sum() / 2)
        if round >= self.rounds:
            radius = min(limits.CLIP * median, self.radius * limits.SHRINK ** (round - self.rounds))
            return radius, tolerance * radius / self.radius
        ours = length(w - start)
        self.effect = np.sqrt(np.mean((our_outputs - outputs) ** 2)) / ours
        self.radius = np.clip(limits.CLIP * median, ours, limits.MOST_STEPS * ours)
        return self.radius, tolerance

    def clipped(self, start, w, step, radius, tolerance, settling):
        ours = length(w - start)
        far = min(length(start + step - w), limits.MOST_STEPS * ours)
        if not settling and far > limits.LONG * radius:
            long = step * min(1, (far + ours) / length(step))
            score, plausibility = self.examine(start, w, long, far + ours, tolerance, False, 1)
            if score >= limits.HELPS:
                return long, score, plausibility
        step = step * min(1, radius / length(step))
        return step, *self.examine(start, w, step, radius, tolerance, settling, t.MOST_STRETCH)

    def examine(self, start, w, step, radius, tolerance, settling, most_stretch):
        ours, stretch = w - start, 1
        if not settling:
            step = step - np.clip(step @ ours / (ours @ ours), 0, t.MOST_UNTRIED) * ours
            stretch = np.clip(radius / length(step), 1, most_stretch)
        before, outputs = self.judge.measure(start)
        after, theirs = self.judge.measure(start + stretch * step)
        gains = before - after
        score = gains.mean() / np.sqrt(gains.var(ddof=1) / len(gains) + tolerance**2)
        effect = np.sqrt(np.mean((theirs - outputs) ** 2)) / (self.effect * radius)
        plausibility = min(1, limits.MOST_ADJUSTED_EFFECT / effect) ** limits.EFFECT_POWER
        if not settling:
            plausibility *= min(1, length(step) / radius / limits.LEAST_LENGTH)
            plausibility *= min(1, effect / stretch / limits.LEAST_EFFECT) ** 2
        return np.clip(score, -t.LARGEST_SCORE, t.LARGEST_SCORE), plausibility

    def mix(self, round, start, w, models):
        settling, steps = round >= self.rounds, models - start
        least = tr.LEAST_BEST_IN_SETTLING if settling else tr.LEAST_BEST
        best = max(self.merit.max(), least) if round else tr.FIRST_BEST
        full = best * (
            tr.FULL_IN_SETTLING * limits.SHRINK ** (round - self.rounds) if settling else tr.FULL
        )
        radius, tolerance = self.limits(round, start, w, steps, full)
        found = [self.clipped(start, w, step, radius, tolerance, settling) for step in steps]
        steps, scores, plausibility = map(np.array, zip(*found, strict=True))
        self.trust += max(tr.RATE, 1 / (round + 1)) * (scores - self.trust)
        distrust = np.minimum(self.trust, scores + tr.CREDIT).clip(max=0)
        self.merit = plausibility * np.exp(
            tr.SHARPNESS * distrust - tr.OPPOSITION_COST * self.opposed
        )
        self.opposed *= tr.PEAK_KEPT
        weights = np.minimum(self.merit, full) * (self.merit >= tr.REFUSED * full)
        mean = np.average(steps, axis=0, weights=weights / np.maximum(self.counts, 1))
        if not settling:
            directions = (models - w) / length(models - w)[:, None]
            counts = (2 * directions @ directions.T - 1).clip(min=0).sum(axis=1)
            self.counts = (self.counts + counts) / 2 if round else counts
            for j, direction in enumerate(directions):
                cosines, ahead = directions @ direction, direction @ (w - start) / length(w - start)
                others = (1 - (2 * cosines - 1).clip(min=0)) / counts
                others *= (self.trust[j] - self.trust < similarity.CLEAR_LEAD) & (weights > 0)
                against = -others @ cosines / max(others.sum(), 0.5)
                opposition = min(ahead + similarity.BEHIND, against - similarity.CHANCE)
                self.opposed[j] = max(opposition, self.opposed[j])
        ours = min(max(self.merit.max(), least), full)
        return (ours * w + weights.sum() * (start + mean)) / (ours + weights.sum()), weights


@pytest.mark.parametrize("unit", [1.0, None])
def test_three_rounds_and_two_of_settling_match_numpy(unit):
    judge, rng, all_weights = LeastSquares(DIM, unit), np.random.default_rng(1), []
    network, reference = network_of(7, judge, rounds=3), Reference(judge, 6, rounds=3)
    rates = np.array([0.1, 0.1, 0.3, 0.02, -0.05, -0.3, 0.1])[:, None]
    for round in range(5):
        start = trained = network.models.astype(float)
        if round < 3:
            trained = start + rates * (1 - start) + 0.15 * rng.normal(size=start.shape)
            trained[6] = trained[1] + 0.01
            trained[4] = 1.5 * trained[0] - 0.5 * trained[3]
        expected, weights = reference.mix(round, start[0], trained[0], trained[1:])
        network.play(round, trained)
        assert network.mixed(0) == (np.flatnonzero(weights) + 1).tolist()
        assert_allclose(network.members[0].rule.memory["trust"][1:], reference.trust, atol=1e-3)
        assert_allclose(network.models[0], expected, atol=1e-4)
        all_weights += list(weights / weights.max())
    assert 0 in all_weights and any(0 < each < 0.9 for each in all_weights)
    assert reference.counts[0] > 1.9 and reference.opposed.any()


def test_a_far_model_is_not_downloaded():
    network = network_of(3, gamma=2)
    moves(network, [0.1, 0.1, 30])
    assert network.pulled(0) == [1]


def test_a_neighbour_need_not_help_but_must_do_no_significant_harm():
    network = network_of(4, Score(lambda p: (p[0] - 9) ** 2 + 5 * p[1]))
    trained = START + np.float32([[1, 0, 0], [0, 0, 1], [0, 0.01, 1], [0, 1, 0]]) @ AXES[:3]
    moves(network, trained)
    assert network.mixed(0) == [1, 2] and network.reason(0, 3) == "does not help on our data"


def test_harm_cannot_hide_under_our_own_step():
    network = network_of(3, Score(lambda p: (p[0] - 9) ** 2 + 10 * p[1]))
    moves(network, START + np.float32([[1, 0, 0], [1, 0.5, 0], [0, 0, 1]]) @ AXES[:3])
    assert network.mixed(0) == [2]


def test_our_own_model_and_the_start_win_no_weight():
    network, trained = network_of(4), stepped([0.1] * 4)
    trained[1], trained[2] = trained[0], START
    moves(network, trained)
    assert network.mixed(0) == [3]


@pytest.mark.parametrize(("ours", "theirs"), [(0.1, 0.5), (0.001, 0.5)])
def test_a_small_step_follows_large_ones_up_to_a_limit(ours, theirs):
    network = network_of(2)
    trained = stepped([0, theirs])
    trained[0] = START + ours * AXES[0]
    moved = moves(network, trained)
    step = trained[1] - START
    step *= min(1, limits.MOST_STEPS * ours / length(step))
    assert_allclose(moved, (START + step - trained[0]) / 2, atol=1e-4)


def test_one_long_step_that_overshoots_is_clipped_by_the_others():
    trained = stepped([0.1, 0.1, 0.1, 2.5])
    longer = trained.copy()
    longer[3] += 3 * (trained[3] - START)
    assert_allclose(moves(network_of(4), trained), moves(network_of(4), longer), atol=1e-5)


def test_all_of_settling_moves_us_a_bounded_way():
    network = network_of(3, Score(lambda p: 0), rounds=1, settle=30)
    trained = stepped([0.1] * 3)
    restart(network, START).play(0, trained)
    before, radius = network.models[0], limits.CLIP * length(trained[1:] - START).max()
    for round in range(1, 20):
        network.play(round, network.models[0] + [[0], [1], [1]])
    assert radius / 2 < length(network.models[0] - before) < radius / (1 - limits.SHRINK)


class Disguised(peerfl.Attack):
    """All send one model, each with the sketch of its own."""

    def craft(self, view):
        return peerfl.Shown(torch.from_numpy(START + AXES[-1]), view.own.s)


def test_colluders_count_as_one_whatever_their_sketches_say():
    network = network_of(7, Score(lambda p: 0), attack=f"{__name__}:Disguised", byzantine=0.6)
    (victim, *others), liars = network.honest, network.attackers
    moves(network, START + AXES[:7], rounds=2)
    assert network.mixed(victim) == sorted(others + liars) and len(liars) == 4
    pulls = network.models[victim] - START
    assert pulls[others] == pytest.approx([pulls[-1]] * 2, rel=1e-3) and pulls[-1] > 0.1


def test_a_neighbour_who_cancels_the_others_is_refused_though_our_data_shows_no_harm():
    network, trained = network_of(4, Score(lambda p: 0)), START + AXES[:4]
    trained[3] = 3 * trained[0] - trained[1] - trained[2]
    moves(network, trained, rounds=2)
    assert network.mixed(0) == [1, 2]


def test_a_neighbour_who_is_merely_ahead_of_us_is_not_opposed():
    network, trained = network_of(4, Score(lambda p: 0)), stepped([0.1, 0.1, 0.1, 0.3])
    moves(network, trained, rounds=3)
    assert network.mixed(0) == [1, 2, 3] and not network.members[0].rule.memory["opposition"].any()


def test_a_neighbour_who_has_gone_too_far_soon_sets_no_bar_for_the_others():
    network = network_of(3, gamma=2)
    moves(network, [0.1, 0.1, 0.1])
    assert network.members[0].rule.memory["merit"][2] > 0.5
    restart(network, START).play(1, stepped([0.1, 0.1, 30]))
    assert network.members[0].rule.memory["merit"][2] < 0.4


def test_a_liar_who_is_refused_cannot_make_larger_sites_seem_opposed():
    network = network_of(4, Score(lambda p: 0))
    trained = stepped([0.1, 0.4, 0.4, 0], noise=0.02)
    trained[3] = trained[0] - 0.001 * (trained[1:3].mean(axis=0) - trained[0])
    moves(network, trained, rounds=3)
    assert (
        network.mixed(0) == [1, 2] and not network.members[0].rule.memory["opposition"][1:3].any()
    )


def test_a_score_alone_lets_no_padding_through_with_a_helpful_step():
    network = network_of(4, Score(lambda p: (p[0] - 9) ** 2))
    trained = (
        START + np.float32([[1, 1, 0, 0], [1, 0, 1, 0], [1, 0, -1, 0], [4, -4, 0, 20]]) @ AXES[:4]
    )
    assert abs(moves(network, trained)[3]) < limits.CLIP


@pytest.mark.parametrize("is_newcomer", [True, False])
def test_a_newcomers_long_step_does_not_make_all_others_seem_idle(is_newcomer):
    network = network_of(3, Score(lambda p: 0))
    network.members[0].rule.memory["caught up"] = torch.tensor(float(is_newcomer))
    moves(network, START + np.float32([[1], [0.002], [0.002]]) * AXES[:3])
    assert network.mixed(0) == [1, 2] * is_newcomer


def test_harm_is_remembered_and_then_forgiven():
    network, mixed = network_of(3), []
    for round in range(12):
        restart(network, START).play(round, stepped([0.1, 0.1, -0.2 if round < 3 else 0.1]))
        mixed.append(2 in network.mixed(0))
    assert not any(mixed[:4]) and mixed[-1]


def test_trust_does_not_excuse_this_rounds_harm():
    network = network_of(3)
    moves(network, [0.1] * 3, rounds=5)
    restart(network, START).play(5, stepped([0.1, 0.1, -0.2]))
    assert network.members[0].rule.trust_in(2) > -2 and network.mixed(0) == [1]


def pulls_after(*suspicions):
    """How far two equal neighbours move us, after the first has been so suspected."""
    network = network_of(3, Score(lambda p: 0))
    moves(network, START + AXES[:3])
    for suspicion in suspicions:
        network.members[0].rule.examined(1, suspicion)
    return moves(network, START + AXES[:3])[1:3]


def test_a_suspicion_lowers_the_weight_and_fades():
    histories = [(0.3,), (0.3, 0.6), (0.3, 0.6, 0.1)]
    costs = [np.log(np.divide(*pulls_after(*each))) / tr.SUSPICION_COST for each in histories]
    assert np.diff(costs) == pytest.approx([-0.3, 0.6 * (1 - tr.PEAK_KEPT)], abs=1e-3)


def test_a_suspicion_may_leave_no_weight_at_all():
    suspect, other = pulls_after(500.0)
    assert suspect == 0 < other


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_model_that_breaks_the_loss_is_refused(bad):
    network = network_of(3, Score(lambda p: bad if p[1] > START[1] + 0.5 else -p[0]))
    moves(network, START + AXES[:3])
    assert network.mixed(0) == [2]
    assert all(each.isfinite().all() for each in network.members[0].rule.memory.values())


SCORES = {
    "one": lambda p: (p - 1).square().mean(),
    "negative": lambda p: (p - 1).square().mean() - 100,
    "each": lambda p: (p - 1).square(),
    "two": lambda p: (p - 1).square().view(2, -1).mean(dim=1),
    "varying": lambda p: (p - 1).square().mean().repeat(5 + int(1000 * p[0]) % 7),
}


@pytest.mark.parametrize("score", SCORES)
def test_any_kind_of_score_tells_harm_from_help(score):
    network = network_of(3, Score(SCORES[score]))
    moves(network, [0.1, 0.1, -0.3], rounds=2)
    assert network.mixed(0) == [1]


def test_a_loss_that_is_always_zero_refuses_nobody():
    network = network_of(3, Score(lambda p: 0))
    moves(network, [0.1, 0.1, -0.3])
    assert network.mixed(0) == [1, 2]


@pytest.mark.parametrize("options", [{}, {"pull_budget": 1}, {"max_pulls": 1}], ids=str)
def test_a_node_that_did_not_move_still_follows(options):
    trained = stepped([0, 0.1, 0.1, 0.1])
    trained[0] = START
    assert moves(network_of(4, **options), trained) @ (1 - START) > 0


def test_a_round_without_neighbours_changes_nothing_and_harms_no_later_one():
    network, trained = network_of(3), stepped([0.1] * 3)
    network.play(0, trained, silent={("sketch", 1), ("sketch", 2)})
    assert np.array_equal(network.models[0], trained[0])
    assert restart(network, START).play(1, trained).mixed(0) == [1, 2]


def test_all_zero_weights_stay_finite():
    network = Network(np.zeros((3, 5)), rule="peerguard", rounds=1).play().play(1)
    assert not network.models.any()


def test_memory_survives_a_checkpoint_and_matters():
    whole, resumed, forgetful = (network_of(4) for _ in range(3))
    moves(whole, [0.1, 0.1, 0.1, -0.3], rounds=3)
    for old, new in zip(whole.members, resumed.members, strict=True):
        new.restore(old.state())
    for network in (whole, resumed, forgetful):
        restart(network, START).play(3, stepped([0.1] * 4))
    assert np.array_equal(resumed.models, whole.models)
    assert not np.allclose(forgetful.models, whole.models)


@pytest.mark.parametrize("round", [1, 4], ids=["training", "settling"])
def test_a_checkpoint_of_format_1_goes_on_and_drops_its_copy_of_the_model(round):
    network = network_of(3, rounds=3)
    member, by_rank = network.members[0], torch.tensor([0, 0.2, -0.1]).double()
    earlier = {"trust": by_rank, "standing": by_rank + 1, "last step": by_rank[1:].abs()}
    earlier["past"] = torch.tensor(START)
    member.restore(member.state() | {f"rule/{name}": value for name, value in earlier.items()})
    trained = stepped([0.1, 0.2, -0.3])
    if round > 3:
        trained[0] = START
    assert network.play(round, trained).mixed(0) == [1]
    assert "rule/past" not in member.state()


@pytest.mark.parametrize(("options", "warned"), [({}, False), ({"alpha": 0.3}, True)])
def test_a_given_alpha_has_no_effect_and_is_warned_of(options, warned):
    network = network_of(3, **options)
    assert any("--alpha" in each for each in setup_warnings(network.config)) == warned
    assert np.array_equal(moves(network, [0.1] * 3), moves(network_of(3), [0.1] * 3))
