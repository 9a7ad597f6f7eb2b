"""A revocation holds whatever else is wrong with the save, and a resume keeps every rank."""

import json
import os
import random
import signal

import pytest
import torch

import peerfl
from peerfl.config import Config
from peerfl.network.members import MemberList
from peerfl.status import page
from peerfl.status.state import RunState
from scripts.federation import Federation
from tests.report.test_report import Page
from tests.status.test_status import samples, table, values
from tests.support.folders import NAMES, Site, link, meeting
from tests.support.harness import flags, until
from tests.support.sites import Members
from tests.support.tables import command

ALPHA = '  - {name: alpha, certificate: keys/alpha.pem, address: "127.0.0.1:1"}\n'
BETA = '  - {name: beta, certificate: keys/beta.pem, address: "127.0.0.1:2"}\n'
GAMMA = "  - {name: gamma, certificate: keys/gamma.pem}\n"
DELTA = "  - name: delta\n    certificate: keys/delta.pem\n"
REVOKED = GAMMA.replace("}", ", revoked: true}")
UNSENT = "  - {name: omega, certificate: keys/omega.pem}\n"
NEVER = 10_000


def file(*rows):
    return "members:\n" + "".join(rows)


WHOLE = file(ALPHA, BETA, GAMMA, DELTA)


@pytest.fixture
def federation(tmp_path):
    federation = Federation(tmp_path)
    for _ in range(4):
        federation.add(None)
    federation.path.write_text(WHOLE)
    return federation


def following(federation):
    """Returns a function that saves a text, and gives alpha's neighbours after that."""
    member_list = MemberList(Config(**federation.options(0), nodes=4))

    def save(text):
        federation.path.write_bytes(text if isinstance(text, bytes) else text.encode())
        member_list.refresh(lambda message: None)
        return member_list.topology.neighbours(0, 0)

    return save


@pytest.mark.parametrize(
    "text",
    [
        file(ALPHA, BETA, REVOKED, DELTA, UNSENT),
        file(ALPHA, BETA, REVOKED, DELTA, UNSENT.replace("keys", "~nobody-at-all")),
        file(ALPHA, BETA.replace("address", "adress"), REVOKED, DELTA),
        file(ALPHA, BETA.replace(":2", ""), REVOKED, DELTA),
        file(ALPHA, BETA, REVOKED.replace("gamma.pem", "gone.pem"), DELTA),
        file(ALPHA, BETA, REVOKED.replace("revoked", "revoke"), DELTA),
        file(ALPHA, BETA, REVOKED, DELTA, "  - {name: [omega\n"),
        file(ALPHA, BETA, REVOKED, DELTA, "}{ oops\n"),
        file(ALPHA, BETA, REVOKED, DELTA).replace("members", "member"),
        file(ALPHA, BETA, GAMMA, DELTA, REVOKED),
        file(DELTA, REVOKED, BETA, ALPHA),
    ],
)
def test_a_revocation_beside_another_fault_holds_for_good(federation, text):
    save = following(federation)
    assert save(text) == [1, 3]
    assert save(WHOLE) == [1, 3]


@pytest.mark.parametrize(
    ("text", "neighbours"),
    [
        (file(ALPHA, BETA, DELTA), [1, 3]),
        (file(ALPHA, BETA, "#" + GAMMA, DELTA), [1, 3]),
        (file(ALPHA, BETA, GAMMA), [1, 2]),
        (file(ALPHA, BETA, REVOKED.replace("true", "ture"), DELTA), [1, 3]),
        (file(ALPHA, BETA, REVOKED.replace(": true", ":true"), DELTA), [1, 3]),
        (file(ALPHA, BETA, REVOKED.replace("revoked", "banned"), DELTA), [1, 3]),
        (file(ALPHA, BETA, REVOKED.replace("}", ""), DELTA), [1, 3]),
        (file(ALPHA, BETA, REVOKED.replace("}", ", revoked: false}"), DELTA), [1, 3]),
        (file(ALPHA, BETA, REVOKED.replace("gamma.pem", "beta.pem"), DELTA), [3]),
        (file(ALPHA, BETA, GAMMA.replace("gamma.pem", "new.pem"), DELTA), [1, 3]),
        (WHOLE + "\trevoked: true\n", [1, 2]),
        (WHOLE + "revoked: [gamma]\n", [1, 3]),
        (WHOLE + "revoked: true\n", []),
        (file(ALPHA, BETA, REVOKED, DELTA).encode("utf-16"), []),
        ("", []),
    ],
)
def test_a_member_in_doubt_is_shut_out_until_the_file_is_mended(federation, text, neighbours):
    save = following(federation)
    assert save(text) == neighbours
    assert save(WHOLE) == [1, 2, 3]


def test_a_certificate_that_is_deleted_or_replaced_shuts_its_member_out(federation):
    save, pem = following(federation), federation.folder / "keys/gamma.pem"
    kept = pem.rename(federation.folder / "kept")
    assert save(WHOLE) == [1, 3]
    command("keygen", "--name", "gamma", "--to", federation.folder / "new")
    (federation.folder / "new/gamma.pem").rename(pem)
    assert save(WHOLE) == [1, 3]
    kept.replace(pem)
    assert save(WHOLE) == [1, 2, 3]


def test_no_half_written_file_expels_anyone_for_good(federation):
    whole = WHOLE.replace("}", ", revoked: off}") + "    revoked: false\n"
    save = following(federation)
    for length in range(0, len(whole), 2):
        save(whole[:length])
    assert save(whole) == [1, 2, 3]


@pytest.mark.slow
def test_no_slip_of_one_character_undoes_a_revocation(federation):
    draw = random.Random(0)
    for rank, text in ((2, file(ALPHA, BETA, REVOKED, DELTA)), (3, WHOLE + "    revoked: true\n")):
        for at in range(0, len(text), 2):
            federation.path.write_text(WHOLE)
            slip = draw.choice(["", "", " ", "\t", "\n", "x", ":", "-", ",", '"', "{", "}", "["])
            slipped = text[:at] + slip + text[at + draw.randrange(2) :]
            assert rank not in following(federation)(slipped), slipped


def contents(out):
    return {path: path.is_file() and path.read_bytes() for path in out.rglob("*")}


def refusals(federation, out, rank):
    """From `peerfl node --resume` and from `Peer`, neither of which may change the folder."""
    before, options = contents(out), federation.options(rank) | {"out": out, "max_wait": 1}
    said = command("node", *flags(**options, resume=True), status=2)
    with pytest.raises(peerfl.InputError) as raised:
        peerfl.Peer(torch.nn.Linear(2, 2), rule="sketchguard", **options)
    assert contents(out) == before
    return said, str(raised.value)


def released_folder(federation, links=None):
    """gamma's, as release 0.1.0 left it: with names in links.json, and no certificates."""
    site = Site(federation.folder / "run", 2, nodes=4, members=federation.path)
    site.links({j: link(NAMES[j]) for j in (0, 1, 3)} | (links or {}))
    site.record({j: meeting() for j in (0, 1, 3)})
    return site


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ((ALPHA, GAMMA, DELTA), "gamma is node 2"),
        ((ALPHA, BETA, DELTA, GAMMA), "gamma is node 2"),
        ((BETA, ALPHA, GAMMA, DELTA), "alpha is node 0"),
        ((ALPHA, BETA, GAMMA), "no longer lists it"),
    ],
)
def test_a_released_folder_is_not_resumed_with_other_ranks(federation, rows, cause):
    site = released_folder(federation)
    federation.path.write_text(file(*rows))
    assert all(cause in each for each in refusals(federation, site.out, 2))


def test_a_folder_is_not_resumed_with_another_members_key(federation):
    site = released_folder(federation)
    before, options = contents(site.out), federation.options(3) | {"out": site.out, "max_wait": 1}
    said = command("node", *flags(**options, resume=True), status=2)
    assert "delta (node 3), which has no run" in said and contents(site.out) == before
    federation.path.write_text(file(ALPHA, BETA, DELTA))
    assert all("is gamma's" in each for each in refusals(federation, site.out, 3))


def test_a_released_folder_keeps_its_revocations_and_may_have_members_renamed(federation):
    site = released_folder(federation, links={1: link("beta", "revoked")})
    federation.path.write_text(WHOLE.replace("name: alpha", "name: first"))
    config = Config(**federation.options(2), nodes=4, out=site.out, resume=True)
    assert MemberList(config).contacts() == [0]


@pytest.mark.slow
def test_a_running_site_shuts_members_out_shows_why_and_remembers(bench, charts):
    members = Members(bench)
    members.plan(3, rounds=NEVER, timeout=NEVER, max_wait=NEVER)
    bench.schedule(pace=0.05)
    (alpha, beta, gamma), out = members.rows, bench.folder / "beta"
    ours = members.save(name="ours.yaml")
    members.start(0, 2)
    members.start(1, members=ours, out=out)

    def records():
        path = out / "node-1/rounds.jsonl"
        return (
            [json.loads(line) for line in path.read_text().split("\n")[:-1]]
            if path.exists()
            else []
        )

    def next_rounds():
        """The neighbours in three rounds that begin after this call."""
        first = len(records()) + 2
        until(lambda: len(records()) >= first + 3)
        return {j for each in records()[first : first + 3] for j in each["neighbours"]}

    def is_rejected():
        return values(samples(out), "members_file_rejected") == [1]

    def stop(*ranks):
        for rank in ranks:
            os.kill(bench.nodes[rank].pid, signal.SIGTERM)
        until(lambda: not any(bench.nodes[rank].is_alive() for rank in ranks))

    until(lambda: records() and records()[-1]["mixed"] == [0, 2])
    members.save([alpha, beta], "ours.yaml")
    assert next_rounds() == {"0"} and is_rejected()
    assert "Suspended until it is mended: gamma" in command("status", out)
    assert "Suspended until it is mended: gamma" in page.Page().render(RunState(out), "")
    until(lambda: table(out)["gamma (node 2)"]["reachable"] == "no")

    ours.write_text("memb")
    until(lambda: values(samples(out), "members_suspended") == [2])
    done = len(records())
    members.save(name="ours.yaml")
    until(lambda: records()[-1]["mixed"] == [0, 2])
    assert not is_rejected() and sum(not each["neighbours"] for each in records()[done:]) <= 1

    unsent = {"name": "omega", "certificate": "omega.pem"}
    members.save([alpha, beta, gamma | {"revoked": True}, unsent], "ours.yaml")
    assert next_rounds() == {"0"}
    stop(1)
    command("report", out)
    text = Page(out / "report.html").text
    assert "members file of beta is rejected" in text and "omega.pem" in text
    assert "Revoked by beta: gamma." in text

    members.path = members.save([beta | {"name": "renamed"}, gamma], "ours.yaml")
    assert all("beta is node 1" in each for each in refusals(members, out, 1))

    members.save(name="ours.yaml")  # an older copy, in which gamma is a member
    members.start(1, out=out, resume=True)
    assert next_rounds() <= {"0"}
    until(lambda: records()[-1]["mixed"])
    assert next_rounds() == {"0"} and "stays so" in bench.log(1)
    stop(0, 1, 2)


@pytest.mark.slow
def test_a_site_whose_file_stays_unreadable_waits_and_then_stops(bench):
    members = Members(bench)
    members.plan(2, rounds=NEVER, timeout=NEVER, max_wait=NEVER)
    bench.schedule(pace=0.05)
    ours = members.save(name="ours.yaml")
    members.start(0)
    until(lambda: members.links(0))
    members.start(1, members=ours, max_wait=4)
    until(lambda: bench.records(1))
    ours.unlink()
    done = len(bench.records(1))
    until(lambda: not bench.nodes[1].is_alive())
    assert bench.nodes[1].exitcode == 2 and "was not mended" in bench.log(1)
    assert len(bench.records(1)) <= done + 1
