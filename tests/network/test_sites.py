"""Real nodes with keys: a fixed membership, then members who join, leave and are revoked."""

import os
import signal

import pytest
import torch

import peerfl
from peerfl.results.summary import summarise
from scripts.relay import Relay
from tests.support import scripted
from tests.support.harness import FORKS, free_port, outcome, summary, until
from tests.support.sites import Members
from tests.support.tables import command

NEVER = 10_000  # a timeout that would outlast the test's patience


@pytest.fixture
def members(bench):
    return Members(bench)


def mixed(bench, rank):
    return [record["mixed"] for record in bench.records(rank)]


@pytest.mark.parametrize("edges", [None, "0 1\n1 2\n0 3\n2 3\n"])
def test_sites_match_the_simulation_through_a_forwarder(bench, members, edges):
    options = {"rounds": 3, "model": "mlp", "dataset": "demo", "max_samples": 64, "threads": 1}
    options |= {"rule": "sketchguard", "attack": "gaussian", "byzantine": 0.25}
    if edges:
        (bench.folder / "graph.txt").write_text(edges)
        options |= {"topology": str(bench.folder / "graph.txt"), "rule": "peerguard"}
    # alpha sits behind a forwarded port, and beta has no address.
    members.plan(4, hidden=[1], **options)
    with Relay(inner := free_port()) as forwarder:
        members.rows[0]["address"] = f"127.0.0.1:{forwarder.port}"
        members.save()
        members.start(0, listen=f"127.0.0.1:{inner}")
        members.start(1, 2, 3)
        assert set(bench.finish().values()) == {0}
    simulated = peerfl.simulate(**options, nodes=4, out=bench.folder / "simulated")
    assert outcome(bench.out, 4) == outcome(simulated.out, 4)
    assert command("audit", bench.out, "--members", members.path).count("signed by") == 4
    secret = (bench.folder / "keys/alpha.key").read_bytes().splitlines()[1]
    written = [*bench.folder.glob("log-*"), *filter(os.path.isfile, bench.out.rglob("*"))]
    assert not any(secret in path.read_bytes() for path in written)


def test_members_join_leave_come_back_and_are_revoked_at_no_timeouts_cost(bench, members):
    members.plan(3, rounds=NEVER, timeout=NEVER, max_wait=NEVER, restarts=1)
    bench.schedule(pace=0.05)
    members.start()

    def rounds_pass(count=4):
        goal = len(bench.records(0)) + count
        until(lambda: len(bench.records(0)) >= goal)

    def last(rank):
        return (mixed(bench, rank) or [None])[-1]

    def caught_up(rank):
        return [record for record in bench.records(rank) if "caught_up_from" in record]

    rounds_pass()
    whole = members.path.read_text()
    members.path.write_text(whole[: len(whole) // 2])
    until(lambda: "keeping the last good list" in bench.log(0))
    delta = members.enrol(listens=False)
    rounds_pass()  # nobody waits for a member that is listed but has not come
    members.start(delta)
    until(lambda: last(0) == [1, 2, 3] and caught_up(delta))
    first, (joined,) = sum(each["skipped"] for each in bench.records(delta)), caught_up(delta)
    assert 8 <= first <= joined["round"] < first + 3
    assert joined["caught_up_from"] == joined["mixed"] == [0, 1, 2]

    os.kill(bench.nodes[1].pid, signal.SIGTERM)
    until(lambda: not bench.nodes[1].is_alive())
    rounds_pass()
    assert bench.records(0)[-1]["neighbours"]["1"]["reason"] == "left"
    until(lambda: members.links(0)["1"]["step"] == "left")  # the file is written twice a second
    assert members.links(0)["2"]["reachable"]
    members.start(1, resume=True)
    until(lambda: last(0) == [1, 2, 3] and last(1) == [0, 2, 3] and caught_up(1))

    members.revoke(2)
    out_by = len(bench.records(0)) + 1
    rounds_pass()
    assert not any("2" in record["neighbours"] for record in bench.records(0)[out_by + 1 :])
    assert not any(2 in each for each in mixed(bench, 0)[out_by:])
    until(lambda: not bench.nodes[2].is_alive())
    assert "revoked" in bench.log(2) and bench.log(0).count("gamma (node 2) is revoked") == 1

    assert "restarting" not in bench.log(2)

    for rank in (0, 1, 3):
        os.kill(bench.nodes[rank].pid, signal.SIGINT)
    assert bench.finish() == {0: 130, 1: 130, 2: 2, 3: 130}
    result = summarise(bench.out)
    assert (result["left_nodes"], result["lost_nodes"]) == ([0, 1, 3], [2])


def test_the_slow_site_is_named(bench, members):
    members.plan(3, rounds=3)
    members.start(0, 1)
    members.start(2, environment={"PACE": "1.5"})
    assert set(bench.finish().values()) == {0}
    assert bench.log(0).count(" is slow") == bench.log(0).count("gamma (node 2) is slow") == 1
    assert " is slow" not in bench.log(2)


def _script(options, rank, environment):
    os.environ.update(environment)
    torch.manual_seed(0)
    model, (train, _) = torch.nn.Linear(8, 2), scripted.data(rank, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with peerfl.Peer(model, rule="sketchguard", **options) as peer:
        for round in peer.rounds():
            if rank == 0 and round in (4, 9):
                scripted.act(f"go-{round}")
            inputs, targets = train.tensors
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            peer.mix()


def test_a_peer_script_that_is_stopped_and_started_again_rejoins(bench, members):
    members.plan(4)
    options = {"rounds": 12, "timeout": NEVER, "max_wait": NEVER, "out": bench.out}

    def start(rank):
        arguments = options | members.options(rank), rank, bench.environment
        bench.nodes[rank] = FORKS.Process(target=_script, args=arguments)
        bench.nodes[rank].start()

    for rank in range(4):
        start(rank)
    until(lambda: len(bench.records(3)) == 4)
    os.kill(bench.nodes[3].pid, signal.SIGTERM)
    until(lambda: not bench.nodes[3].is_alive())
    (bench.folder / "go-4").touch()
    until(lambda: len(bench.records(0)) == 9)
    start(3)
    until(lambda: len(bench.records(3)) == 9)
    (bench.folder / "go-9").touch()
    assert set(bench.finish().values()) == {0}
    assert mixed(bench, 0) == [[1, 2, 3]] * 4 + [[1, 2]] * 5 + [[1, 2, 3]] * 3
    assert bench.records(3)[9]["caught_up_from"] == [0, 1, 2]
    assert summary(bench.out)["status"] == "complete"
