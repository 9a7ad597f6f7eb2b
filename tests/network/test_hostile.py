"""Members with valid keys break the framing in every way, beside two real nodes."""

import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from peerfl.build import make_handshake
from peerfl.jobs import make_job
from peerfl.launch import joining
from peerfl.learning.replica import make_replica
from peerfl.network.frames import CHUNK, GRANT, MIN_CHUNK, SMALL, STATUS, pack
from peerfl.network.members import MemberList
from peerfl.network.presence import MEETING
from tests.support.harness import fault, until
from tests.support.sites import BREACHES, LARGE, PART, Hostile, Members

MB = 1 << 20
IDLE = pack(STATUS, 0, -1, 0, 0)
WAYS = BREACHES | {
    "a stall": (lambda r: [pack(CHUNK, r, 0, payload=PART)], "below --min-rate"),
    # gRPC itself refuses it at the header, and tells a listener only that the stream broke.
    "a huge frame": (lambda r: [pack(CHUNK, r, 0, payload=bytes(200 * MB))], None),
}


def misbehave(member, frames):
    """Takes part in a round until its sketch is asked for, and sends these in its place."""
    round = None
    for kind, fields, _ in member.frames():
        if kind == STATUS and round is None and fields[0] % 3 == MEETING:
            round = fields[0] // 3
            member.send([pack(STATUS, fields[0], round, 0, 0)])
        elif kind == STATUS:
            member.send([pack(STATUS, 3 * round + 1, round, 0, 0) if round is not None else IDLE])
        elif kind == SMALL:
            member.send([pack(SMALL, round, payload=bytes(2))])  # we need no catching up
        elif kind == GRANT:
            member.send(frames(round))


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def test_a_breach_ends_that_link_only_and_is_recorded(bench):
    members = Members(bench)
    options = {"rounds": 4, "timeout": 6, "min_rate": 1, "sketch_size": LARGE // 4}
    members.plan(2, **options, radius="norm", checkpoint_every=0)
    bench.schedule(fault(0, 0, "train", "go"), fault(1, 3, "train", "end"))
    members.start()
    until((bench.folder / "fired-0").exists)
    node = bench.process(0)
    before, cap = peak_bytes(node), node.memory_info().data + 1024 * MB  # threads' stacks count
    node.rlimit(resource.RLIMIT_DATA, (cap, cap))

    ranks = {members.enrol(listens=False): name for name in WAYS}
    until(lambda: len(members.links(0)) == len(ranks) + 1)
    with ThreadPoolExecutor(len(ranks)) as pool:
        ends = []
        for rank, name in ranks.items():
            config = joining.gather(None, members.shared | members.options(rank))
            replica = make_replica(config, make_job(config).model(rank), torch.device("cpu"))
            handshake = make_handshake(config, MemberList(config), replica)
            assert handshake.chunk == MIN_CHUNK
            ends.append(pool.submit(misbehave, Hostile(handshake, 0), WAYS[name][0]))
        until(lambda: all(each["reachable"] for each in members.links(0).values()))
        (bench.folder / "go").touch()
        assert [end.result() for end in ends] == [None] * len(ends)

    peak = peak_bytes(node)
    (bench.folder / "end").touch()
    assert bench.finish() == {0: 0, 1: 0}
    assert peak - before < 100 * MB
    assert [[record["mixed"] for record in bench.records(j)] for j in (0, 1)] == [
        [[1]] * 4,
        [[0]] * 4,
    ]
    links, entries = members.links(0), bench.records(0)[0]["neighbours"]
    for rank, name in ranks.items():
        assert entries[str(rank)]["verdict"] == "absent"
        if why := WAYS[name][1]:
            assert why in links[str(rank)]["faults"][0], name
            assert f"(node {rank}): we ended the link" in bench.log(0)
        else:
            assert "oversized" in links[str(rank)]["why"]
