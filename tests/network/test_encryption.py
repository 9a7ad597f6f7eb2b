"""Links that leave the host: what the path sees of them, and what it can do to them."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import peerfl
from peerfl.network.addresses import LOOPBACK, Endpoint, listen
from peerfl.network.frames import Breach
from peerfl.network.gloo import records
from peerfl.network.gloo.connector import GlooChannel
from peerfl.network.gloo.handshake import GREETING, HELLO, Handshake, Refusal
from peerfl.network.gloo.records import Records
from peerfl.network.mesh import Mesh
from peerfl.network.parameters import Parameters
from peerfl.protocol.exchange import Step
from scripts.relay import Relay
from tests.support.harness import SCRIPTED, TASK, fault, free_port, outcome, until
from tests.support.wires import Tamperer, connected, flipped

DIALER, LISTENER = (Handshake(rank, Parameters({}), b"key") for rank in (1, 0))
HUGE = f"{SCRIPTED}:huge"
BALLAST = torch.ones(4).numpy().tobytes()  # all that `huge` holds besides 18 numbers


def shake(dialer=DIALER, listener=LISTENER, relay=None):
    """Each side's session or refusal, directly or through a relay of this class."""
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        server = stack.enter_context(listen(LOOPBACK, 0))
        port = server.getsockname()[1]
        port = stack.enter_context(relay(port)).port if relay else port
        near = stack.enter_context(socket.create_connection((LOOPBACK, port)))
        far = stack.enter_context(server.accept()[0])
        ends = pool.submit(dialer.dial, near, 0), pool.submit(listener.answer, far)
        return [end.exception() or end.result() for end in ends]


@pytest.mark.parametrize(
    ("relay", "insecure", "plain"),
    [
        (None, (False, False), True),
        (Relay, (False, False), False),  # both ends see loopback, as with an ssh tunnel
        (Relay, (True, False), False),
        (Relay, (False, True), False),
        (Relay, (True, True), True),
    ],
)
def test_a_link_is_plain_only_within_a_host_or_if_both_ends_opt_out(relay, insecure, plain):
    ends = replace(DIALER, insecure=insecure[0]), replace(LISTENER, insecure=insecure[1])
    assert [session.plain for session in shake(*ends, relay)] == [plain, plain]


def test_a_tunnel_needs_a_secret_though_every_address_is_loopback():
    for refusal in shake(replace(DIALER, secret=b""), replace(LISTENER, secret=b""), Relay):
        assert isinstance(refusal, Refusal) and "needs a secret" in str(refusal)


@pytest.mark.parametrize("index", [8, *(GREETING.size + i for i in (11, 12, 13, HELLO.size))])
def test_the_path_cannot_change_the_keys_or_turn_encryption_off(index):
    """The bytes are in the public key, the chunk size, `insecure`, the route and the signature."""

    class Flipper(Relay):
        passed = b""

        def _edit(self, data, answering):
            if not answering:
                return data
            start, self.passed = len(self.passed), self.passed + data
            return flipped(data, index - start) if start <= index < len(self.passed) else data

    refusal, _ = shake(replace(DIALER, insecure=True), LISTENER, Flipper)
    assert isinstance(refusal, Refusal) and "altered" in str(refusal)


class Wire(list):
    sendall = list.append


def sealed(session, *frames):
    writer = Records(Wire(), session)
    for frame in frames:
        writer.write(frame)
    return writer.connection


def opened(session, data):
    """The frames up to the first fault, and whether there was one."""
    near, far = connected()
    with near, far:
        far.sendall(data)
        far.shutdown(socket.SHUT_WR)
        reader, frames = Records(near, session), []
        try:
            while True:
                frames.append(reader.read())
        except (Breach, Refusal) as end:
            return frames, isinstance(end, Breach)


def test_only_the_next_record_of_this_link_and_direction_is_taken():
    dialer, listener = shake()
    one, two, three = sealed(dialer, b"one", b"two", b"three")
    assert opened(listener, one + two + three) == ([b"one", b"two", b"three"], False)
    reflected = sealed(listener, b"one", b"two")[1]
    of_another_link = sealed(shake()[0], b"one", b"two")[1]
    of_another_secret = sealed(replace(dialer, key_material=b"guess"), b"one", b"two")[1]
    altered = [flipped(two, index) for index in range(len(two))]
    for second in (one, three, reflected, of_another_link, of_another_secret, *altered):
        assert opened(listener, one + second + two + three) == ([b"one"], True)


def test_no_nonce_is_used_twice_under_a_key(monkeypatch):
    uses = []

    class Watched:
        def __init__(self, key):
            self.key, self.decrypt = key, AESGCM(key).decrypt

        def encrypt(self, nonce, *rest):
            uses.append((self.key, nonce))
            return AESGCM(self.key).encrypt(nonce, *rest)

    monkeypatch.setattr(records, "AESGCM", Watched)
    monkeypatch.setattr(records, "USES_PER_KEY", 5)
    for ends in (shake(), shake()):
        for writer, reader in (ends, ends[::-1]):
            data = b"".join(sealed(writer, *[b"same"] * 10))
            assert opened(reader, data) == ([b"same"] * 10, False)
    assert len(set(uses)) == len(uses) == 80
    assert len({key for key, _ in uses}) == 16


@pytest.mark.slow
def test_a_model_ahead_of_the_heartbeats_is_no_silence():
    """The relay's buffers hold the whole message, which takes two timeouts to drain."""
    config, message, got = peerfl.Config(nodes=2, timeout=2), torch.arange(100_000.0), []
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        listeners = [stack.enter_context(listen(LOOPBACK, 0)) for _ in range(2)]
        line = stack.enter_context(Relay(listeners[0].getsockname()[1], rate=100_000))
        meshes = []
        for rank in range(2):
            endpoint = Endpoint(rank, listeners[rank], [(LOOPBACK, line.port)], Path(), b"key")
            channel = GlooChannel(endpoint, Parameters({}), [1 - rank], chunk=16 << 10)
            meshes.append(Mesh(config, rank, channel, [1 - rank]))
            stack.callback(meshes[-1].close, linger=False)
        list(pool.map(lambda mesh: mesh.rendezvous(0, [1 - mesh.rank]), meshes))
        out = Step("model", {1: message}, [], len(message), message.dtype, None)
        into = Step("model", {}, [0], len(message), message.dtype, lambda _, m: got.append(m + 0))
        list(pool.map(Mesh.send_and_receive, meshes, [out, into]))
    assert len(got) == 1 and got[0].equal(message)


@pytest.fixture
def lines(bench):
    """Starts real nodes that reach each other only through relays, and returns those."""

    def start(nodes, **options):
        bench.plan(nodes, **options)
        bench.environment["PEERFL_SECRET"] = "members only"
        relays = [stack.enter_context(Tamperer(port)) for port in bench.ports]
        for rank in range(nodes):
            ports = [each.target if j == rank else each.port for j, each in enumerate(relays)]
            peers = bench.folder / f"peers-{rank}.txt"
            peers.write_text("".join(f"{LOOPBACK}:{port}\n" for port in ports))
            bench.start(rank, peers=peers)
        return relays

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    "options",
    [
        {"model": HUGE, "rule": "balance"},  # all send more than a socket holds, at once
        {"model": "tiny", "dataset": "demo", "rule": "peerguard", "compress": True},
    ],
)
def test_the_path_sees_no_model_and_the_result_is_the_simulations(bench, lines, options):
    options = options | {"rounds": 2, "max_samples": 64, "checkpoint_every": 0}
    relays = lines(3, **options)
    assert set(bench.finish().values()) == {0}
    peerfl.simulate(nodes=3, out=bench.folder / "simulated", threads=1, **TASK | options)
    assert outcome(bench.out, 3) == outcome(bench.folder / "simulated", 3)
    assert bench.records(0)[0]["mixed"] == [1, 2]
    for relay in relays[:2]:
        assert len(relay.seen) > 100_000 and BALLAST not in relay.seen
        # Nor any other pattern: in noise of this size, blocks of 8 bytes do not recur.
        blocks = [bytes(relay.seen[at : at + 8]) for at in range(10_000, 100_000, 8)]
        assert len(set(blocks)) == len(blocks)


@pytest.mark.parametrize(
    "change",
    [lambda data: flipped(data, len(data) // 2), lambda data: data + data],
    ids=["altered", "replayed"],
)
def test_a_tampered_model_is_dropped_and_recorded_and_the_link_returns(bench, lines, change):
    bench.schedule(fault(0, 1, "request", "go"))
    relay, _ = lines(2, model=HUGE, rounds=3, checkpoint_every=0)
    until(bench.fired)
    relay.size, relay.change = 10_000, change
    (bench.folder / "go").touch()
    assert bench.finish() == {0: 0, 1: 0}
    assert [record["mixed"] for record in bench.records(1)] == [[0], [], [0]]
    entry = bench.records(1)[1]["neighbours"]["0"]
    assert entry["verdict"] == "absent" and "altered, replayed" in entry["reason"]
    assert "node 0: we ended the link" in bench.log(1) and "altered, replayed" in bench.log(1)


def test_an_altered_heartbeat_is_logged_and_costs_no_round(bench, lines):
    bench.schedule(fault(0, 1, "train", "go"))
    relay, _ = lines(2, rounds=3)
    until(lambda: bench.fired() and bench.records(1))
    relay.change = lambda data: flipped(data, 0)
    until(lambda: "altered, replayed" in bench.log(1))
    (bench.folder / "go").touch()
    assert bench.finish() == {0: 0, 1: 0}
    assert [record["mixed"] for record in bench.records(1)] == [[0]] * 3


def test_a_second_node_of_one_rank_is_refused_on_an_encrypted_link(bench, lines):
    bench.schedule(fault(0, 1, "train", "go"))
    relay, _ = lines(2, rounds=3)
    until(bench.fired)
    first, peers = bench.nodes[1], bench.folder / "twin.txt"
    peers.write_text(f"{LOOPBACK}:{relay.port}\n{LOOPBACK}:{free_port()}\n")
    bench.start(1, peers=peers, out=bench.folder / "twin")
    assert until(lambda: bench.nodes[1].exitcode) == 2
    until(lambda: "another node was started with --rank 1" in bench.log(1))
    bench.nodes[1] = first
    (bench.folder / "go").touch()
    assert bench.finish() == {0: 0, 1: 0}
    assert [record["mixed"] for record in bench.records(0)] == [[1]] * 3
