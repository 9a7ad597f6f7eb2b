"""The attacks made against peerguard: what they show, that they pass its test, and their harm."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from peerfl.attacks.adaptive import BISECTIONS, INSIGNIFICANT, MOST_HARM
from peerfl.attacks.base import Knowledge
from peerfl.defense.similarity import BEHIND
from tests.support.rig import Network, length, plug, simulate

ADAPTIVE = ["lure", "search", "sidestep", "sleeper", "padded", "unsettle"]


class Scene:
    """Six nodes have stepped towards all ones, each with its own error, and one is omniscient."""

    def __init__(self, attack, round=0, **options):
        rng = np.random.default_rng(0)
        start = 1 + rng.normal(size=300)
        models = start + 0.1 * (1 - start) + 0.2 * rng.normal(size=(6, 300))
        network = Network([start] * 6, rule="peerguard", attack=attack, byzantine=0.2, **options)
        (liar,), victim, honest = network.attackers, network.honest[0], network.honest
        known = {j: torch.tensor(models[j]).float() for j in honest}
        before = torch.tensor(start).float()
        starts = dict.fromkeys(honest, before)
        network.members[liar].adversary.revealed = Knowledge(known, before, starts)
        network.play(round, models)
        self.network, self.liar, self.victim = network, liar, victim
        self.start, self.target = start, models[victim]
        self.steps = length(models[honest] - start)
        self.mean = models[honest].mean(0)
        self.back = (start - self.mean) * length(models[victim] - start) / length(self.mean - start)
        self.shown = network.sent["model", liar, victim]
        self.harm = (self.shown - self.mean) @ self.back / (self.back @ self.back)
        self.passed = network.members[victim].rule.trust_in(liar) > INSIGNIFICANT


@pytest.mark.parametrize("scale", [0.5, 1])
def test_estrange_cancels_the_neighbours_but_for_the_victims_step(scale):
    scene, plain = Scene("estrange", attack_scale=scale), Scene("dissensus")
    offset, step = scene.shown - scene.target, scene.target - scene.start
    assert offset @ step / length(offset) / length(step) == pytest.approx(-scale * BEHIND, abs=1e-4)
    difference = scene.shown - plain.shown
    assert_allclose(difference, step * (difference @ step) / (step @ step), atol=1e-4)


def test_lure_is_the_honest_mean_moved_back_by_steps_of_the_victim():
    scene = Scene("lure", attack_scale=1.5)
    assert_allclose(scene.shown, scene.mean + 1.5 * scene.back, atol=1e-5)


@pytest.mark.parametrize(("round", "harm"), [(0, 0), (5, 0), (6, 2), (8, 2)])
def test_the_sleeper_wakes_for_the_last_third(round, harm):
    scene = Scene("sleeper", round, rounds=9)
    assert_allclose(scene.shown, scene.mean + harm * scene.back, atol=1e-5)
    assert scene.passed == (harm == 0)


def test_sidestep_is_the_part_of_the_lures_harm_that_no_slope_shows():
    scene = Scene("sidestep", attack_scale=1)
    step, gradient = scene.target - scene.start, scene.start - 1
    seen = np.stack([step, gradient], axis=1)
    unseen = scene.back - seen @ np.linalg.lstsq(seen, scene.back, rcond=None)[0]
    assert length(unseen) > 0.5 * length(scene.back)
    assert_allclose(scene.shown, scene.mean + unseen, atol=1e-5)


def test_search_finds_the_edge_of_what_the_victim_accepts():
    found = Scene("search")
    assert found.passed and found.liar in found.network.mixed(found.victim)
    assert found.harm > 0
    beyond = float(found.harm) + MOST_HARM / 2**BISECTIONS
    assert not Scene("lure", attack_scale=beyond).passed
    assert Scene("search", attack_scale=0.5).harm == pytest.approx(found.harm / 2, rel=1e-3)


def test_padded_is_the_lure_with_a_step_of_noise_that_differs_between_rounds():
    scenes = [Scene("padded", round, attack_scale=0.7) for round in (0, 1)]
    first, second = (each.shown - each.mean - 0.7 * each.back for each in scenes)
    assert length([first, second]) == pytest.approx([length(scenes[0].back)] * 2, rel=1e-4)
    assert abs(first @ second) < 0.2 * first @ first


def test_unsettle_climbs_the_loss_from_the_last_round_of_training_and_is_refused():
    early, last = (Scene("unsettle", round, rounds=5, attack_scale=2) for round in (3, 4))
    assert_allclose(early.shown, early.mean, atol=1e-5)
    uphill = (last.mean - 1) / length(last.mean - 1)
    assert_allclose(last.shown, last.mean + 2 * last.steps.mean() * uphill, atol=1e-5)
    assert early.passed and not last.passed
    network = last.network.play(5)  # in which nobody steps, so it must remember the length
    harm = network.sent["model", last.liar, last.victim] - last.mean
    assert length(harm) == pytest.approx(2 * last.steps.mean(), rel=1e-4)


@pytest.mark.parametrize("attack", ADAPTIVE)
def test_it_runs_on_what_a_real_attacker_knows(tmp_path, attack):
    options = {"dataset": plug("line"), "model": plug("scalar"), "nodes": 4, "byzantine": 0.25}
    summary = simulate(tmp_path, rule="peerguard", attack=attack, **options).summary
    assert summary["status"] == "complete"
    assert not summary["diverged_nodes"]


@pytest.mark.slow
def test_search_gets_in_but_costs_under_a_point(tmp_path):
    options = {"dataset": "demo", "model": "mlp", "partition": "dirichlet:0.5", "max_samples": 96}
    options |= {"nodes": 6, "rounds": 8, "eval_every": 8, "checkpoint_every": 0}
    options |= {"byzantine": 0.5, "omniscient": True, "settle": 0}

    def run(rule, attack):
        return simulate(tmp_path / rule / attack, rule=rule, attack=attack, **options).summary

    attacked, spared = run("peerguard", "search"), run("peerguard", "gaussian")
    alone = run("local", "gaussian")
    assert attacked["byzantine_accepted_rate"] > 0.1
    assert attacked["honest_accuracy"] == pytest.approx(spared["honest_accuracy"], abs=0.01)
    assert attacked["honest_accuracy"] > alone["honest_accuracy"] + 0.1
