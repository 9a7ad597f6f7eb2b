"""Members of a network on loopback: as processes, as meshes in this one, and a hostile one."""

import json
import queue
from contextlib import suppress
from itertools import repeat

import grpc

from peerfl.config import Config
from peerfl.network import frames
from peerfl.network.frames import CHUNK, GRANT, MIN_CHUNK, RECEIPT, SMALL, STATUS, pack
from peerfl.network.grpc import dialing
from peerfl.network.grpc.handshake import Handshake, chunk_size
from peerfl.network.members import MemberList
from peerfl.network.parameters import Parameters
from scripts.federation import Federation
from tests.support.harness import TASK, flags, free_port

ROUND, LARGE = 3, 6 * MIN_CHUNK
PART = bytes(MIN_CHUNK)
# For a round, the frames to send in place of a large message; and the reason to be recorded.
BREACHES = {
    "noise": (lambda r: [b"\xff" * 40], "unknown kind"),
    "nothing": (lambda r: [b""], "unknown kind"),
    "half a header": (lambda r: [pack(GRANT, r, 1)[:5]], "wrong size"),
    "a short message": (lambda r: [pack(SMALL, r, payload=b"abc")], "were due"),
    "a long chunk": (lambda r: [pack(CHUNK, r, 0, payload=PART * 200)], "wrong size"),
    "a short chunk": (lambda r: [pack(CHUNK, r, 0, payload=b"a")], "wrong size"),
    "a gap": (lambda r: [pack(CHUNK, r, 2**63, payload=PART)], "out of order"),
    "a repeat": (lambda r: [pack(CHUNK, r, 0, payload=PART)] * 2, "out of order"),
    "an old round": (lambda r: [pack(CHUNK, r - 1, 0, payload=PART)], "out of turn"),
    "a later round": (lambda r: [pack(SMALL, r + 1, payload=b"abc")], "out of turn"),
    "two grants": (lambda r: [pack(GRANT, r, 2**60)] * 3, "asked for"),
    "a false receipt": (lambda r: [pack(RECEIPT, r, 7)], "had not sent"),
    "false progress": (lambda r: [pack(STATUS, 3 * r + 2, r, 0, 2**50)], "impossible"),
    "a false goodbye": (lambda r: [pack(frames.GOODBYE, 99)], "unknown kind"),
    "heartbeats": (lambda r: repeat(pack(STATUS, 3 * r + 2, r, 0, 0), 10**6), "flooded"),
    "messages": (lambda r: repeat(pack(SMALL, r, payload=PART), 10**6), "sent"),
}


class Members(Federation):
    """Starts `peerfl node` for members, on a bench."""

    def __init__(self, bench):
        super().__init__(bench.folder)
        self.bench, self.ports = bench, []

    def plan(self, count, hidden=(), **options):
        for rank in range(count):
            self.enrol(listens=rank not in hidden)
        self.shared = TASK | {"out": self.bench.out, "threads": 1} | options

    def enrol(self, listens=True):
        self.ports.append(free_port())
        return self.add(f"127.0.0.1:{self.ports[-1]}" if listens else None)

    def start(self, *ranks, environment=None, **changes):
        for rank in ranks or range(len(self.rows)):
            arguments = ["node", *flags(**self.shared | self.options(rank) | changes)]
            self.bench.fork(rank, arguments, environment)

    def links(self, rank):
        path = self.bench.out / f"node-{rank}" / "links.json"
        return json.loads(path.read_text())["neighbours"] if path.exists() else {}


def handshake_of(federation, rank, parameters=None, **options):
    config = Config(**federation.options(rank) | {"nodes": 1} | options)
    return config, Handshake(MemberList(config), parameters or Parameters({}), chunk_size(config))


class Hostile:
    """A member with a valid key, which writes its frames by hand."""

    def __init__(self, handshake, victim):
        self._lines = queue.SimpleQueue()
        self._channel = dialing._channel(handshake, handshake.member_list.members[victim])
        method = self._channel.stream_stream(f"/{dialing.SERVICE}/{dialing.METHOD}")
        self._stream = method(frame for line in iter(self._lines.get, None) for frame in line)
        self.send([handshake.hello(victim)])

    def send(self, line):
        self._lines.put(line)

    def frames(self):
        """What the victim sends after its hello, until it hangs up."""
        with suppress(grpc.RpcError, StopIteration):
            next(self._stream)
            yield from map(frames.unpack, self._stream)
        self._lines.put(None)
        self._channel.close()
