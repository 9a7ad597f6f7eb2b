"""Two hosts, as network namespaces, each of which takes its own name for 127.0.1.1."""

import json
import subprocess
import sys

import pytest

from scripts.federation import Federation
from scripts.namespaces import Hosts, available
from tests.launch.test_hosts import ENVIRONMENT, all_succeed, host
from tests.support.harness import SCRIPTED, TASK, flags

pytestmark = pytest.mark.skipif(not available(), reason="cannot make network namespaces")
NAMES = ("alpha", "beta")
# Counts what passes the host's own eth0 until its input ends. The `huge` model is mostly ones.
CAPTURE = """
import json, select, socket, struct, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.bind(("eth0", 0))
print(flush=True)
size = plain = 0
while tap in select.select([tap, sys.stdin], [], [])[0]:
    packet = tap.recv(1 << 17)
    size, plain = size + len(packet), plain + (struct.pack("<f", 1) * 4 in packet)
print(json.dumps([size, plain]))
"""


def train(bench, hosts, *options, **shared):
    for i, own in enumerate(options):
        names = {name: "127.0.1.1" if j == i else hosts.address(j) for j, name in enumerate(NAMES)}
        settings = TASK | {"rounds": 1, "out": bench.out, "checkpoint_every": 0} | shared | own
        environment = ENVIRONMENT | {"no_proxy": "*"}
        bench.fork(i, ["node", *flags(**settings)], environment, host=host(bench, hosts, i, names))
    all_succeed(bench)
    assert [bench.records(rank)[0]["mixed"] for rank in range(2)] == [[1], [0]]


@pytest.mark.parametrize("insecure", [False, True])
def test_models_can_be_read_on_the_wire_only_under_insecure(bench, insecure):
    peers = bench.folder / "peers.txt"
    peers.write_text("alpha:29400\nbeta:29400\n")
    shared = {"peers": peers, "model": f"{SCRIPTED}:huge"} | (
        {"insecure": True} if insecure else {}
    )
    with Hosts(2) as hosts:
        capture = bench.popen(
            hosts.command(0, [sys.executable, "-c", CAPTURE]), stdin=subprocess.PIPE
        )
        capture.stdout.readline()
        if not insecure:  # the listed port is all that it needs
            hosts.only_dial_out(1, 29400)
        train(bench, hosts, {"rank": 0}, {"rank": 1}, **shared)
        size, plain = json.loads(capture.communicate()[0])
    assert size > 200_000 and bool(plain) == insecure


def test_a_member_is_reached_at_a_name_that_its_own_host_takes_for_loopback(bench):
    federation = Federation(bench.folder)
    for name in NAMES:
        federation.add(f"{name}:29400")
    with Hosts(2) as hosts:
        train(bench, hosts, federation.options(0), federation.options(1), max_wait=60)
