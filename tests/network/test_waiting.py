"""Whom a node waits for, and how long. The nodes run in this process, in virtual time."""

import pytest

import peerfl
from tests.network.test_faults import assert_unharmed
from tests.support.harness import fault, outcome
from tests.support.memory import MemoryLink, Network

TIMEOUT = 5


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path / "out") as network:
        yield network


def timeouts(network):
    return [node.timeouts for node in network.nodes]


def test_nodes_in_memory_match_the_simulation(network, tmp_path):
    network.plan(4, rounds=3, topology="er:0.7", attack="gaussian", byzantine=0.25)
    network.start()
    assert network.finish() == [0, 1, 2, 3]
    simulated = peerfl.simulate(**network.options | {"out": tmp_path / "simulated"})
    assert outcome(network.out, 4) == outcome(simulated.out, 4)


@pytest.mark.parametrize("action", ["kill", "freeze"])
@pytest.mark.parametrize(
    ("victim", "phase"), [(0, "train"), (1, "sketch"), (2, "request"), (0, "pull"), (3, "mix")]
)
def test_a_node_that_stops_in_any_phase_costs_one_timeout(network, victim, phase, action):
    network.plan(4, rounds=6, timeout=TIMEOUT, checkpoint_every=0)
    network.schedule(fault(victim, 2, phase, action))
    network.start()
    healthy = sorted({0, 1, 2, 3} - {victim})
    assert network.finish() == healthy
    assert TIMEOUT < network.scheduler.now < 1.2 * TIMEOUT
    assert_unharmed(network, healthy, 6)
    for rank in healthy:
        records = network.records(rank)
        assert victim in records[1]["mixed"]
        assert records[-1]["neighbours"][str(victim)]["verdict"] == "absent"
        # None, if the victim's time ran out while this node waited for another.
        assert timeouts(network)[rank] in ([], [2], [3])
    assert any(timeouts(network))


def test_a_freeze_does_not_cascade_around_a_ring(network):
    network.plan(6, rounds=8, timeout=TIMEOUT, topology="ring")
    network.schedule(fault(0, 2, "request", "freeze"))
    network.start()
    assert network.finish() == [1, 2, 3, 4, 5]
    assert_unharmed(network, [1, 2, 3, 4, 5], 8, lambda rank: [rank - 1, rank + 1])


def test_a_long_round_is_not_a_death(network):
    network.plan(3, rounds=3, timeout=TIMEOUT)
    network.schedule(fault(1, 1, "train", 3 * TIMEOUT))
    network.start()
    assert network.finish() == [0, 1, 2]
    assert_unharmed(network, [0, 1, 2], 3)


@pytest.mark.parametrize("phase", ["train", "request"])
def test_a_live_but_stuck_node_is_skipped_until_it_has_caught_up(network, phase):
    network.plan(5, rounds=16, timeout=30, max_wait=TIMEOUT, topology="ring")
    network.schedule(fault(0, 2, phase, "release"), pace=0.2)
    network.start()
    network.until(lambda: min(len(network.records(rank)) for rank in (1, 4)) >= 7)
    network.released.add("release")
    assert network.finish() == [0, 1, 2, 3, 4]
    assert_unharmed(network, [1, 2, 3, 4], 16, lambda rank: [rank - 1, rank + 1])
    stuck, neighbour = network.records(0), network.records(1)
    assert timeouts(network)[1] == timeouts(network)[4] == [2]
    # What it sent for round 2 came late, and counts in no round.
    assert all(record["mixed"] == [2] for record in neighbour[2:7])
    assert stuck[2]["mixed"] == []
    assert all(record["skipped"] and record["accuracy"] is None for record in stuck[3:7])
    assert (stuck[-1]["mixed"], neighbour[-1]["mixed"]) == ([1, 4], [0, 2])


def test_a_latecomer_does_not_deadlock_a_round_that_has_begun(network):
    """Node 0 begins without node 2, and waits for node 1, which has met both."""
    network.plan(3, rounds=3, max_wait=1000)
    network.schedule(fault(2, 1, "train", "freeze"), fault(0, 1, "sketch", 0))
    network.start(1, 2, timeout=60)
    network.start(0, timeout=3)
    network.until(network.fired)
    network.nodes[2].thaw()
    assert network.finish() == [0, 1, 2]
    assert [network.records(rank)[1]["mixed"] for rank in range(3)] == [[1], [0, 2], [1]]


@pytest.mark.parametrize("nodes", [2, 4])
def test_a_thawed_node_is_mixed_in_again(network, nodes):
    network.plan(nodes, rounds=12, timeout=TIMEOUT)
    network.schedule(fault(1, 2, "sketch", "freeze"), pace=0.2)
    network.start()
    network.until(lambda: len(network.records(0)) >= 6)
    network.nodes[1].thaw()
    assert network.finish() == list(range(nodes))
    assert 1 not in network.records(0)[4]["mixed"]
    assert 1 in network.records(0)[-1]["mixed"]
    # On one neighbour's word alone it skips nothing, and that neighbour waits for it.
    assert any(record["skipped"] for record in network.records(1)) == (nodes > 2)


def mend(network, rank, at):
    network.until(lambda: network.scheduler.now > at)
    network.nodes[rank].is_cut = False


@pytest.mark.parametrize("nodes", [2, 4])
def test_an_outage_of_all_links_costs_no_round(network, nodes, caplog):
    network.is_remote = True
    network.plan(nodes, rounds=6, timeout=TIMEOUT, max_wait=100)
    network.schedule(*(fault(rank, 2, "train", "cut") for rank in range(nodes)))
    network.start()
    for rank in range(nodes):  # not all at once
        mend(network, rank, at=10 * TIMEOUT + rank)
    assert network.finish() == list(range(nodes))
    assert_unharmed(network, range(nodes), 6)
    assert caplog.text.count("all links are down") == nodes


def test_a_node_that_is_cut_off_keeps_its_rounds_and_costs_the_others_one_timeout(network):
    network.is_remote = True
    network.plan(4, rounds=30, timeout=TIMEOUT, max_wait=100)
    network.schedule(fault(3, 2, "train", "cut"), pace=1)
    network.start()
    mend(network, 3, at=4 * TIMEOUT)
    assert len(network.records(3)) == 2 and len(network.records(0)) >= 3 * TIMEOUT - 2
    assert network.finish() == [0, 1, 2, 3]
    assert_unharmed(network, [0, 1, 2], 30)
    assert timeouts(network) == [[2], [2], [2], []]
    assert network.records(3)[-1]["mixed"] == [0, 1, 2]


@pytest.mark.parametrize(("is_remote", "cost"), [(True, 40), (False, TIMEOUT)])
def test_the_last_node_alive_waits_once_and_on_one_host_for_no_outage(network, is_remote, cost):
    network.is_remote = is_remote
    network.plan(3, rounds=8, timeout=TIMEOUT, max_wait=40)
    network.schedule(fault(1, 2, "train", "kill"), fault(2, 2, "train", "freeze"))
    network.start()
    assert network.finish() == [0]
    assert cost < network.scheduler.now < cost + 1
    assert timeouts(network)[0] == [2, 2]


def test_an_outage_costs_one_wait_however_the_neighbours_change(network):
    network.is_remote = True
    network.plan(6, rounds=20, timeout=TIMEOUT, max_wait=40, topology="er:0.3")
    network.schedule(fault(0, 3, "train", "cut"))
    network.start()
    assert network.finish() == list(range(6))
    assert 40 <= network.scheduler.now < 41


def test_a_node_that_died_long_before_an_outage_is_not_waited_for_again(network):
    network.is_remote = True
    network.plan(3, rounds=20, timeout=TIMEOUT, max_wait=100)
    network.schedule(fault(2, 1, "train", "kill"), fault(1, 12, "train", "cut"), pace=1)
    network.start()
    mend(network, 1, at=50)
    assert network.finish() == [0, 1]
    assert_unharmed(network, [0, 1], 20)
    assert timeouts(network)[:2] == [[1], [1]]


def test_neighbours_that_have_finished_are_no_outage(network, caplog):
    network.is_remote = True
    network.plan(3, rounds=10, timeout=TIMEOUT, max_wait=40, topology="er:0.5")
    network.schedule(fault(2, 1, "train", "kill"), fault(0, 9, "train", 2 * TIMEOUT), pace=1)
    network.start()
    assert network.finish() == [0, 1]
    assert network.scheduler.now < 40 and "all links" not in caplog.text


class ClaimsTheEnd(MemoryLink):
    def tell(self, stage, blocked):
        super().tell(2_000_000, blocked)


@pytest.mark.parametrize("nodes", [2, 3])
def test_one_neighbours_claim_makes_nobody_skip(network, nodes):
    network.plan(nodes, rounds=5)
    network.schedule(pace=0.2)
    network.nodes[0].link_type = ClaimsTheEnd
    network.start(*range(1, nodes))
    network.start(0, max_wait=1)
    network.finish()
    records = network.records(1)
    assert [record["skipped"] for record in records] == [False] * 5
    assert [record["mixed"] for record in records] == [list(range(2, nodes))] * 5
    assert all(record["neighbours"]["0"]["verdict"] == "absent" for record in records)
