"""The handshake and the parsers behind it, against strangers and arbitrary bytes."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peerfl.network.gloo.connector import MAX_STRANGERS
from peerfl.network.gloo.handshake import (
    GREETING,
    HELLO,
    MAGIC,
    VERSION,
    Handshake,
    Mismatch,
    Refusal,
)
from peerfl.network.gloo.link import check_address, parse_status
from peerfl.network.parameters import NAMES, Parameters
from tests.support.harness import fault, until
from tests.support.wires import connected

TERMS = Parameters({"run_id": "one"})
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
# Plain noise rarely gets past the first bytes, so most inputs get a head start.
noise = st.builds(
    bytes.__add__,
    st.sampled_from([b"", MAGIC, GREETING.pack(MAGIC, VERSION, bytes(32))]),
    st.binary(max_size=40) | st.binary(min_size=HELLO.size + 32, max_size=HELLO.size + 170),
)


def feed(data, side):
    ours, theirs = connected()
    with ours, theirs:
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        side(ours)


class Tapped:
    """A socket that keeps what was sent."""

    def __init__(self, connection):
        self.connection, self.sent = connection, b""
        self.recv, self.settimeout = connection.recv, connection.settimeout
        self.getsockname, self.getpeername = connection.getsockname, connection.getpeername

    def sendall(self, data):
        self.sent += data
        self.connection.sendall(data)


def shake(dialer, listener, target=0):
    a, b = connected()
    taps = Tapped(a), Tapped(b)
    with a, b, ThreadPoolExecutor() as pool:
        ends = pool.submit(dialer.dial, taps[0], target), pool.submit(listener.answer, taps[1])
        return [end.exception() or end.result() for end in ends], [tap.sent for tap in taps]


def test_members_prove_themselves_without_sending_the_secret():
    results, sent = shake(Handshake(3, TERMS, b"the secret"), Handshake(0, TERMS, b"the secret"))
    assert [session.peer for session in results] == [0, 3]
    assert b"the secret" not in b"".join(sent)


@pytest.mark.parametrize(
    ("dialer", "target", "message"),
    [
        (Handshake(3, TERMS, b"other"), 0, "secrets differ"),
        (Handshake(3, TERMS, b""), 0, "secrets differ"),
        (Handshake(3, Parameters({"run_id": "two"}), b"key"), 0, "--run-id"),
        (Handshake(3, TERMS, b"key"), 1, "node 1"),
    ],
)
def test_both_sides_refuse_another_secret_run_or_rank(dialer, target, message):
    results, _ = shake(dialer, Handshake(0, TERMS, b"key"), target)
    assert all(isinstance(result, Refusal) and message in str(result) for result in results)


@pytest.mark.parametrize("name", NAMES)
def test_each_term_is_named_when_it_differs(name):
    other = Parameters(TERMS.values | {name: "different"})
    results, _ = shake(Handshake(1, other, b""), Handshake(0, TERMS, b""))
    assert all(isinstance(result, Mismatch) and name in str(result) for result in results)


def test_a_recording_opens_neither_side():
    dialer, listener = Handshake(1, TERMS, b"key"), Handshake(0, TERMS, b"key")
    _, (dialed, answered) = shake(dialer, listener)
    for recording in (dialed, answered):
        with pytest.raises(Refusal, match="secrets"):
            feed(recording, listener.answer)
        with pytest.raises(Refusal, match="secrets"):
            feed(recording, lambda connection: dialer.dial(connection, 0))


@quick
@given(noise, st.sampled_from([b"", b"key"]))
def test_arbitrary_bytes_get_only_a_refusal(data, secret):
    with pytest.raises(Refusal):
        feed(data, Handshake(0, TERMS, secret).answer)
    with pytest.raises(Refusal):
        feed(data, lambda connection: Handshake(1, TERMS, secret).dial(connection, 0))


@quick
@given(st.binary(min_size=8, max_size=8), st.sampled_from([0, 1, 2, 255]))
def test_a_status_is_refused_or_sane(head, flag):
    with suppress(Refusal):
        status = parse_status(head + bytes([flag]))
        assert struct.pack("!Iib", *status) == head + bytes([flag])
        assert status.invitation <= status.stage // 3


def address(host, length=136):
    return struct.pack("=Q", len(host)) + host + struct.pack("=Q", length) + bytes(152)


@quick
@given(st.binary(max_size=300) | st.builds(address, st.binary(), st.integers(0, 135)))
def test_a_malformed_address_never_reaches_gloo(data):
    check_address(address(b"another host"), address(b"ours"))
    with pytest.raises(Refusal):
        check_address(data, address(b"ours"))


def is_dropped(connection):
    connection.settimeout(60)
    with connection, suppress(ConnectionError):
        while connection.recv(4096):
            pass
    return True


def test_strangers_are_dropped_under_a_cap_and_keep_no_member_out(bench):
    bench.plan(2, rounds=6)
    bench.schedule(fault(0, 0, "train", "go"), pace=0.05)
    bench.environment["PEERFL_SECRET"] = "members only"
    bench.start(0)
    until(bench.fired)
    door, node = ("127.0.0.1", bench.ports[0]), bench.process(0)
    before = node.num_fds()
    idle = [socket.create_connection(door) for _ in range(4 * MAX_STRANGERS)]
    idle[-1].recv(1)  # the last one has been greeted, so all were taken in
    assert node.num_fds() - before < 2 * MAX_STRANGERS
    bench.start(1)
    for data in (b"GET / HTTP/1.1\r\n\r\n", MAGIC + bytes(500), b"p"):
        idle.append(socket.create_connection(door))
        idle[-1].sendall(data)
    assert all(map(is_dropped, idle))
    idle = [socket.create_connection(door) for _ in range(MAX_STRANGERS)]
    (bench.folder / "go").touch()
    assert bench.finish() == {0: 0, 1: 0}
    assert [record["mixed"] for record in bench.records(0)] == [[1]] * 6
    assert all(map(is_dropped, idle))
