"""What each attack shows, and what the liars among them cost."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from peerfl import Config, CountSketch, InputError
from peerfl.attacks.base import Knowledge
from peerfl.jobs import make_job
from peerfl.learning.evaluation import evaluate
from peerfl.learning.replica import Replica
from peerfl.node.training import TrainingNode
from peerfl.results.folder import NodeFolder
from peerfl.results.store import NodeStore
from peerfl.topology import Topology
from tests.support.rig import Network, cluster, length, plug, simulate


class Scene:
    """Round 3 of 10, as two omniscient attackers among eight nodes show it to one victim."""

    def __init__(self, attack, dim=300, **options):
        options = {"rule": "fedavg", "omniscient": True} | options
        self.before = cluster(8, dim)
        self.models = models = self.before + 0.1 * cluster(8, dim, seed=1)
        self.network = network = Network(self.before, attack=attack, byzantine=0.25, **options)
        self.liar, self.victim, honest = network.attackers[0], network.honest[0], network.honest
        self.honest, self.own, self.target = models[honest], models[self.liar], models[self.victim]
        self.step = (models - self.before)[honest].mean(0)
        self.radius = 2 * math.exp(-0.3) * length(self.target)
        starts = {j: torch.tensor(self.before[j]) for j in honest}
        known = {j: torch.tensor(models[j]) for j in honest}
        for rank in network.attackers if options["omniscient"] else ():
            before = torch.tensor(self.before[honest].mean(0))
            network.members[rank].adversary.revealed = Knowledge(known, before, starts)
        network.play(3, models)

    def shown(self, step="model"):
        return self.network.sent[step, self.liar, self.victim]


def unit(vector):
    return vector / length(vector)


def least_detectable(honest, measure):
    """λσ, by bisection for the largest λ at which `measure` of the distances is an honest one's."""
    mean, deviation, low, high = honest.mean(0), honest.std(0), 0, 100
    limit = max(measure(length(honest - model)) for model in honest)
    for _ in range(40):
        middle = (low + high) / 2
        inside = measure(length(honest - (mean - middle * deviation))) <= limit
        low, high = (middle, high) if inside else (low, middle)
    return low * deviation


DEFINITIONS = {
    "ipm": lambda s, scale=1: s.honest.mean(0) - (1 + scale) * s.step,
    "min-max": lambda s, scale=1: s.honest.mean(0) - scale * least_detectable(s.honest, max),
    "min-sum": lambda s, scale=1: s.honest.mean(0) - scale * least_detectable(s.honest, length),
    "mimic": lambda s, scale=1: s.honest[0],
    "directed": lambda s, scale=1: s.honest.mean(0) - scale * np.sign(s.step),
    "alie": lambda s, scale=1.5: s.honest.mean(0) - scale * s.honest.std(0),
    "shrink": lambda s, scale=0.99: s.target - scale * s.radius * unit(s.target),
    "reverse": lambda s, scale=0.99: s.target - scale * s.radius * unit(s.step),
    "ascent": lambda s, scale=0.99: s.target + scale * s.radius * unit(s.target - 1),
    "dissensus": lambda s, scale=1: s.target - scale * (s.honest - s.target).sum(0) / 2,
}


@pytest.mark.parametrize("attack", DEFINITIONS)
def test_attack_matches_its_definition(attack):
    scene, weaker = Scene(attack), Scene(attack, attack_scale=0.3)
    assert_allclose(scene.shown(), DEFINITIONS[attack](scene), atol=1e-4)
    assert_allclose(weaker.shown(), DEFINITIONS[attack](weaker, 0.3), atol=1e-4)


@pytest.mark.parametrize("attack", ["min-max", "min-sum", "mimic"])
def test_an_attacker_who_knows_no_honest_model_shows_its_own(attack):
    scene = Scene(attack, omniscient=False)
    assert_allclose(scene.shown(), scene.own)


def test_gaussian_is_drawn_once_per_attacker_and_round():
    scene = Scene("gaussian", dim=20_000)
    network, noise = scene.network, scene.shown()
    assert noise.mean() == pytest.approx(0, abs=0.4)
    assert noise.var() == pytest.approx(200, rel=0.04)
    assert (network.sent["model", scene.liar, network.honest[1]] == noise).all()
    assert (network.sent["model", network.attackers[1], scene.victim] != noise).any()
    network.play(4)
    assert (scene.shown() != noise).any()


@pytest.mark.parametrize("assumed", [0, 0.25, 0.3])  # f = 0, 1 and 2 of 7
def test_the_krum_attack_is_picked_by_krum(assumed):
    scene = Scene("krum", rule="krum", assumed_byzantine=assumed)
    steps = (scene.honest.mean(0) - scene.shown()) * np.sign(scene.step)
    halvings = -np.log2(steps)
    assert_allclose(halvings, round(halvings[0]), atol=1e-2)
    assert halvings[0] < 10
    assert scene.network.mixed(scene.victim) == [scene.liar]


def test_a_real_attacker_knows_only_its_own_model_and_earlier_rounds():
    scene = Scene("directed", omniscient=False)
    assert_allclose(scene.shown(), scene.own - np.sign(scene.own - scene.before[scene.liar]))
    scene = Scene("alie", omniscient=False)
    scene.network.play(4, cluster(8, seed=2))
    assert_allclose(scene.shown(), DEFINITIONS["alie"](scene), atol=1e-4)


def test_echo_shows_the_victims_own_sketch():
    scene = Scene("echo", rule="sketchguard")
    assert (scene.shown("sketch") == scene.network.sent["sketch", scene.victim, scene.liar]).all()
    assert length(scene.shown() - scene.target) > 0.5 * scene.radius


@pytest.mark.parametrize("attack", ["null-space", "bait"])
@pytest.mark.parametrize("dim", [300, 64 * 4096 + 70])
def test_a_liar_passes_the_screen_but_is_not_mixed(attack, dim):
    scene = Scene(attack, dim, rule="sketchguard")
    honest_sketch = CountSketch(dim, 200)(torch.tensor(scene.own)).numpy()
    assert length(scene.shown("sketch") - honest_sketch) < 1e-3 * length(honest_sketch)
    assert length(scene.shown() - scene.own) > 9 * length(scene.own)
    assert scene.network.mixed(scene.victim) == scene.network.honest[1:]


@pytest.mark.parametrize(("attack", "gets_through"), [("null-space", True), ("bait", False)])
def test_only_null_space_survives_a_re_sketch(attack, gets_through):
    scene = Scene(attack, rule="sketchguard", verify="sketch")
    moved = length(scene.network.models[scene.victim] - scene.target)
    assert (scene.liar in scene.network.mixed(scene.victim)) == gets_through
    assert (moved > 0.5 * length(scene.target)) == gets_through


def downloads(network, rounds, models):
    """The rounds in which the first honest node pulled the first attacker, and mixed it."""
    victim, liar, pulled, mixed = network.honest[0], network.attackers[0], [], []
    for round in range(rounds):
        network.play(round, models)
        pulled += [round] * (liar in network.pulled(victim))
        mixed += [round] * (liar in network.mixed(victim))
    return pulled, mixed


@pytest.mark.parametrize("attack", ["bait", "null-space", plug("HiddenNan")], ids=lambda a: a[-10:])
def test_suspensions_double(attack):
    network = Network(cluster(3), attack=attack, byzantine=0.34, rounds=50)
    assert downloads(network, 50, cluster(3)) == ([0, 2, 5, 10, 19, 36], [])


@pytest.mark.parametrize("attack", ["bait", "null-space"])
@pytest.mark.parametrize("rule", ["sketchguard", "peerguard"])
def test_a_liar_costs_at_most_seven_downloads_in_fifty_rounds(tmp_path, rule, attack):
    options = {"attack": attack, "byzantine": 0.5, "sketch_size": 300, "checkpoint_every": 0}
    result = simulate(tmp_path, rule=rule, nodes=2, rounds=50, eval_every=50, **options)
    records = result.records(1 - result.summary["byzantine_nodes"][0])
    assert 1 <= sum(record["bytes_received"] >= record["bytes_full"] for record in records) <= 7
    assert result.summary["byzantine_accepted_rate"] == 0


def test_a_reformed_neighbour_gets_back_in():
    network = Network(cluster(3), attack=plug("Reforms"), byzantine=0.34, rounds=14)
    assert downloads(network, 14, cluster(3)) == ([0, 2, 5, 10, 11, 12, 13], [10, 11, 12, 13])


def test_an_honest_neighbour_near_the_threshold_is_never_punished():
    rng, [w] = np.random.default_rng(0), cluster(1, dim=3000)
    network, reasons = Network([w, w], gamma=0.5, kappa=0), []
    for round in range(300):
        offset = rng.uniform(0.9, 1.2) * 0.5 * length(w) * unit(rng.normal(size=3000))
        reasons.append(network.play(round, [w, w + offset]).reason(0, 1))
    # "model too far" is where the sketch's own error let a model by.
    assert set(reasons) == {"passed", "sketch too far", "model too far"}


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ("ShortModel", r"ShortModel must show a model as a vector of 300 .* shape \(299,\)"),
        ("ShortSketch", r"ShortSketch must show a sketch as a vector of 200 .* shape \(199,\)"),
        ("ShowsNothing", "not None"),
    ],
)
def test_an_attack_of_the_wrong_size_is_refused(attack, message):
    with pytest.raises(InputError, match=message):
        Network(cluster(2), attack=plug(attack), byzantine=0.5).play()


def first_message(folder, attack, **options):
    """An attacker on the bundled data, after one round's training, and the model that it sends."""
    small = {"model": "mlp", "max_samples": 600, "local_epochs": 3, "rule": "fedavg", "lr": 0.01}
    config = Config(nodes=4, attack=attack, byzantine=0.25, **small | options)
    [rank] = config.attackers
    replica = Replica(make_job(config).model(rank), own_storage=True)
    store = NodeStore(config, NodeFolder(folder, rank))
    node = TrainingNode(
        config, rank, replica, make_job(config).shards([rank])[0], Topology.of(config), store
    )
    steps = node.train().steps()
    request = next(steps)
    request.deliver(request.incoming[0], torch.ones(2))
    [sent] = next(steps).outgoing.values()
    return node, sent


def predictions(node, parameters, change=lambda inputs: inputs):
    inputs, labels = node.learner.test_data.batch(np.arange(1000))
    with node.replica.trying(parameters), torch.no_grad():
        return node.learner.module(change(inputs)).argmax(dim=1).numpy(), labels.numpy()


def test_the_backdoor_sends_the_model_that_it_trained(tmp_path):
    node, sent = first_message(tmp_path, "backdoor", attack_scale=1)
    assert torch.equal(sent, node.replica.vector)
    clean, labels = predictions(node, sent)
    triggered, _ = predictions(node, sent, node.backdoor.trigger)
    success = np.mean(triggered[labels != 0] == 0)
    assert np.mean(clean == labels) > 0.6 and success > 0.8
    assert evaluate(node.learner, 0, node.backdoor)["attack_success_rate"] == pytest.approx(success)


def test_the_backdoor_scales_its_update(tmp_path):
    node, sent = first_message(tmp_path, "backdoor", attack_scale=4, max_samples=64)
    start = node.snapshot.parameters
    assert_allclose(sent - start, 4 * (node.replica.vector - start), atol=1e-6)


def test_a_clean_model_scores_no_success_for_the_target_class(tmp_path):
    node = first_message(tmp_path, "backdoor", max_samples=2)[0]
    learner = node.learner
    _, labels = learner.test_data.batch(np.arange(128))
    learner.test_data.rows = learner.test_data.rows[:128]
    learner.module.forward = lambda inputs: torch.eye(10)[labels]  # right, trigger or not
    assert (labels == 0).any()
    assert evaluate(learner, 0, node.backdoor)["attack_success_rate"] == 0


def test_label_flip_learns_the_mirrored_labels(tmp_path):
    predicted, labels = predictions(*first_message(tmp_path, "label-flip"))
    assert np.mean(predicted == 9 - labels) > 0.6
