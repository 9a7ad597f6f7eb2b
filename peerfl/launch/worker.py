"""The training process of one real node."""

import gc
import logging
import os
from functools import partial

from peerfl.build import connect, make_rule
from peerfl.config import Config
from peerfl.data.checksum import DataChecksum
from peerfl.defense import capabilities
from peerfl.errors import PeerflError
from peerfl.jobs import Job, make_job
from peerfl.launch.control import Launch
from peerfl.launch.processes import Seat
from peerfl.learning.replica import Replica, make_replica
from peerfl.network.addresses import Endpoint
from peerfl.network.transport import Transport
from peerfl.node import machine
from peerfl.node.alone import compare_alone
from peerfl.node.kinds import node_kind
from peerfl.node.session import make_session
from peerfl.node.training import TrainingNode
from peerfl.node.warnings import announce, announce_data, announce_limitations
from peerfl.results.failures import record_failure
from peerfl.results.folder import NodeFolder
from peerfl.results.store import NodeStore
from peerfl.support import heartbeat, plugins, signals

log = logging.getLogger("peerfl")


def work(config: Config, endpoint: Endpoint, folder: NodeFolder, seat: Seat) -> None:
    device, rank = machine.claim(config, seat.on_host, seat.local_rank), endpoint.rank
    job = make_job(config)
    if not seat.meeting:
        replica = make_replica(config, job.model(rank), device)
        return _be_node(job, endpoint, folder, node_kind(config, rank), replica)
    from peerfl.launch.site import SiteNode, work_in_site

    def on_loss(cause: str) -> None:
        log.warning(f"node {rank}: {cause}")
        record_failure(folder, PeerflError(cause))

    lead = partial(_be_node, job, endpoint, folder, SiteNode)
    work_in_site(job, rank, seat, device, lead, on_loss)


def assist(config: Config, rank: int, seat: Seat) -> None:
    """Any process of a node but its first, which speaks for all."""
    from peerfl.launch.site import work_in_site

    device = machine.claim(config, seat.on_host, seat.local_rank)
    work_in_site(make_job(config), rank, seat, device, lambda _: None, lambda _: None)


def _be_node(
    job: Job, endpoint: Endpoint, folder: NodeFolder, kind: type[TrainingNode], replica: Replica
) -> None:
    config, rank = job.config, endpoint.rank
    capabilities.check(make_rule(config), config)
    speaks = os.environ.get("LOCAL_RANK", "0") == "0"  # a host's nodes share one terminal
    if speaks:
        announce(config, len(replica.parameters), folder)
    store = NodeStore(config, folder, durable=True)
    # A full collection walks all of torch, and stops the heartbeats while it does.
    gc.collect()
    gc.freeze()
    # Linked before the data loads, so that the neighbours know a slow start from a death.
    transport, topology = connect(config, endpoint, replica, folder, store.has_no_round_left())
    try:
        node = kind(config, rank, replica, job.shards([rank])[0], topology, store)
        announce_data(job, [folder], speaks)
        if speaks:
            announce_limitations(node.triggered, folder)
        job.keep_schema(folder.path.parent)
        with plugins.blame_users_frames("your code"):
            live(node, transport)
    except BaseException as error:
        if config.members and signals.is_interrupt(error):
            transport.close(linger=False)  # which says goodbye
        raise
    compare_alone([node], job, job.model, _is_stopping)


def _is_stopping() -> bool:
    launch = Launch.current()
    return launch is not None and launch.is_stopping


def live(node: TrainingNode, transport: Transport) -> None:
    config, folder, launch = node.config, node.store.folder, Launch.current()
    data, session = DataChecksum(config), make_session(node, transport)
    data.check([folder])
    session.start(config)
    data.note([folder])
    while node.round < config.total_rounds:
        heartbeat.beat()
        if launch and launch.stops_before(node.round):
            break
        if not session.skip_if_behind():
            session.run(exchange := node.train())
            node.finish(exchange)
    else:
        node.export()
    transport.close(linger=True)
