"""Members behind a stalled line or a proxy, with a wrong clock, or with Debian's /etc/hosts."""

import datetime
import math
import os
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import psutil
import pytest
import torch
from cryptography import x509

from peerfl.errors import InputError
from peerfl.network import keys
from peerfl.network.addresses import bind_address
from peerfl.network.grpc.dialing import probe
from scripts.relay import Proxy, Relay
from tests.network.test_identity import Network, send
from tests.support.harness import free_port, until
from tests.support.sites import handshake_of


@pytest.fixture
def network(tmp_path, monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with ExitStack() as stack:
        yield Network(tmp_path, stack)


def kernels_patience(*ports):
    """For our connections at these ports, the seconds of stall after which the kernel ends each."""
    for each in psutil.Process().net_connections():
        if each.raddr and {each.laddr.port, each.raddr.port} & set(ports):
            with socket.socket(fileno=os.dup(each.fd)) as same:
                milliseconds = same.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
            yield milliseconds / 1000 or math.inf


@pytest.mark.slow
def test_a_stall_within_the_timeout_does_not_end_a_link(network):
    alpha, message = network.start(0, timeout=120), torch.arange(8e6)
    with Relay(network.port, rate=30e6) as line, ThreadPoolExecutor() as pool:
        copy = network.where_alpha(address=f"127.0.0.1:{line.port}")
        beta = network.start(1, members=copy, timeout=120)
        arrived = pool.submit(send, alpha, beta, message)
        until(lambda: len(line.seen) > 500_000)
        line.flowing.clear()
        stalled = not wait([arrived], timeout=1).done
        limits = list(kernels_patience(network.port, line.port))
        line.flowing.set()
        assert stalled and arrived.result()[0].equal(message)
    # Both ends, and the relay's two. Left to itself, gRPC sets 20 s at the listener's.
    assert len(limits) == 4 and min(limits) > 120
    assert line.connections == 1


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_proxy_is_used_with_or_without_its_scheme(network, monkeypatch, scheme):
    network.start(0)
    published = f"127.0.0.1:{free_port()}"  # only the proxy reaches it
    with Proxy(published, network.port) as proxy:
        monkeypatch.setenv("https_proxy", f"{scheme}127.0.0.1:{proxy.port}")
        assert network.probe(1, members=network.where_alpha(address=published)).step == "ok"


@pytest.mark.parametrize("exceptions", ["127.0.0.1", "127.0.0.0/8", "*"])
def test_no_proxy_is_honoured(network, monkeypatch, exceptions):
    network.start(0)
    monkeypatch.setenv("https_proxy", f"127.0.0.1:{free_port()}")
    assert network.probe(1).why.endswith("an HTTP proxy is set here")
    monkeypatch.setenv("no_proxy", exceptions)
    assert network.probe(1).step == "ok"


def test_a_proxy_that_was_not_used_is_not_blamed(network, monkeypatch):
    monkeypatch.setenv("https_proxy", f"socks5://127.0.0.1:{free_port()}")
    assert "we called directly" in network.probe(1).why
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert network.probe(1).why == f"nothing answers at 127.0.0.1:{network.port}"


def add_postdated(network, monkeypatch, address):
    """A member whose certificate starts in a week, as one from a clock that was ahead."""
    start = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=7)
    monkeypatch.setattr(keys, "VALID_FROM", start)
    return network.add(address), f"certificate is not valid until {start:%Y-%m-%d}"


def test_both_ends_name_a_callers_certificate_that_is_not_yet_valid(network, monkeypatch):
    rank, cause = add_postdated(network, monkeypatch, None)
    alpha = network.start(0)
    with pytest.raises(InputError, match=f"our {cause}.* clock"):
        network.start(rank, timeout=0.5).starting_round(0)
    until(lambda: f"its {cause}" in alpha.diagnosis())
    assert f"its {cause}" in probe(handshake_of(network, 0)[1], rank).why


def test_a_caller_names_a_listeners_certificate_that_is_not_yet_valid(network, monkeypatch):
    rank, cause = add_postdated(network, monkeypatch, f"127.0.0.1:{free_port()}")
    network.start(rank)
    step, why = probe(handshake_of(network, 1)[1], rank)
    assert step == "certificate" and f"its {cause}" in why and "list" not in why


def test_a_new_certificate_suits_a_clock_that_is_years_behind(tmp_path):
    pem = keys.generate("alpha", tmp_path)[1].read_bytes()
    assert x509.load_pem_x509_certificate(pem).not_valid_before_utc.year == 1970


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "::1", "localhost"])
def test_a_member_that_asks_for_loopback_listens_only_there(host):
    assert bind_address((host, 29400)) == (host, 29400)
