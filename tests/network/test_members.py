"""Keys, the members file as people save it, and the graph that follows from it."""

import shutil
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

from peerfl.cli import main
from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.launch import joining
from peerfl.network.members import MemberList, read_members
from peerfl.topology import Topology
from scripts.federation import Federation

CLEAN = """members:
  - {name: alpha, certificate: keys/alpha.pem, address: "alpha.example.org:29400"}
  - {name: beta, certificate: keys/beta.pem}
  - {name: gamma, certificate: keys/gamma.pem, address: "[fd00::7]:29400", revoked: true}
"""


@pytest.fixture
def federation(tmp_path):
    federation = Federation(tmp_path)
    for address in ("127.0.0.1:1", None, "127.0.0.1:3"):
        federation.add(address)
    return federation


def member_list_of(federation, rank=0, **options):
    return MemberList(Config(**federation.options(rank), nodes=len(federation.rows), **options))


def test_keygen_writes_a_private_key_and_overwrites_nothing(tmp_path):
    arguments = ["keygen", "--name", "alpha", "--to", str(tmp_path / "keys")]
    made, key = CliRunner().invoke(main, arguments), tmp_path / "keys/alpha.key"
    content = key.read_text()
    assert made.exit_code == 0 and key.stat().st_mode & 0o777 == 0o600
    assert content.splitlines()[1] not in made.output
    again = CliRunner().invoke(main, arguments)
    assert again.exit_code == 2 and "exists" in again.output and key.read_text() == content
    assert CliRunner().invoke(main, [*arguments[:2], "../up", *arguments[3:]]).exit_code == 2
    if shutil.which("openssl"):
        command = ["openssl", "x509", "-noout", "-sha256", "-fingerprint", "-in"]
        printed = subprocess.check_output([*command, key.with_suffix(".pem")], text=True)
        assert printed.partition("=")[2] in made.output


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "# Our sites\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("name:", "Name:").replace("members", "MEMBERS").replace("true", "Yes"),
        CLEAN.replace("keys/", "keys\\").replace("alpha.example", "Alpha.Example"),
        CLEAN.replace("beta.pem}", "beta.pem, address: , revoked: false}"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(federation, text):
    federation.path.write_text(CLEAN)
    clean = read_members(federation.path)
    assert [(each.name, each.address, each.revoked) for each in clean] == [
        ("alpha", ("alpha.example.org", 29400), False),
        ("beta", None, False),
        ("gamma", ("fd00::7", 29400), True),
    ]
    federation.path.write_bytes(text.encode())
    assert read_members(federation.path) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("revoked", "revoke", r"yaml:4: unknown key 'revoke'; did you mean 'revoked'"),
        ("true", "maybe", "yaml:4: revoked must be true or false"),
        (" true", " ", "yaml:4: revoked must be true or false"),
        ("name: beta", "name: ALPHA", "yaml:3: ALPHA .* same name as alpha"),
        ("beta.pem", "alpha.pem", "same key as alpha"),
        ("beta.pem", "beta.key", "holds a private key"),
        ("beta.pem", "nobody.pem", "yaml:3: cannot read"),
        ("keys/beta.pem", "members.yaml", "not a certificate"),
        ("beta.pem", 'beta.pem, address: "alpha.example.org:29400"', "same address"),
        ("org:29400", "org", "yaml:2: expected host:port"),
        ('"alpha.example', '"https://alpha.example', "yaml:2: expected host:port"),
        ("name: beta, ", "", "needs a name"),
        ("{name: beta, certificate: keys/beta.pem}", "beta", "entry 2"),
        ("members:", "member:", "did you mean 'members'"),
        (CLEAN, "", "lists no members"),
    ],
)
def test_a_mistake_is_refused_by_line(federation, old, new, message):
    federation.path.write_text(CLEAN.replace(old, new))
    with pytest.raises(InputError, match=message):
        read_members(federation.path)


def test_a_file_cut_off_anywhere_loses_no_member_and_restores_none(federation):
    federation.revoke(2)
    member_list, whole, told = member_list_of(federation), federation.path.read_text(), []
    for length in range(0, len(whole), 3):
        federation.path.write_text(whole[:length])
        member_list.refresh(told.append)
        assert [each.revoked for each in member_list.members] == [False, False, True]
    assert told and all("keeping the last good list" in message for message in told)


def test_a_broken_file_is_named_once_and_a_late_certificate_is_picked_up(federation):
    member_list, told = member_list_of(federation), []
    federation.add(None)
    certificate = federation.folder / "keys/delta.pem"
    away = certificate.rename(federation.folder / "in-the-post")
    assert not member_list.refresh(told.append) and not member_list.refresh(told.append)
    away.rename(certificate)
    assert member_list.refresh(told.append) and member_list.contacts() == [1, 2, 3]
    assert len(told) == 2 and "delta.pem" in told[0] and "delta (node 3) is a new" in told[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": None}, "needs --key"),
        ({"key": "keys/alpha.pem"}, "not a private key"),
        ({"rank": 2}, "belongs to alpha"),
        ({"nodes": 5}, "leave --nodes out"),
        ({"topology": "ring"}, "full, er:P or a graph file"),
        ({"listen": "29400"}, "--listen: expected host:port"),
        ({"insecure": True}, "do not apply"),
    ],
)
def test_settings_that_do_not_go_with_members_are_refused(
    federation, monkeypatch, options, message
):
    monkeypatch.chdir(federation.folder)
    with pytest.raises(InputError, match=message):
        joining.gather(None, federation.options(0) | options)


def test_a_node_finds_its_rank_by_its_key(federation):
    assert joining.gather(None, federation.options(2)).rank == 2
    federation.revoke(2)
    with pytest.raises(InputError, match=r"gamma .* is revoked"):
        joining.gather(None, federation.options(2))
    federation.add(None, save=False)
    with pytest.raises(InputError, match="lists no certificate that belongs"):
        joining.gather(None, federation.options(3))


def test_members_without_an_address_have_no_edge_and_may_not_cut_the_graph(federation):
    federation.add(None)
    member_list = member_list_of(federation, 1)
    assert member_list.contacts() == [0, 2]
    assert [(a.name, b.name) for a, b in member_list.missing_edges()] == [("beta", "delta")]
    member_list.check_connected()
    (line := federation.folder / "line.txt").write_text("0 1\n1 3\n3 2\n")
    with pytest.raises(InputError, match=r"neither beta .* nor delta .* cut in two"):
        member_list_of(federation, topology=str(line)).check_connected()


def test_random_edges_do_not_depend_on_the_number_of_members(federation):
    few, many = (
        Topology.of(Config(members=federation.path, topology="er:0.3", nodes=n)) for n in (7, 40)
    )
    drawn = [many.adjacency(round) for round in range(5)]
    assert all((few.adjacency(round) == drawn[round][:7, :7]).all() for round in range(5))
    assert all((each == each.T).all() and not each.diagonal().any() for each in drawn)
    assert np.mean(drawn) * 40 / 39 == pytest.approx(0.3, abs=0.03)
    assert (drawn[0] != drawn[1]).any()
