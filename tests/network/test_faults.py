"""Faults that only real processes show. test_waiting.py has the others."""

import os
import re
import resource

import pytest

from tests.support.harness import SCRIPTED, fault, free_port, summary, until

TIMEOUT = 1.5


def timeouts(bench, rank):
    """The round of each wait that a node ended by giving up on a neighbour."""
    file = bench.folder / f"timeouts-{rank}"
    return list(map(int, file.read_text().split())) if file.exists() else []


def assert_unharmed(bench, healthy, rounds, neighbours=None):
    for rank in healthy:
        records = bench.records(rank)
        assert [record["round"] for record in records] == list(range(rounds))
        expected = set(neighbours(rank) if neighbours else healthy) & set(healthy) - {rank}
        assert all(expected <= set(record["mixed"]) for record in records)


@pytest.mark.parametrize("action", ["kill", "freeze"])
def test_a_node_that_stops_in_mid_transfer_costs_one_timeout_and_is_lost(bench, action):
    bench.plan(4, rounds=6, timeout=TIMEOUT, model=f"{SCRIPTED}:huge", checkpoint_every=0)
    bench.schedule(fault(0, 2, "pull", action))
    bench.start()
    assert 3 in bench.finish().values()
    healthy = [1, 2, 3]
    assert_unharmed(bench, healthy, 6)
    for rank in healthy:
        records = bench.records(rank)
        assert 0 in records[1]["mixed"]
        assert records[-1]["neighbours"]["0"]["verdict"] == "absent"
        # None, if its time ran out while this node was busy.
        assert timeouts(bench, rank) in ([], [2], [3])
    result = summary(bench.out)
    assert (result["status"], result["lost_nodes"]) == ("degraded", [0])
    finals = [bench.records(rank)[-1]["accuracy"] for rank in healthy]
    assert result["honest_accuracy"] == pytest.approx(sum(finals) / 3)
    assert not (bench.out / "node-0" / "pid").exists()


def test_a_node_that_never_starts_costs_one_timeout(bench, charts):
    bench.plan(3, rounds=5, timeout=TIMEOUT)
    bench.start(2, 1)
    assert bench.finish() == {1: 0, 2: 0}
    assert_unharmed(bench, [1, 2], 5)
    assert timeouts(bench, 1) == timeouts(bench, 2) == [0]
    assert summary(bench.out)["silent_nodes"] == [0]


def test_a_run_ends_although_nodes_hang_for_ever(bench):
    bench.plan(3, rounds=4, timeout=1, max_wait=1)
    bench.schedule(fault(1, 1, "train", "never"), fault(2, 1, "train", "never"))
    bench.start()
    assert 3 in bench.finish().values()
    assert summary(bench.out)["lost_nodes"] == [1, 2]


def test_a_start_that_failed_does_not_block_its_folder(bench):
    bench.plan(1, rounds=1)
    bench.start(model=f"{SCRIPTED}:missing", environment={"LOCAL_RANK": "1"})
    assert bench.finish() == {0: 2}
    bench.start(rounds=2)
    assert bench.finish() == {0: 0}
    assert summary(bench.out)["rounds"] == 2


def test_a_thawed_node_is_linked_and_mixed_in_again(bench, charts):
    bench.plan(4, rounds=24, timeout=TIMEOUT)
    bench.schedule(fault(1, 2, "sketch", "freeze"), pace=0.1)
    bench.start()
    until(lambda: len(bench.records(0)) >= 6)
    bench.process(1).resume()
    assert set(bench.finish().values()) == {0}
    assert 1 not in bench.records(0)[4]["mixed"]
    assert 1 in bench.records(0)[-1]["mixed"]
    assert any(record["skipped"] for record in bench.records(1))


def test_a_killed_node_is_restarted_from_its_checkpoint(bench):
    bench.plan(3, rounds=8, timeout=10, restarts=2)
    bench.schedule(fault(0, 2, "pull", "kill"), fault(0, 5, "sketch", "raise"))
    bench.start()
    assert set(bench.finish().values()) == {0}
    assert_unharmed(bench, [1, 2], 8)
    assert [record["round"] for record in bench.records(0)] == list(range(8))
    assert bench.records(1)[-1]["mixed"] == [0, 2]
    assert bench.log(0).count("restarting") == 2


def test_a_full_disk_is_named_and_the_last_state_survives(bench, charts):
    bench.plan(2, rounds=6, timeout=1)
    bench.schedule(fault(1, 3, "train", "go"))
    bench.start()
    until(bench.fired)
    bench.process(1).rlimit(resource.RLIMIT_FSIZE, (400, 400))
    (bench.folder / "go").touch()
    assert 3 in bench.finish().values()
    assert "cannot write" in bench.log(0) + bench.log(1)
    kept = bench.records(1)
    assert len(kept) == 3
    # Node 0 has gone on to the end without it, and links with nobody again, even if it is slow.
    bench.schedule(*bench.faults, fault(0, 0, "load", "leave"))
    bench.start(0, resume=True)
    until(bench.fired)
    bench.start(1, resume=True, timeout=3, max_wait=3)
    until(lambda: not bench.nodes[1].is_alive())
    (bench.folder / "leave").touch()
    assert bench.finish() == {0: 3, 1: 1} and "reached none of its neighbours" in bench.log(1)
    result = summary(bench.out)
    assert [result[key] for key in ("status", "lost_nodes", "isolated_nodes")] == [
        "degraded",
        [1],
        [0],
    ]
    assert bench.records(1) == kept


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": f"{SCRIPTED}:wider"}, "model shapes"),
        ({"sketch_size": 2000}, "--sketch-size"),
        ({"run_id": "another"}, "--run-id"),
    ],
)
def test_a_node_that_does_not_fit_is_refused_by_name_on_both_sides(bench, change, named):
    bench.plan(3, rounds=3)
    bench.start(0, 2)
    bench.start(1, out=bench.folder / "elsewhere", **change)
    assert bench.finish() == {0: 0, 1: 2, 2: 0}
    assert all(named in bench.log(rank) for rank in range(3))
    assert_unharmed(bench, [0, 2], 3)


def test_a_node_with_another_secret_gets_nothing(bench):
    secret = os.urandom(8).hex()
    bench.plan(3, rounds=2, timeout=TIMEOUT)
    bench.start(0, 2, environment={"PEERFL_SECRET": secret})
    bench.start(1, environment={"PEERFL_SECRET": "a guess"})
    bench.finish()
    assert_unharmed(bench, [0, 2], 2)
    assert bench.records(1) == [] and summary(bench.out)["lost_nodes"] == [1]
    assert all("the secrets differ" in bench.log(rank) for rank in range(3))
    files = [path for path in bench.folder.rglob("*") if path.is_file()]
    assert not any(secret.encode() in path.read_bytes() for path in files)


def test_nodes_that_never_meet_fail_in_their_first_round_and_name_the_cause(bench, charts):
    bench.plan(2, rounds=5, timeout=3)
    for rank in (0, 1):
        bench.start(rank, out=bench.folder / str(rank), environment={"PEERFL_SECRET": str(rank)})
    assert bench.finish() == {0: 1, 1: 1}
    for rank in (0, 1):
        assert re.search("reached none of its neighbours: .*the secrets differ", bench.log(rank))
        assert summary(bench.folder / str(rank))["status"] == "failed"
        assert not (bench.folder / f"{rank}/node-{rank}/rounds.jsonl").read_text()


def test_a_second_node_of_one_rank_is_named_by_all_and_disturbs_nobody(bench):
    bench.plan(2, rounds=3)
    bench.schedule(fault(0, 1, "train", "go"))
    bench.start()
    until(bench.fired)
    first, elsewhere = bench.nodes[1], bench.folder / "elsewhere.txt"
    elsewhere.write_text(f"127.0.0.1:{bench.ports[0]}\n127.0.0.1:{free_port()}\n")
    for peers in (bench.options["peers"], elsewhere):  # on the same host, and on another
        bench.start(1, peers=peers, out=bench.folder / "second")
        until(lambda: not bench.nodes[1].is_alive())
        assert bench.nodes[1].exitcode == 2
    bench.nodes[1] = first
    (bench.folder / "go").touch()
    assert bench.finish() == {0: 0, 1: 0}
    assert_unharmed(bench, [0, 1], 3)
    assert "two nodes were started with --rank 1" in bench.log(0)
    for words in ("node have --rank 1?", "has --rank 1 there", "was started with --rank 1"):
        assert words in bench.log(1)


def test_a_node_that_hangs_alone_on_its_host_is_ended_and_reported(bench):
    bench.plan(1, rounds=3, timeout=1.5, max_wait=1.5)
    bench.schedule(fault(0, 1, "train", "never"))
    bench.start()
    assert bench.finish() == {0: 1} and "was stuck, and was ended" in bench.log(0)
    assert summary(bench.out)["lost_nodes"] == [0]


def test_a_restart_says_what_ended_the_node(bench):
    bench.plan(1, rounds=3, restarts=1)
    bench.schedule(fault(0, 1, "train", "raise"))
    bench.start()
    assert bench.finish() == {0: 0}
    assert "ZeroDivisionError" in bench.log(0)


def test_no_garbage_collection_walks_all_of_torch_while_heartbeats_are_due(bench):
    bench.plan(1, rounds=1, model=f"{SCRIPTED}:Counting")
    bench.start()
    assert bench.finish() == {0: 0}, bench.log(0)
    assert int((bench.folder / "objects").read_text()) < 20_000  # torch has ten times that


def test_a_round_longer_than_every_limit_is_no_hang_while_batches_pass(bench):
    bench.plan(1, rounds=1, timeout=1.5, max_wait=1.5, batch_size=2)
    bench.schedule(pace=0.3)
    bench.start()
    assert bench.finish() == {0: 0}
