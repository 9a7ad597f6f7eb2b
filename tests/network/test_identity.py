"""Who gets a link, over real TLS on loopback, and what the others are told."""

import copy
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from peerfl.errors import InputError, PeerflError
from peerfl.network import keys
from peerfl.network.grpc.dialing import _explain, probe
from peerfl.network.parameters import Parameters
from peerfl.network.sites import Sites
from peerfl.protocol.exchange import Step
from scripts.federation import Federation
from scripts.relay import Proxy, Relay
from tests.support.harness import free_port, until
from tests.support.sites import handshake_of


class Network(Federation):
    """alpha listens; beta and gamma dial."""

    def __init__(self, folder, stack):
        super().__init__(folder)
        self.stack, self.port = stack, free_port()
        for address in (f"127.0.0.1:{self.port}", None, None):
            self.add(address)

    def start(self, rank, **options):
        site = Sites(*handshake_of(self, rank, **options), None)
        self.stack.callback(site.close, linger=False)
        return site

    def probe(self, rank, **options):
        return probe(handshake_of(self, rank, **options)[1], 0)

    def where_alpha(self, **changes):
        return self.save([self.rows[0] | changes, *self.rows[1:]], "copy.yaml")


@pytest.fixture
def network(tmp_path):
    with ExitStack() as stack:
        yield Network(tmp_path, stack)


def send(sender, receiver, message, round=0):
    """One round with one message. Returns what arrived."""
    got = []

    def take_part(site, outgoing, incoming):
        site.rendezvous(round, [*outgoing, *incoming])
        size, dtype = len(message), message.dtype
        site.send_and_receive(
            Step("model", outgoing, incoming, size, dtype, lambda _, m: got.append(m + 0))
        )
        site.leave(round)

    with ThreadPoolExecutor() as pool:
        sides = [sender, receiver], [{receiver.rank: message}, {}], [[], [sender.rank]]
        list(pool.map(take_part, *sides))
    return got


def test_a_stranger_is_told_the_likely_cause_and_gets_in_once_it_is_listed(network):
    alpha = network.start(0)
    stranger = network.add(None, save=False)
    theirs = network.save(network.rows, "theirs.yaml")
    step, why = network.probe(stranger, members=theirs)
    assert step == "certificate" and "does not list us" in why
    assert stranger not in alpha.channel.known()
    network.save()
    alpha.leave(0)
    assert network.probe(stranger).step == "ok"


def test_a_revoked_member_is_named_once_and_told(network, caplog):
    theirs = network.save(network.rows, "theirs.yaml")
    network.revoke(1)
    alpha = network.start(0)
    assert [network.probe(1, members=theirs).step for _ in range(3)] == ["expelled"] * 3
    assert caplog.text.count("refused beta (node 1): it is revoked") == 1
    with pytest.raises(InputError, match="revoked our certificate"):
        network.start(1, members=theirs).starting_round(0)
    assert alpha.channel.traffic(1) == {"bytes_sent": 0, "bytes_received": 0}


def test_a_member_cannot_take_anothers_rank_or_disturb_its_link(network, caplog):
    alpha, beta = network.start(0), network.start(1)
    link = until(lambda: alpha.channel._links.get(1))
    swapped = network.save([network.rows[i] for i in (0, 2, 1)], "swapped.yaml")
    for _ in range(2):
        impostor = network.start(2, members=swapped)
        until(lambda impostor=impostor: impostor.channel.finding(0).step == "certificate")
        assert impostor.rank == 1 and "first differs" in impostor.diagnosis()
    assert caplog.text.count("gamma (node 2): it claims the rank of beta (node 1)") == 1
    assert send(beta, alpha, torch.ones(3))[0].tolist() == [1, 1, 1]
    assert alpha.channel._links == {1: link}


def test_a_second_node_with_one_key_is_refused(network):
    alpha, beta = network.start(0, max_wait=5), network.start(1, max_wait=0.5)
    link = until(lambda: alpha.channel._links.get(1))
    with pytest.raises(InputError, match="another node with our key"):
        network.start(1).starting_round(0)
    assert not link.closed and beta.channel.finding(0).step == "ok"


def test_a_member_cannot_vouch_for_another_key(network):
    """gamma lists a certificate that may sign others, and signs one in beta's name."""
    _, handshake = handshake_of(network, 2)
    member_list, beta = (
        copy.copy(handshake.member_list),
        handshake.member_list.members[1].certificate,
    )
    own = member_list.own.certificate

    def sign(subject, key, ca):
        return (
            x509.CertificateBuilder(own.subject, subject, key.public_key(), 1 + ca)
            .not_valid_before(own.not_valid_before_utc)
            .not_valid_after(own.not_valid_after_utc)
            .add_extension(x509.BasicConstraints(ca, None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(keys.TLS_NAME)]), False)
            .sign(handshake.member_list.key, hashes.SHA256())
        )

    authority = sign(own.subject, member_list.key, ca=True)
    (network.folder / "keys/gamma.pem").write_bytes(authority.public_bytes(keys.PEM))
    alpha = network.start(0)
    member_list.key, member_list.rank = keys.read_key(keys.generate("other", network.folder)[0]), 1
    for subject in (beta.subject, x509.Name.from_rfc4514_string("CN=beta")):
        forged = replace(
            handshake.member_list.members[1], certificate=sign(subject, member_list.key, False)
        )
        member_list.members = [member_list.members[0], forged]
        assert probe(replace(handshake, member_list=member_list), 0).why.startswith(
            "it hung up on our cert"
        )
    assert alpha.channel.finding(1).step == "waiting"


def test_a_difference_in_settings_is_still_the_cause_once_that_member_has_gone(network):
    alpha = network.start(0, parameters=Parameters({"sketch_size": 5}))
    beta = network.start(1)
    until(lambda: beta.channel.finding(0).step == "setting")
    alpha.close(linger=False)
    with socket.create_server(("127.0.0.1", network.port)) as successor:
        for _ in range(2):  # so the first call has failed
            successor.accept()[0].close()
        with pytest.raises(InputError, match="--sketch-size"):
            beta.starting_round(0)


def test_a_probe_says_which_step_failed(network, monkeypatch):
    assert network.probe(1).step == "port"
    network.start(0)
    assert network.probe(1).step == "ok"
    step, why = network.probe(1, parameters=Parameters({"sketch_size": 5}))
    assert step == "setting" and "--sketch-size" in why
    keys.generate("other", network.folder)
    step, why = network.probe(1, members=network.where_alpha(certificate="other.pem"))
    assert step == "certificate" and "another certificate" in why
    with Relay(free_port()) as forwarder:  # with nothing behind it
        copy = network.where_alpha(address=f"127.0.0.1:{forwarder.port}")
        assert network.probe(1, members=copy).step == "port"
    with Proxy("elsewhere", network.port) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.port}")
        assert network.probe(1).step == "proxy"


def test_a_name_that_does_not_resolve_is_told_from_a_port(network):
    text = "errors resolving alpha.example.org:1: [field:hostname lookup error:address lookup]"
    error = SimpleNamespace(code=lambda: grpc.StatusCode.UNAVAILABLE, details=lambda: text)
    assert _explain(error, handshake_of(network, 1)[1].member_list.members[0]).step == "name"


def test_a_port_in_use_is_named(network):
    network.start(0)
    with pytest.raises(InputError, match=f"cannot listen on 127.0.0.1:{network.port}.* in use"):
        network.start(0)


def test_a_node_that_nobody_answers_does_not_set_out_alone(network):
    with pytest.raises(PeerflError, match=r"no neighbour came .* alpha \(node 0\): nothing answ"):
        network.start(1, max_wait=0.5).starting_round(0)


def test_a_model_crosses_a_proxy_unreadably_on_one_connection(network, monkeypatch):
    alpha, published = network.start(0), f"127.0.0.1:{free_port()}"  # only the proxy reaches it
    message = torch.tensor(list(b"my secret weights" * 4000), dtype=torch.uint8)
    with Proxy(published, network.port) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.port}")
        beta = network.start(1, members=network.where_alpha(address=published))
        assert send(alpha, beta, message)[0].equal(message)
        assert send(beta, alpha, message, round=1)[0].equal(message)
    assert len(proxy.seen) > 2 * len(message) and b"secret" not in proxy.seen
    assert proxy.connections == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "limits", "arrives"),
    [(100_000, {"max_wait": 2, "min_rate": 10}, True), (20_000, {"min_rate": 60}, False)],
)
def test_a_slow_link_outlasts_both_timeouts_and_a_trickle_does_not(network, rate, limits, arrives):
    alpha, message = network.start(0, timeout=2, **limits), torch.ones(100_000)
    with Relay(network.port, rate) as line:
        copy = network.where_alpha(address=f"127.0.0.1:{line.port}")
        # beta's low minimum makes the chunks small, so that alpha sees the trickle as one.
        beta = network.start(1, members=copy, timeout=2, **limits | {"min_rate": 5})
        assert bool(send(beta, alpha, message)) == arrives
        assert arrives or "--min-rate" in until(lambda: alpha.channel.faults.get(1))[0]


@pytest.mark.parametrize(("claims", "skips"), [((9, 0), False), ((9, 9), True)])
def test_a_node_skips_rounds_on_the_word_of_a_majority_only(network, claims, skips):
    alpha = network.start(0)
    for rank, round in enumerate(claims, 1):
        network.start(rank).leave(round - 1)
    until(lambda: alpha.stages() == {1: 3 * claims[0], 2: 3 * claims[1]})
    assert alpha.should_skip(0, [1, 2]) == skips


def test_contacts_that_had_no_edge_to_us_may_be_ahead(network):
    """With this seed, alpha's first edges are in a later round than the others have reached."""
    options = {"topology": "er:0.2", "seed": 0}
    alpha = network.start(0, **options)
    first = next(r for r in range(50) if alpha.member_list.topology.neighbours(0, r))
    for rank in (1, 2):
        network.start(rank, **options).leave(first - 1)
    until(lambda: alpha.stages() == {1: 3 * first, 2: 3 * first})
    assert first > 0 and not alpha.should_skip(0, [])


@pytest.mark.slow
def test_links_that_come_and_go_leave_no_threads_behind(network):
    alpha = network.start(0)

    def visit():
        beta = network.start(1)
        until(alpha.stages)
        beta.close(linger=False)
        until(lambda: alpha.channel.finding(1).step == "left")

    visit()
    before = threading.active_count()
    for _ in range(25):
        visit()
    until(lambda: threading.active_count() <= before + 2)  # gRPC's pool may keep a spare or two
