"""The exchange over one world group, a batch of operations a step, as NCCL needs it.

NCCL has no tags and pairs operations by their order. Every node posts its edges in one global
order, and on an edge the lower rank sends first. The earliest unfinished operation is then next
in line at both its ends, so no graph can deadlock. A lost node ends the run.
"""

import logging
import os
from collections.abc import Collection
from datetime import timedelta
from urllib.parse import unquote, urlparse

import torch
import torch.distributed as dist

from peerfl.config import Config
from peerfl.errors import InputError
from peerfl.network.addresses import Endpoint
from peerfl.network.heartbeat_ring import HeartbeatRing
from peerfl.network.parameters import Parameters
from peerfl.network.step import Step

log = logging.getLogger("peerfl")


def ordered(rank: int, sends: Collection[int], receives: Collection[int]) -> list[tuple[int, int]]:
    """This node's (sender, receiver) pairs, in the global order."""
    pairs = [(rank, j) for j in sends] + [(j, rank) for j in receives]
    return sorted(pairs, key=lambda pair: (min(pair), max(pair), pair[0]))


class Batched:
    def __init__(
        self,
        backend: str,
        endpoint: Endpoint,
        config: Config,
        parameters: Parameters,
        device: torch.device,
    ) -> None:
        rank = endpoint.rank
        self.rank, self.device = rank, device
        timeout = timedelta(seconds=config.max_wait)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or NCCL puts every rank's buffers on GPU 0
        self._owns_world = not dist.is_initialized()
        if self._owns_world:
            url, store = urlparse(endpoint.rendezvous), None
            if url.scheme == "file":  # torch would take a path with a space in it as quoted
                store = dist.FileStore(unquote(url.path), config.nodes)
            method = None if store else endpoint.rendezvous
            dist.init_process_group(backend, method, timeout, config.nodes, rank, store)
        self._group = dist.new_group(backend=backend, timeout=timeout)
        # This also makes NCCL's communicator, which a batch between a few ranks cannot.
        ours = torch.tensor(list(parameters.digests()), dtype=torch.uint8, device=device)
        everyone = [torch.empty_like(ours) for _ in range(config.nodes)]
        dist.all_gather(everyone, ours, self._group)
        for peer, theirs in enumerate(everyone):
            if difference := parameters.difference(bytes(theirs.tolist())):
                raise InputError(f"node {rank}: refused node {peer}: {difference}")
        self._heartbeat_ring = None
        try:
            if len(endpoint.addresses) > 1:
                self._heartbeat_ring = HeartbeatRing(config, endpoint, self._abandon)
        except OSError as error:
            log.warning(
                f"node {rank}: cannot reach the next node's port ({error}), so a lost node "
                "will stall the run for --max-wait"
            )

    def _abandon(self, lost: int) -> None:
        """Nothing wakes a thread that waits on NCCL, so the process ends, as on NCCL's timeout."""
        log.error(f"node {self.rank}: node {lost} is lost, and NCCL cannot go on without it")
        os._exit(1)

    def starting_round(self, ours: int) -> int:
        earliest = torch.tensor([ours], device=self.device)
        dist.all_reduce(earliest, dist.ReduceOp.MIN, self._group)
        return int(earliest)

    def require_link(self) -> None:
        """The world group has formed already."""

    def should_skip(self, round: int, neighbours: list[int]) -> bool:
        return False

    def rendezvous(self, round: int, neighbours: list[int]) -> None:
        pass

    def send_and_receive(self, step: Step) -> None:
        buffers = {
            j: torch.empty(step.size_from(j), dtype=step.dtype, device=self.device)
            for j in step.incoming
        }
        operations = [
            dist.P2POp(dist.isend, step.outgoing[receiver], receiver, self._group)
            if sender == self.rank
            else dist.P2POp(dist.irecv, buffers[sender], sender, self._group)
            for sender, receiver in ordered(self.rank, step.outgoing, buffers)
        ]
        for work in dist.batch_isend_irecv(operations) if operations else []:
            work.wait()
        step.sent = {j: message.nbytes for j, message in step.outgoing.items()}
        for j, buffer in buffers.items():
            step.received[j] = buffer.nbytes
            step.deliver(j, buffer)

    def absences(self, neighbours: list[int]) -> dict[int, str]:
        return {}

    def leave(self, round: int) -> None:
        pass

    def close(self, linger: bool) -> None:
        if linger:
            dist.barrier(self._group)
        if self._heartbeat_ring:
            self._heartbeat_ring.close(orderly=linger)
        if linger:
            dist.destroy_process_group(None if self._owns_world else self._group)
