"""The same nodes in one process, all in step, handing each other tensors without a copy."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from peerfl.attacks.base import Knowledge
from peerfl.config import Config, settings
from peerfl.config.hub import pinned
from peerfl.data.checksum import DataChecksum
from peerfl.defense.vectors import mean_of
from peerfl.errors import InputError
from peerfl.jobs import Job, make_job
from peerfl.learning import own_code
from peerfl.learning.replica import make_replica
from peerfl.network.step import Step
from peerfl.node import machine
from peerfl.node.alone import compare_alone
from peerfl.node.defaults import with_model_defaults
from peerfl.node.kinds import node_kind
from peerfl.node.node import resume_together
from peerfl.node.preflight import preflight
from peerfl.node.training import TrainingNode
from peerfl.node.warnings import announce, announce_data, announce_limitations
from peerfl.protocol.exchange import Exchange
from peerfl.results.entry import lock_run, noting_a_stop
from peerfl.results.folder import NodeFolder, check_free, prepare
from peerfl.results.record import Record
from peerfl.results.store import NodeStore
from peerfl.results.summary import Summary, write_summary
from peerfl.support import plugins
from peerfl.topology import Topology

RECEIVERS = 4  # served together; their own models and sums must stay in the cache too


@dataclass(frozen=True)
class Result:
    """A finished simulation."""

    out: Path
    summary: Summary

    def records(self, rank: int) -> list[Record]:
        return list(NodeFolder(self.out, rank).records())

    def state_dict(self, rank: int) -> dict[str, Tensor]:
        return safetensors.torch.load_file(NodeFolder(self.out, rank).model)


def simulate(config: Config | str | Path | None = None, /, **options: Any) -> Result:
    """Runs a simulation from a Config or a YAML file, with any option as a keyword.

    An option that takes `file.py:name` also takes the function, class or module itself.
    """
    if isinstance(config, Config):
        return simulate(**config.model_dump(exclude_unset=True) | options)
    return run_simulation(settings.gather(Path(config) if config else None, options))


def run_simulation(config: Config, on_start: Callable[[Path], None] | None = None) -> Result:
    if config.peers or config.backend != "gloo":
        raise InputError("a simulation has no network, so --peers and --backend do not apply")
    if config.members:
        raise InputError("a simulation has no network, so --members does not apply")
    if config.processes > 1:
        raise InputError("a simulation is one process; use `peerfl run`, or give --processes 1")
    check_free(config)
    config = pinned(config)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        device = machine.claim(config.replace(threads=config.threads or 1), 1)
        plugins.forget()
        job = make_job(config := with_model_defaults(config))
        make = partial(_make_copy, job) if own_code.reuses_objects(config) else job.model
        module = preflight(job, make).module
        if not config.threads and (threads := machine.simulation_threads(module)):
            config = config.replace(threads=threads)  # kept, so that a resume rounds alike
            torch.set_num_threads(threads)
        del module
        ranks, topology = range(config.nodes), Topology.of(config)
        shards = job.shards(ranks)
        config = stack.enter_context(lock_run(config))
        out = config.out or Path()
        nodes = []
        for rank, shard in zip(ranks, shards, strict=True):
            replica = make_replica(config, make(rank), device)
            store = NodeStore(config, NodeFolder(out, rank))
            nodes.append(node_kind(config, rank)(config, rank, replica, shard, topology, store))
        folders, data = [node.store.folder for node in nodes], DataChecksum(config)
        data.check(folders)
        stack.enter_context(noting_a_stop(folders))
        if config.resume:
            resume_together(nodes)
        prepare(config, ranks)  # last, when nothing is left to refuse
        job.keep_schema(out)
        data.note(folders)
        for folder in folders:
            folder.forget_last_ending()
        announce_data(job, folders)
        announce(config, len(replica.parameters), nodes[0].store.folder)
        announce_limitations(nodes[0].triggered, nodes[0].store.folder)
        if on_start:
            on_start(out)
        with plugins.blame_users_frames("your code"):
            while nodes[0].round < config.total_rounds:
                _play(config, nodes)
        for node in nodes:
            node.export()
        compare_alone(nodes, job, make)
    return Result(out, write_summary(out))


def _make_copy(job: Job, rank: int) -> nn.Module:
    with plugins.blame("copying the model for each node"):
        return deepcopy(job.model(rank))


def _play(config: Config, nodes: list[TrainingNode]) -> None:
    exchanges = [node.train() for node in nodes]
    if config.omniscient:
        _reveal(nodes, exchanges)
    run_exchange(exchanges)
    for node, exchange in zip(nodes, exchanges, strict=True):
        node.finish(exchange)


def _reveal(nodes: list[TrainingNode], exchanges: list[Exchange]) -> None:
    honest = [each.context for each in exchanges if each.context.rank not in each.config.attackers]
    starts = {context.rank: context.start for context in honest}
    models = {context.rank: context.w for context in honest}
    knowledge = Knowledge(models, mean_of(list(starts.values())), starts)
    for node in nodes:
        if node.adversary:
            node.adversary.revealed = knowledge


def run_exchange(exchanges: list[Exchange]) -> None:
    """Drives the exchanges of all the ranks to their end."""
    for exchange in exchanges:
        exchange.copies_messages = False
    # Unlike zip, zip_longest runs every script to its end, which is where each node mixes.
    for steps in zip_longest(*(exchange.steps() for exchange in exchanges)):
        for first in range(0, len(steps), RECEIVERS):
            _deliver(steps, range(len(steps))[first : first + RECEIVERS])


def _deliver(steps: Sequence[Step], receivers: range) -> None:
    """The receivers take turns, so that a model that several pull is still in the cache."""
    for senders in zip_longest(*(steps[rank].incoming for rank in receivers)):
        for rank, sender in zip(receivers, senders, strict=True):
            if sender is not None:
                message = steps[sender].outgoing[rank]
                steps[sender].sent[rank] = message.nbytes
                steps[rank].received[sender] = message.nbytes
                steps[rank].deliver(sender, message)
