"""Whole nodes in this process: the real worker and mesh, on links in memory, in virtual time."""

import logging
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import torch

from peerfl.config import Config
from peerfl.launch import worker
from peerfl.launch.processes import Seat
from peerfl.network.addresses import Endpoint
from peerfl.network.channel import Status
from peerfl.network.mesh import Mesh
from peerfl.results.entry import enter
from peerfl.results.folder import NodeFolder
from peerfl.topology import Topology
from tests.support import scripted
from tests.support.harness import records
from tests.support.virtual_time import Scheduler, VirtualClock

TASK = {"model": "model", "dataset": "data", "rule": "Rule"}
REDIAL_SECONDS = 0.1


@dataclass
class Message:
    tensor: torch.Tensor
    received: bool = False


class MemoryLink:
    """One end of an edge. As over gloo, a send is done only once it has been received."""

    moved, streaming, fault = 0, False, None

    def __init__(self, scheduler):
        self._wait, self._statuses, self._messages = scheduler.wait, deque(), deque()
        self.other, self.closed = None, False
        self.invitation = self.their_invitation = -1

    @property
    def _is_broken(self):
        return self.closed or self.other.closed

    def tell(self, stage, blocked):
        if not self.closed:
            self.other._statuses.append(Status(stage, self.invitation, blocked))

    def statuses(self):
        while True:
            self._wait(lambda: self._statuses or self._is_broken)
            if self.closed or not self._statuses:
                return
            yield self._statuses.popleft()

    def send(self, tensor):
        self.other._messages.append(message := Message(tensor))
        return message

    def receive(self, buffer):
        return buffer

    def wait(self, transfer):
        if isinstance(transfer, Message):
            self._wait(lambda: transfer.received or self._is_broken)
            done = transfer.received
        else:
            self._wait(lambda: self._messages or self._is_broken)
            if done := not self._is_broken:
                message = self._messages.popleft()
                transfer.copy_(message.tensor.view_as(transfer))
                message.received = True
        if not done:
            self.close()
        return done

    def close(self, fault=None):
        self.closed = True


class MemoryChannel:
    """Dials the contacts of lower rank, whenever they run and have no link to us."""

    def __init__(self, node, contacts, nodes, is_remote):
        self._node, self._contacts, self._nodes = node, contacts, nodes
        self.is_remote = is_remote
        self._scheduler, self._threads = node.clock.scheduler, []

    def start(self, serve, refuse):
        self._serve, self._node.channel = serve, self
        for peer in self._contacts:
            if peer < self._node.rank:
                self._spawn(self._keep_dialing, peer)

    def name(self, rank):
        return f"node {rank}"

    def diagnosis(self):
        return "nobody answers"

    def stop(self):
        self._node.channel = None

    def join(self):
        for thread in self._threads:
            thread.join()

    def _spawn(self, target, *args):
        self._threads.append(self._node.clock.Thread(target, args))
        self._threads[-1].start()

    def _keep_dialing(self, peer):
        while self._node.channel:
            other = self._nodes[peer]
            if other.channel and not (other.clock.halted or other.is_cut or self._node.is_cut):
                ours, theirs = self._node.new_link(), other.new_link()
                ours.other, theirs.other = theirs, ours
                other.channel._spawn(other.channel._serve, self._node.rank, theirs)
                self._serve(peer, ours)
            self._scheduler.sleep(REDIAL_SECONDS)


class Process:
    """What would be a node's process. `timeouts` has the round of each wait that it gave up."""

    def __init__(self, rank, scheduler):
        self.rank, self.clock, self.link_type = rank, VirtualClock(scheduler), MemoryLink
        self.thread, self.channel, self.round = None, None, 0
        self.links, self.timeouts, self.is_cut = [], [], False

    def new_link(self):
        self.links.append(self.link_type(self.clock.scheduler))
        return self.links[-1]

    def freeze(self):
        self.clock.halted = True

    def thaw(self):
        self.clock.halted = False

    def kill(self):
        self.freeze()
        self.cut()

    def cut(self):
        self.is_cut = True
        for link in self.links:
            link.close()


class Network(ExitStack):
    """Like a `Bench`, with the same task and the same faults."""

    def __init__(self, out):
        super().__init__()
        self.out, self.scheduler, self.released = out, Scheduler(), set()
        self.faults, self.pace, self.is_remote = [], 0, False
        self.until = self.scheduler.run_until

    def __enter__(self):
        log = logging.getLogger("peerfl")
        log.addFilter(self._note_timeout)
        self.callback(log.removeFilter, self._note_timeout)
        self.callback(torch.set_num_threads, torch.get_num_threads())
        self.enter_context(patch.object(worker, "connect", self._connect))
        self.enter_context(patch.object(scripted, "strike", self._strike))
        self.callback(self.scheduler.end)
        return self

    def plan(self, nodes, **options):
        task = {option: f"{scripted.__name__}:{name}" for option, name in TASK.items()}
        self.options = task | {"nodes": nodes, "out": self.out, "threads": 1} | options
        self.nodes = [Process(rank, self.scheduler) for rank in range(nodes)]

    def schedule(self, *faults, pace=0):
        """A fault whose action is any other word holds until that word is in `released`."""
        self.faults, self.pace = list(faults), pace

    def start(self, *ranks, **changes):
        for node in [self.nodes[rank] for rank in ranks] or self.nodes:
            node.thread = node.clock.Thread(self._work, (node, Config(**self.options | changes)))
            node.thread.start()

    def fired(self):
        return not self.faults

    def finish(self):
        """Runs until all have ended or are halted. Returns the ranks that wrote their model."""
        started = [node for node in self.nodes if node.thread]
        self.until(lambda: all(node.clock.halted or not node.thread.is_alive() for node in started))
        assert self.fired()
        return [node.rank for node in started if NodeFolder(self.out, node.rank).finished]

    def records(self, rank):
        return records(self.out, rank)

    @property
    def _current(self):
        return next(node for node in self.nodes if node.clock is self.scheduler.current.clock)

    def _work(self, node, config):
        folder = NodeFolder(self.out, node.rank)
        with enter(config, folder):
            worker.work(config, Endpoint(node.rank, None, [], self.out, b""), folder, Seat(0, 1, 0))

    def _connect(self, config, endpoint, *_):
        node, topology = self.nodes[endpoint.rank], Topology.of(config)
        contacts = topology.contacts(node.rank)
        channel = MemoryChannel(node, contacts, self.nodes, self.is_remote)
        mesh = Mesh(config, node.rank, channel, contacts, node.clock)
        mesh.leave = partial(self._leave, node, mesh.leave)
        return mesh, topology

    def _leave(self, node, leave, round):
        leave(round)
        node.round = round + 1

    def _note_timeout(self, record):
        if "going on without it" in record.getMessage():
            self._current.timeouts.append(self._current.round)
        return True

    def _strike(self, phase):
        node = self._current
        for fault in list(self.faults):
            if (fault["rank"], fault["round"], fault["phase"]) == (node.rank, node.round, phase):
                self.faults.remove(fault)
                self._act(node, fault["action"])
        if phase == "train" and self.pace:
            self.scheduler.sleep(self.pace)

    def _act(self, node, action):
        if action in ("kill", "freeze", "cut"):
            getattr(node, action)()
            self.scheduler.sleep(0)
        elif isinstance(action, str):
            self.scheduler.wait(lambda: action in self.released)
        else:
            self.scheduler.sleep(action)
