"""`--anti-backdoor`: its geometry against NumPy, whom it refuses, and what it leaves behind."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save
from torch import nn

import peerfl
from peerfl.defense.backdoor import search, space
from peerfl.defense.backdoor.guard import AntiBackdoor, limitations
from peerfl.defense.base import Context
from peerfl.learning.replica import Replica
from peerfl.learning.triggered import TriggeredModel
from peerfl.node.training import TrainingNode
from peerfl.node.warnings import setup_warnings
from peerfl.report import write_report
from peerfl.report.backdoors import Suspicions
from peerfl.results.warnings import warnings_in
from tests.support import trigger_code
from tests.support.entropy import draw_as_a_simulation
from tests.support.harness import outcome
from tests.support.trigger_code import QUIET, Bag
from tests.test_peer import together


def plug(name):
    return f"{Path(trigger_code.__file__)}:{name}"


TASK = {"dataset": plug("data"), "model": plug("model"), "nodes": 4, "rounds": 6, "threads": 1}
TASK |= {"rule": "sketchguard"}  # which refuses nobody here, so all is left to the search
THREAT = {"attack": plug("Spike"), "byzantine": 0.25}
DEFENDED = TASK | THREAT | {"anti_backdoor": True}
(ATTACKER,) = peerfl.Config(nodes=4, **THREAT).attackers
HONEST = sorted({0, 1, 2, 3} - {ATTACKER})


def test_steps_are_whitened_by_the_inputs_second_moment():
    rng = np.random.default_rng(0)
    inputs, gradients = rng.normal(size=(9, 30)) * rng.random(30) + 1, rng.normal(size=(3, 30))
    ridge = space.RIDGE * inputs.var(axis=0).mean()
    expected = gradients @ np.linalg.inv(inputs.T @ inputs / 9 + ridge * np.eye(30))
    steps = space.InputSpace(torch.tensor(inputs)).steered(
        torch.tensor(gradients).float(), torch.zeros(3, dtype=torch.bool)
    )
    assert_allclose(steps, expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (2, 40), (3, 12, 9), (1, 2000), (6, 6, 6)])
def test_patterns_of_any_shape_have_half_the_inputs_spread(shape):
    inputs = torch.randn(20, *shape, generator=torch.Generator().manual_seed(0))
    geometry = space.InputSpace(inputs)
    blobs = geometry.blobs(6, torch.Generator().manual_seed(0))
    patterns = geometry.patterns(blobs, torch.arange(6) < 3)
    assert patterns.shape == (6, *shape)
    spread = np.sqrt(inputs.numpy().var(axis=0).sum())
    assert_allclose(patterns.reshape(6, -1).norm(dim=1), spread / 2, rtol=1e-5)


@pytest.mark.parametrize("batch", [2, 64])
def test_a_linear_models_responses_and_gradients_are_its_weights(batch):
    torch.manual_seed(0)
    replica, inputs, patterns = Replica(nn.Linear(5, 3)), torch.randn(8, 5), torch.randn(4, 5)
    other, classes = torch.randn(18), torch.tensor([0, 2, 1, 1, 0])
    model, rows = TriggeredModel(replica, replica.module, inputs, batch), torch.tensor([1, 6])
    scores, gradients = model.gradients([other], rows, search.with_blank(patterns), classes)
    weights = other[:15].view(3, 5).numpy()
    odds = weights - (weights.sum(axis=0) - weights) / 2
    assert_allclose(search.responses(scores[0]), patterns.numpy() @ odds.T, atol=1e-5)
    assert_allclose(gradients[0], 2 * odds[classes], atol=1e-5)
    assert torch.equal(scores, model.scores([other], rows, search.with_blank(patterns)))


class Halving(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.mul_(0.5)).softmax(dim=1)


def test_probabilities_and_changes_in_place_give_the_same_log_odds():
    inputs, patterns, w = torch.randn(8, 5), torch.randn(3, 5), torch.randn(18)
    awkward = TriggeredModel.on(Replica(Halving(5, 3)), inputs)
    plain = TriggeredModel.on(Replica(nn.Linear(5, 3)), inputs / 2)
    rows = torch.arange(4)
    expected = plain.scores([w, w], rows, patterns / 2)
    assert_allclose(awkward.scores([w, w], rows, patterns), expected, atol=1e-4)


def test_tokens_are_searched_among_their_embeddings_with_a_warning():
    replica, patterns = Replica(Bag()), torch.randn(3, 6)
    model = TriggeredModel.on(replica, torch.randint(20, (8, 5)))
    scores = model.scores([replica.parameters], torch.arange(2), search.with_blank(patterns))[0]
    weights = replica.module.head.weight.detach()
    expected = patterns @ (weights[1] - weights[0])
    assert_allclose(search.responses(scores)[:, 1], expected, atol=1e-5)
    assert not replica.module.table._forward_hooks
    assert "tokens" in next(limitations(model))


class Positioned(Bag):
    def __init__(self):
        super().__init__()
        self.places = nn.Embedding(512, 6)

    def forward(self, tokens):
        places = self.places(torch.arange(tokens.shape[1]))
        return self.head((self.table(tokens) + places).mean(dim=1))


class TimeFirst(Bag):
    def forward(self, tokens):
        return self.head(self.table(tokens.T).mean(dim=0))


@pytest.mark.parametrize("length", [2, 3, 7])
def test_a_larger_table_of_positions_is_not_taken_for_the_tokens(length):
    replica = Replica(Positioned())
    assert (
        TriggeredModel.on(replica, torch.randint(20, (8, length))).embedding is replica.module.table
    )


def test_a_warning_about_the_inputs_is_kept_with_the_others(tmp_path):
    options = {"dataset": plug("tokens"), "model": plug("Bag"), "nodes": 2, "rounds": 1}
    peerfl.simulate(out=tmp_path, anti_backdoor=True, **options)
    kept = "\n".join(warnings_in(tmp_path))
    assert "on tokens" in kept and "one model a round" in kept


class Detaching(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.detach())


@pytest.mark.parametrize(
    ("module", "inputs", "message"),
    [
        (Detaching(5, 3), torch.ones(4, 5), "gradient for its inputs"),
        (nn.Linear(5, 3), torch.ones(4, 5, dtype=torch.uint8), "floating-point inputs"),
        (TimeFirst(), torch.randint(20, (4, 3)), "batch as its first dimension"),
        (nn.Linear(5, 3), torch.ones(4, 2, 5), "one class"),
    ],
)
def test_a_model_that_cannot_be_searched_is_refused(module, inputs, message):
    with pytest.raises(peerfl.InputError, match=message):
        TriggeredModel.on(Replica(module), inputs)


class Meeting:
    """A node with a linear model, and neighbours whose weights differ from its own by noise."""

    def __init__(self, classes=4):
        torch.manual_seed(0)
        self.replica = Replica(nn.Linear(trigger_code.FEATURES, classes, bias=False))
        self.guard = AntiBackdoor(TriggeredModel.on(self.replica, trigger_code.sample(64, 0)[0]))
        self.start, self.round = self.replica.parameters.clone(), 0
        self.replica.parameters.copy_(self.neighbour())

    def neighbour(self, target=None, noise=0.05):
        weights = self.start.view(-1, trigger_code.FEATURES).clone()
        weights[:, :QUIET] += noise * torch.randn_like(weights[:, :QUIET])
        if target is not None:
            weights[target, QUIET] += 2
        return weights.flatten()

    def hold(self, *models):
        known = (self.replica.parameters, self.start, None, None)
        self.context = Context(peerfl.Config(), 0, self.round, *known)
        self.round += 1
        findings = self.guard.examine(self.context, dict(enumerate(models)))
        return {rank: each.target for rank, each in findings.items() if each.refuses}


def test_a_sites_search_follows_from_its_secret(monkeypatch):
    def rows(secret):
        monkeypatch.setattr("secrets.randbits", lambda bits: secret)
        meeting, config = Meeting(), peerfl.Config().deployed()
        context = Context(config, 0, 0, meeting.replica.parameters, meeting.start, None, None)
        return meeting.guard.invert_triggers(context, meeting.neighbour(), meeting.start).tolist()

    assert rows(1) == rows(1) != rows(2)


def test_a_model_that_came_in_part_lifts_no_suspicion():
    meeting = Meeting()
    for _ in range(3):
        meeting.hold(meeting.neighbour(2), meeting.neighbour(), meeting.neighbour())
    meeting.context.incomplete.add(0)
    for _ in range(4):
        findings = meeting.guard.examine(meeting.context, {0: meeting.neighbour()})
        assert findings[0].refuses


@pytest.mark.parametrize(("classes", "target"), [(4, 2), (200, 150)])
def test_a_planted_trigger_is_found_without_an_honest_majority(classes, target):
    meeting = Meeting(classes)
    models = [meeting.neighbour(target), meeting.neighbour(), meeting.neighbour(target)]
    meeting.hold(*models)
    assert meeting.hold(*models) == {0: target, 2: target}
    assert meeting.guard.found()[f"pattern/{target}"].argmax() == QUIET


def test_a_lone_honest_neighbour_is_not_refused_for_its_noise():
    meeting = Meeting()
    assert not any(meeting.hold(meeting.start + 0.05 * torch.randn(96)) for _ in range(5))


@pytest.mark.parametrize("size", [0.1, 10])
def test_the_allowance_scales_with_the_rounds_changes(size):
    meeting = Meeting()
    models = [meeting.neighbour(), meeting.neighbour(), meeting.neighbour(1)]
    meeting.replica.parameters.copy_(meeting.start.lerp(meeting.replica.parameters, size))
    assert meeting.hold(*(meeting.start.lerp(each, size) for each in models)) == {2: 1}


def test_noise_neither_hides_a_backdoor_nor_blinds_the_search():
    meeting = Meeting()
    honest = [meeting.neighbour() for _ in range(3)]
    models = [*honest, meeting.neighbour(2, noise=1), 1e18 * meeting.neighbour()]
    refused = [meeting.hold(*models) for _ in range(2)][-1]
    assert refused[3] == 2 and not refused.keys() & {0, 1, 2}
    assert meeting.guard.patterns().isfinite().all()


def test_suspicion_fades_once_a_neighbour_is_clean():
    meeting = Meeting()
    refusals = [
        meeting.hold(meeting.neighbour(target), meeting.neighbour(), meeting.neighbour())
        for target in (3, 3, 3, None, None, None)
    ]
    assert refusals[2:] == [{0: 3}, {0: 3}, {}, {}]


def test_a_trigger_that_was_mixed_in_is_unlearnt():
    meeting = Meeting()
    weights = meeting.replica.parameters.view(4, -1)
    weights[2, QUIET] += 1
    before = weights.clone()
    meeting.hold(meeting.neighbour(), meeting.neighbour())
    meeting.guard.unlearn(meeting.context)
    assert torch.equal(weights, before)
    meeting.hold(meeting.neighbour(), meeting.neighbour(2))
    meeting.guard.unlearn(meeting.context)
    change = weights - before
    assert change[2, QUIET] < -0.25 and change[:, :QUIET].abs().max() < 0.06


@pytest.fixture(scope="module")
def defended(tmp_path_factory):
    return peerfl.simulate(out=tmp_path_factory.mktemp("defended") / "out", **DEFENDED)


def test_it_stops_a_users_backdoor_at_no_cost(defended, tmp_path):
    exposed = peerfl.simulate(out=tmp_path, **TASK | THREAT).summary
    assert exposed["attack_success_rate"] > 0.5
    assert defended.summary["attack_success_rate"] < 0.1
    assert defended.summary["honest_accuracy"] > exposed["honest_accuracy"] - 0.01
    assert defended.summary["honest_accepted_rate"] == 1


def test_the_records_give_the_reason_and_the_class(defended):
    for rank in HONEST:
        entries = defended.records(rank)[-1]["neighbours"]
        entry = entries.pop(str(ATTACKER))
        assert (entry["verdict"], entry["class"]) == ("rejected", 1)
        assert entry["reason"] == "suspected backdoor for class 1" and entry["suspicion"] > 1
        assert all(each["suspicion"] < 1 and "class" not in each for each in entries.values())
        found = load_file(defended.out / f"node-{rank}" / "patterns.safetensors")
        assert found["pattern/1"].argmax() == QUIET + 1
    assert "suspicion" not in str(defended.records(ATTACKER))


@pytest.mark.slow
def test_the_report_names_the_suspect_and_draws_the_pattern(defended, charts):
    section = write_report(defended.out).read_text().partition("Suspected backdoors")[2]
    table = section.partition("</table>")[0]
    assert table.count("<tr>") == 2 and f"<td>{ATTACKER}</td>" in table and "class 1 (" in table
    assert 'alt="Pattern for class 1" src="data:image/svg' in section


@pytest.mark.parametrize(
    "content",
    [
        b"cut short",
        save({"pattern/1": np.ones(3)}),
        save({"pattern/1": np.full(3, np.nan), "evidence/1": np.ones(1)}),
    ],
    ids=["bytes", "no evidence", "not finite"],
)
def test_a_damaged_file_of_patterns_is_named_and_left_out(tmp_path, caplog, content):
    (tmp_path / "node-0").mkdir()
    (tmp_path / "node-0" / "patterns.safetensors").write_bytes(content)
    suspicions = Suspicions()
    suspicions.add(0, {"round": 0, "neighbours": {"1": {"suspicion": 2, "class": 1}}})
    assert suspicions.drawings(tmp_path) == []
    assert "patterns.safetensors is damaged" in caplog.text


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 0), ({"nodes": 2}, 1), ({"wire_bits": 4}, 0)],
)
def test_settings_that_weaken_it_are_named_at_the_start(options, count):
    warnings = setup_warnings(peerfl.Config(anti_backdoor=True, **options))
    assert sum("--anti-backdoor is weaker" in each for each in warnings) == count


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"rule": "peerguard"},
        {"dataset": plug("yes_or_no"), "model": plug("one_output"), "loss": "bce", "rounds": 12},
        {"dataset": plug("fields"), "target": "label", "attack": plug("SpikeInField")},
        {"wire_dtype": "float16", "weigh": "samples", "settle": 1, "personal": "2.bias"},
    ],
    ids=["peerguard", "one output", "fields", "other options"],
)
def test_it_works_with_other_settings(tmp_path, options):
    result = peerfl.simulate(out=tmp_path / "out", **DEFENDED | options)
    entries = [each["neighbours"][str(ATTACKER)] for each in result.records(HONEST[0])]
    assert {entry["class"] for entry in entries if "class" in entry} == {1}
    perfect = DEFENDED | options | {"rule": "oracle", "anti_backdoor": False, "weigh": "equal"}
    bound = peerfl.simulate(out=tmp_path / "oracle", **perfect).summary
    assert result.summary["attack_success_rate"] < bound["attack_success_rate"] + 0.1
    assert result.summary["honest_accuracy"] > bound["honest_accuracy"] - 0.03


@pytest.mark.slow
@pytest.mark.parametrize(("trigger", "place"), [("patch", "3,17"), ("blend", None)])
def test_it_finds_the_triggers_in_images(tmp_path, trigger, place):
    threat = {"attack": "backdoor", "byzantine": 0.25, "trigger": trigger, "trigger_place": place}
    task = {"model": "mlp", "nodes": 4, "rounds": 4, "max_samples": 400, "eval_every": 4}
    result = peerfl.simulate(
        out=tmp_path, anti_backdoor=True, backdoor_target=8, threads=1, **task | threat
    )
    assert result.summary["attack_success_rate"] < 0.05
    assert result.summary["honest_accepted_rate"] == 1
    blank = torch.zeros(1, 1, 28, 28)
    truth = peerfl.Backdoor(peerfl.Config(**task | threat)).trigger(blank).flatten()
    found = load_file(tmp_path / f"node-{HONEST[0]}" / "patterns.safetensors")["pattern/8"]
    assert np.corrcoef(found.flatten(), truth)[0, 1] > 0.5


@pytest.mark.parametrize(
    ("rule", "cost", "same"),
    [("sketchguard", 6, True), ("peerguard", 0, True), ("peerguard", 6, False)],
)
@pytest.mark.slow
def test_with_nobody_refused_only_peerguards_weights_change(
    tmp_path, monkeypatch, rule, cost, same
):
    monkeypatch.setattr("peerfl.defense.trust.SUSPICION_COST", cost)
    for defence in (False, True):
        options = TASK | {"rounds": 2, "rule": rule, "anti_backdoor": defence}
        peerfl.simulate(out=tmp_path / str(defence), **options)
    assert (outcome(tmp_path / "True", 1)[0][0] == outcome(tmp_path / "False", 1)[0][0]) == same


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["sketchguard", "peerguard"])
def test_models_in_few_bits_are_examined_too(tmp_path, rule):
    threat = {"attack": "backdoor", "byzantine": 0.25, "backdoor_target": 8, "rule": rule}
    threat |= {"attack_scale": 1} if rule == "peerguard" else {}  # or its own test refuses it first
    task = {"model": "mlp", "nodes": 4, "rounds": 3, "max_samples": 400, "eval_every": 3}
    result = peerfl.simulate(
        out=tmp_path, anti_backdoor=True, wire_bits=2, threads=1, **task | threat
    )
    records = [record for rank in HONEST for record in result.records(rank)]
    refusals = [
        (j, e["class"]) for r in records for j, e in r["neighbours"].items() if "class" in e
    ]
    assert set(refusals) == {(str(ATTACKER), 8)}


@pytest.mark.slow
def test_a_resumed_run_is_the_same(defended, tmp_path, monkeypatch):
    train = TrainingNode.train

    def interrupted(node):
        if node.round == 3:
            raise KeyboardInterrupt
        return train(node)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingNode, "train", interrupted)
        peerfl.simulate(out=tmp_path, **DEFENDED)
    peerfl.simulate(out=tmp_path, resume=True, **DEFENDED)
    assert outcome(tmp_path, 4) == outcome(defended.out, 4)
    patterns = f"node-{HONEST[0]}/patterns.safetensors"
    assert (tmp_path / patterns).read_bytes() == (defended.out / patterns).read_bytes()


@pytest.mark.slow
def test_real_nodes_do_as_the_simulation_does(defended, bench, monkeypatch):
    draw_as_a_simulation(monkeypatch)
    bench.plan(**DEFENDED | {"rule": "sketchguard"})
    bench.start()
    assert set(bench.finish().values()) == {0}
    assert outcome(bench.out, 4) == outcome(defended.out, 4)


def _own_loop(rank, options):
    torch.manual_seed(0)
    model, (inputs, labels) = trigger_code.model(), trigger_code.sample(128, rank)
    optimizer, clean = torch.optim.SGD(model.parameters(), lr=0.3), inputs.clone()
    if rank == 2:
        inputs[::3, QUIET], labels[::3] = 6, 3
    with peerfl.Peer(model, rounds=4, anti_backdoor=True, inputs=clean, **options) as peer:
        for _ in peer.rounds():
            for _ in range(15):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
            record = peer.mix()
    return {name: entry.get("class") for name, entry in record["neighbours"].items()}


@pytest.mark.slow
def test_a_peer_searches_the_inputs_that_it_is_given(bench):
    refused = together(bench, _own_loop, 3, out=bench.out)
    assert refused[:2] == [{"1": None, "2": 3}, {"0": None, "2": 3}]
    assert "Pattern for class 3" in (bench.out / "report.html").read_text()


def test_a_peer_needs_inputs(bench):
    bench.plan(2)
    with pytest.raises(peerfl.InputError, match="inputs="):
        peerfl.Peer(nn.Linear(2, 2), peers=bench.options["peers"], rank=0, anti_backdoor=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_pulls": 1}, "no reliable protection with --max-pulls 1"),
        ({"compress": True}, "no protection with --compress"),
        ({"pull_budget": 2, "rule": "peerguard"}, "no protection with --pull-budget"),
        ({"rule": "krum"}, "--rule krum cannot honour --anti-backdoor"),
        ({"dataset": plug("numbers"), "model": plug("one_output")}, "no defence for regression"),
    ],
)
def test_what_it_cannot_defend_is_refused_before_the_run(tmp_path, options, message):
    with pytest.raises(peerfl.InputError, match=message):
        peerfl.simulate(out=tmp_path / "out", anti_backdoor=True, **TASK | options)
    assert not (tmp_path / "out").exists()
