"""What a site's defence is by default, what it refuses, and which of its draws are private."""

import pytest
import yaml
from click.testing import CliRunner
from torch import nn

import peerfl
from peerfl.cli import main
from peerfl.config import settings
from peerfl.launch import joining
from peerfl.launch.control import Launch
from tests.defense.test_trusted import BAD, DIM, step_towards_the_optimum
from tests.support.harness import flags, outcome, summary
from tests.support.rig import Network, cluster, plug, simulate
from tests.support.sites import Members

OWN = {"dataset": plug("blobs"), "model": plug("perceptron"), "threads": 1}


def command(*arguments, status=0, **options):
    result = CliRunner().invoke(main, [*map(str, arguments), *flags(**options)])
    assert result.exit_code == status, result.output
    return result.output


def site(bench, count, **options):
    """The settings of the first of so many members, which name no rule."""
    members = Members(bench)
    members.plan(count)
    return members.options(0) | OWN | {"out": bench.out} | options


def test_members_who_name_no_rule_withstand_one_attacker_in_three(bench):
    members, options = Members(bench), OWN | {"rounds": 8, "attack": "ascent", "byzantine": 0.34}
    options |= {"attack_scale": 0.3}
    members.plan(3, **options)
    del members.shared["rule"]
    members.start()
    assert set(bench.finish().values()) == {0}
    alone, screened = (
        peerfl.simulate(**options, nodes=3, rule=rule, out=bench.folder / rule).summary
        for rule in ("local", "sketchguard")
    )
    assert screened["honest_accuracy"] < alone["honest_accuracy"] - 0.3
    assert summary(bench.out)["honest_accuracy"] > alone["honest_accuracy"] - 0.02
    assert yaml.safe_load((bench.out / "config.yaml").read_text())["rule"] == "peerguard"


def test_a_resumed_member_keeps_the_rule_that_it_began_with(bench):
    options = site(bench, 3)
    bench.out.mkdir()
    settings.save(joining.gather(None, options | {"rule": "sketchguard"}), bench.out)
    assert joining.gather(None, options).rule == "peerguard"
    assert joining.gather(None, options | {"resume": True}).rule == "sketchguard"


def test_a_refusal_names_the_default_rule_as_such(bench):
    options = site(bench, 4, nnm=True, assumed_byzantine=0.34)
    assert "the default --rule, peerguard, cannot honour --nnm" in command(
        "check", status=2, **options
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "trimmed-mean"}, "--rule trimmed-mean is no defence unless"),
        ({"rule": "sketch-krum"}, "give --assumed-byzantine"),
        ({"rule": "median", "nnm": True}, "--nnm is no defence unless"),
        ({"rule": "ios", "assumed_byzantine": 0.3}, "rounds down to no attacker.*at least 0.34"),
        ({"anti_backdoor": True, "compress": True}, "no protection with --compress"),
    ],
)
def test_a_defence_that_would_be_none_is_refused(bench, options, message):
    bench.plan(4)
    listed = {"peers": bench.options["peers"], "rank": 0, "out": bench.out}
    for place in (listed, site(bench, 4)):
        with pytest.raises(peerfl.InputError, match=message) as refusal:
            peerfl.Peer(nn.Linear(2, 2), score=float, **place | options)
        for verb in ("node", "check"):
            assert str(refusal.value) in command(verb, status=2, **place | options)
        assert not bench.out.exists()


@pytest.mark.parametrize("rule", ["krum", "sketch-krum"])
def test_a_site_with_too_few_neighbours_for_its_rule_is_refused(bench, rule):
    options = site(bench, 3, rule=rule, assumed_byzantine=0.5)
    assert "needs 3 models a round" in command("check", status=2, **options)


@pytest.mark.parametrize("cause", ["revoked", "no address"])
def test_members_that_cannot_be_linked_are_no_neighbours_for_a_rule(bench, cause):
    """Three neighbours would do, but only the first is one."""
    members, message = Members(bench), "which a degree of 1 does not give"
    members.plan(4, hidden=(0, 2, 3) if cause == "no address" else ())
    for row in members.rows[2:]:
        row["revoked"] = cause == "revoked"
    members.save()
    options = members.options(0) | {"rule": "trimmed-mean", "assumed_byzantine": 0.34}
    assert message in command("check", status=2, **options | OWN)
    with pytest.raises(peerfl.InputError, match=message):
        peerfl.Peer(nn.Linear(2, 2), **options, max_wait=1)


def test_a_users_rule_that_asks_for_f_gets_no_silent_zero():
    network = Network(cluster(3), rule="tests.support.liars:Nearest")
    network.members[0].config = network.config.deployed()
    with pytest.raises(peerfl.InputError, match="give --assumed-byzantine"):
        network.play()


def test_a_share_of_zero_is_a_choice_and_a_resume_may_give_it(bench):
    options = {"rule": "trimmed-mean", "rounds": 1}
    simulate(bench.out, nodes=2, **options)  # stored with no share, as a node once could be
    bench.plan(2, **OWN | options | {"rounds": 2, "resume": True})
    assert "--assumed-byzantine" in command("node", status=2, rank=0, **bench.options)
    bench.start(assumed_byzantine=0)
    assert bench.finish() == {0: 0, 1: 0}
    assert bench.records(0)[1]["mixed"] == [1]


def test_a_stored_run_with_shares_and_the_search_opens_but_does_not_resume(tmp_path):
    out = simulate(tmp_path / "out", compress=True, rounds=1).out
    stored = out / "config.yaml"
    stored.write_text(stored.read_text().replace("anti_backdoor: false", "anti_backdoor: true"))
    for arguments in (["report"], ["status"], ["export", "--to", tmp_path / "model"]):
        command(*arguments, out)
    before = stored.read_text(), outcome(out, 3)
    assert "no protection" in command("simulate", status=2, out=out, resume=True, rounds=2)
    assert (stored.read_text(), outcome(out, 3)) == before


def test_the_nodes_of_run_draw_from_the_seed_and_need_no_share(tmp_path, monkeypatch):
    ranks = {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}
    for name, value in (Launch(tmp_path, 1).environment() | ranks).items():
        monkeypatch.setenv(name, value)
    assert joining.gather(None, {"rule": "trimmed-mean", "seed": 5}).private_seed == 5


def test_the_seed_does_not_tell_whom_a_site_pulls(bench):
    """By chance, all 60 draws agree once in 2⁶⁰ runs."""
    options = OWN | {"rounds": 20, "max_pulls": 1, "rule": "fedavg"}
    bench.plan(3, **options)
    bench.start()
    assert set(bench.finish().values()) == {0}
    simulated = peerfl.simulate(**options, nodes=3, out=bench.folder / "simulated")
    real = [record["mixed"] for rank in range(3) for record in bench.records(rank)]
    assert {len(each) for each in real} == {1}
    assert real != [record["mixed"] for rank in range(3) for record in simulated.records(rank)]


@pytest.mark.parametrize("start", ["members", "peers", "torchrun"])
def test_each_start_of_a_site_has_a_secret_that_is_never_stored(bench, monkeypatch, start):
    bench.plan(2)
    options = {"members": site(bench, 2), "peers": {"peers": bench.options["peers"], "rank": 0}}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    first, second = (joining.gather(None, options.get(start, {})) for _ in range(2))
    assert len({first.private_seed, second.private_seed, first.seed}) == 3
    assert first.replace(resume=True, out=bench.out).private_seed == first.private_seed
    settings.save(first, bench.folder)
    shown = (bench.folder / "config.yaml").read_text() + repr(first) + first.model_dump_json()
    assert str(first.private_seed) not in shown


def test_a_peer_has_a_secret(bench):
    bench.plan(1)
    with peerfl.Peer(nn.Linear(2, 2), peers=bench.options["peers"], rank=0) as peer:
        assert peer.config.private_seed != peer.config.seed


def as_a_site(network, secret, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: secret)
    network.members[0].config = network.config.deployed()
    return network


def test_a_sites_shares_follow_from_its_secret(monkeypatch):
    def asked(secret):
        network = as_a_site(Network(cluster(4, DIM), pull_budget=1), secret, monkeypatch).play()
        return [network.sent["request", 0, j].tolist() for j in (1, 2, 3)]

    assert asked(1) == asked(1) != asked(2)


def test_a_site_retries_the_distrusted_once_in_four_rounds_at_no_fixed_time(monkeypatch):
    network = as_a_site(Network(cluster(5, DIM), rule="peerguard", rounds=100), 1, monkeypatch)
    retried = []
    for round in range(28):
        step_towards_the_optimum(network, round, harm=0.2)
        retried += [round] * (round >= 8 and BAD in network.pulled(0))
    assert [round // 4 for round in retried] == [2, 3, 4, 5, 6]
    assert len({round % 4 for round in retried}) > 1
