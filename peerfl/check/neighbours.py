"""Tries each neighbour as a run would, and answers the neighbours that try us meanwhile."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc

from peerfl.build import make_handshake, make_rule
from peerfl.config import Config
from peerfl.defense import capabilities
from peerfl.jobs import make_job
from peerfl.learning.replica import make_replica
from peerfl.network.grpc.connector import UNREACHED
from peerfl.network.grpc.dialing import CHECKING, deadline, probe
from peerfl.network.grpc.handshake import Finding, Refused, is_check
from peerfl.network.grpc.listening import Listener, own_address
from peerfl.network.members import Member, MemberList

RETRY_SECONDS = 0.5
MAX_AT_ONCE = 64
UNSETTLED = (*UNREACHED, "waiting")
CALLED = Finding("ok", "it has called us, and its settings fit")


class Survey:
    def __init__(self, config: Config) -> None:
        self.member_list = member_list = MemberList(config)
        capabilities.require_enough_models(make_rule(config), config, member_list.topology)
        self.address, self._timeout = own_address(config, member_list), config.timeout
        # A new model, for the handshake compares the initial weights.
        replica = make_replica(config, make_job(config).model(member_list.rank), "cpu")
        self._handshake = make_handshake(config, member_list, replica)
        self._listener: Listener | None = None
        self._tried: dict[int, Finding] = {}
        self._callers: dict[int, Finding] = {}

    def listen(self) -> None:
        assert self.address
        self._listener = Listener(self.address, self.member_list, self._answer, self._timeout)

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def run(self, wait: float) -> Iterator[tuple[Member, Finding]]:
        """Yields each neighbour once: when both ways are settled, or after `wait` seconds."""
        end, pending = time.monotonic() + wait, self.member_list.contacts()
        with ThreadPoolExecutor(MAX_AT_ONCE) as pool:
            while pending:
                list(pool.map(self._try, pending))
                late = time.monotonic() >= end
                for j in [j for j in pending if late or self._is_settled(j)]:
                    pending.remove(j)
                    yield self.member_list.members[j], self._finding(j)
                if pending:
                    time.sleep(RETRY_SECONDS)

    def _try(self, peer: int) -> None:
        if peer not in self._tried or self._tried[peer].step in UNREACHED:
            self._tried[peer] = probe(self._handshake, peer)

    def _finding(self, peer: int) -> Finding:
        tried = self._tried[peer]
        return self._callers.get(peer, tried) if tried.step == "waiting" else tried

    def _is_settled(self, peer: int) -> bool:
        """We stay until it has called, or its own check would find nobody here."""
        step = self._finding(peer).step
        may_call = self._listener and self.member_list.own.address and step in ("ok", "setting")
        return step not in UNSETTLED and (peer in self._callers or not may_call)

    @property
    def port_is_proven(self) -> bool:
        return bool(self._callers)

    def _answer(
        self, entry: Member, requests: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        if entry.revoked:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "revoked")
        hello = b""
        with deadline(context.cancel), suppress(grpc.RpcError):
            hello = next(requests, b"")
        if not hello:
            return
        try:
            self._handshake.check(entry.rank, hello)
            finding = CALLED
        except Refused as refusal:
            finding = refusal.finding
        # Noted only once our answer is out, for we may end as soon as it is noted.
        context.add_callback(lambda: self._callers.update({entry.rank: finding}))
        if not is_check(hello):  # a node would take our hello for a link, or for a refusal
            context.abort(grpc.StatusCode.UNAVAILABLE, CHECKING)
        yield self._handshake.hello(entry.rank)
