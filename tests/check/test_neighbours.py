"""`peerfl check --members`, against real nodes and other checks."""

import re

from tests.support.harness import TASK, flags, free_port, until
from tests.support.sites import Members
from tests.support.tables import command


def arguments(members, rank, /, **changes):
    return ["check", *flags(**TASK | members.options(rank) | changes)]


def check(members, rank, /, status=0, **changes):
    return command(*arguments(members, rank, **changes), status=status)


def start_check(members, rank, **changes):
    members.bench.fork(rank, arguments(members, rank, wait=150, **changes))


def steps(output):
    return dict(re.findall(r"^(\w+) \(node \d\): (?:failed \()?([\w ]+)", output, re.MULTILINE))


def test_each_step_is_named_and_a_waiting_node_takes_no_harm(bench):
    members = Members(bench)
    members.plan(2, rounds=2)
    output = check(members, 1, status=1)
    assert steps(output) == {"alpha": "port"} and "only while it runs" in output
    members.start(0)
    until(lambda: members.links(0))

    output = check(members, 1, status=2, rounds=3)
    assert steps(output) == {"alpha": "setting"} and "--rounds" in output
    alpha, beta = members.rows
    third = members.rows[members.add(None, save=False)]
    copy = members.save([alpha | {"certificate": third["certificate"]}, beta], "copy.yaml")
    assert steps(check(members, 1, status=2, rounds=2, members=copy)) == {"alpha": "certificate"}
    # It listens meanwhile, and the node calls it with settings that differ.
    assert steps(check(members, 1, status=2, rounds=3, wait=150)) == {"alpha": "setting"}
    assert steps(check(members, 1, rounds=2, wait=150)) == {"alpha": "ok"}
    assert "does our node run already" in check(members, 0, status=1, rounds=2)

    members.start(1)
    assert bench.finish() == {0: 0, 1: 0}
    assert [record["mixed"] for record in bench.records(0)] == [[1], [1]]
    assert "differs" not in bench.log(0)


def test_checks_answer_each_other_before_any_node_runs(bench):
    members = Members(bench)
    members.plan(4, hidden=(2, 3))
    for rank in range(3):
        start_check(members, rank)
    start_check(members, 3, sketch_size=64)
    assert bench.finish() == {0: 2, 1: 2, 2: 0, 3: 2}
    assert steps(bench.log(0)) == {"beta": "ok", "gamma": "ok", "delta": "setting"}
    assert steps(bench.log(2)) == {"alpha": "ok", "beta": "ok"}
    assert "--sketch-size" in bench.log(1) and "untested" not in bench.log(1)
    assert "neither gamma (node 2) nor delta (node 3) has an address" in bench.log(2)


def test_what_needs_no_neighbour_to_be_up(bench):
    members = Members(bench)
    members.plan(3, hidden=(1, 2))
    output = check(members, 0)
    assert steps(output) == {"beta": "not tried", "gamma": "not tried"} and "untested" in output
    assert steps(check(members, 0, status=1, wait=1)) == {"beta": "waiting", "gamma": "waiting"}
    (bench.folder / "path.txt").write_text("0 1\n1 2\n")
    assert "cut in two" in check(members, 0, status=2, topology=bench.folder / "path.txt")
    assert "--wait needs --members" in command("check", "--wait", 5, status=2)
    # An address that is not this machine's; binding it sends nothing.
    assert "add --listen" in check(members, 0, status=2, listen=f"192.0.2.1:{free_port()}")
