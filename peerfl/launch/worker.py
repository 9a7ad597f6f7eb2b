"""The training process of one real node."""

import os
from functools import partial

from peerfl.config import Config
from peerfl.data.checksum import DataChecksum
from peerfl.defense import capabilities
from peerfl.jobs import make_job
from peerfl.launch.control import Launch
from peerfl.launch.joining import share_of_host
from peerfl.learning.replica import make_replica
from peerfl.network.addresses import Endpoint
from peerfl.network.transport import Transport, connect, rejoin, run_exchange, skip_if_behind
from peerfl.node import machine
from peerfl.node.member import make_rule
from peerfl.node.node import Node, resume_together
from peerfl.node.warnings import announce, announce_gaps
from peerfl.results.entry import store_resumed_settings
from peerfl.results.folder import NodeFolder, extended_nodes
from peerfl.results.store import NodeStore
from peerfl.support import heartbeat, plugins


def work(config: Config, endpoint: Endpoint, folder: NodeFolder) -> None:
    device, rank = machine.claim(config, *share_of_host(config, endpoint)), endpoint.rank
    job = make_job(config)
    replica = make_replica(config, job.model(rank), device)
    capabilities.check(make_rule(config), config)
    speaks = os.environ.get("LOCAL_RANK", "0") == "0"  # a host's nodes share one terminal
    if speaks:
        announce(config, len(replica.parameters), folder)
    store = NodeStore(config, folder, durable=True)
    is_done = config.resume and _has_no_round_left(store)
    # Linked before the data loads, so that the neighbours know a slow start from a death.
    transport, topology = connect(config, endpoint, replica, folder, is_done)
    try:
        node = Node(config, rank, replica, job.shards([rank])[0], topology, store)
        if speaks:
            announce_gaps(node.perturbed, folder)
        job.keep_schema(folder.path.parent)
        with plugins.blame_users_frames("your code"):
            live(node, transport)
    except KeyboardInterrupt:
        if config.members:
            transport.close(linger=False)  # which says goodbye
        raise


def _has_no_round_left(store: NodeStore) -> bool:
    config, folder = store.config, store.folder
    if folder.finished and folder.model.exists():  # perhaps without any checkpoint
        return not extended_nodes(config, folder.path.parent)
    return store.has_last_round()


def live(node: Node, transport: Transport) -> None:
    config, folder, launch = node.config, node.store.folder, Launch.current()
    data = DataChecksum(config)
    data.check([folder])
    agree = partial(rejoin, config, transport, folder)
    first = resume_together([node], agree) if config.resume else transport.starting_round(0)
    store_resumed_settings(config, folder)
    data.note([folder])
    for round in range(first, config.total_rounds):
        heartbeat.beat()
        if launch and launch.stops_before(round):
            break
        if skip_if_behind(node.member, round, transport):
            node.skip(round)
            continue
        exchange = node.train(round)
        run_exchange(exchange, transport)
        node.finish(exchange)
    else:
        node.export()
    transport.close(linger=True)
