"""What a node needs of a network."""

from collections.abc import Iterator
from itertools import chain
from typing import NoReturn, Protocol

from peerfl.config import Config
from peerfl.defense import capabilities
from peerfl.learning.replica import Replica
from peerfl.network.addresses import Endpoint
from peerfl.network.gloo.connector import GlooChannel
from peerfl.network.gloo.encrypted import chunk_size
from peerfl.network.mesh import Mesh
from peerfl.network.nccl import Batched
from peerfl.network.parameters import Parameters
from peerfl.network.step import Step
from peerfl.node.member import NodeState, make_rule
from peerfl.protocol.exchange import Exchange
from peerfl.results.folder import NodeFolder
from peerfl.topology import Topology


class Transport(Protocol):
    def starting_round(self, ours: int) -> int:
        """The round to start from, given the one that our checkpoint would have."""

    def require_link(self) -> None:
        """Waits for a first neighbour, and raises if all refuse us or stay away."""

    def should_skip(self, round: int, neighbours: list[int]) -> bool: ...

    def rendezvous(self, round: int, neighbours: list[int]) -> None:
        """Waits for the neighbours that take part in this round."""

    def prelude(self, exchange: Exchange) -> Iterator[Step]:
        """Any steps to take between the meeting and the exchange's own."""

    def send_and_receive(self, step: Step) -> None: ...

    def leave(self, round: int) -> None: ...

    def close(self, linger: bool) -> None:
        """With `linger`, first lets the neighbours receive what we sent."""


class Unlinked:
    """For a resumed node with no round left, whose links a neighbour would catch only by luck."""

    def starting_round(self, ours: int) -> int:
        return ours

    def close(self, linger: bool) -> None:
        pass

    def _refuse(self, *arguments: object) -> NoReturn:
        raise RuntimeError("a node with no round left has no links")

    require_link = should_skip = rendezvous = prelude = send_and_receive = leave = _refuse


def connect(
    config: Config,
    endpoint: Endpoint,
    replica: Replica,
    folder: NodeFolder | None,
    is_done: bool = False,
) -> tuple[Transport, Topology]:
    """Under --members, the graph that it returns follows the members file."""
    if is_done and config.backend != "nccl":  # whose group needs every node
        return Unlinked(), _topology_of(config)
    if config.members:
        from peerfl.network.members import MemberList
        from peerfl.network.sites import Sites, make_handshake

        member_list = MemberList(config, folder)
        capabilities.require_enough_models(make_rule(config), config, member_list.topology)
        return Sites(
            config, make_handshake(config, member_list, replica), folder
        ), member_list.topology
    topology = Topology.of(config)
    parameters = Parameters.of(config, replica, topology)
    if config.backend == "nccl":
        return Batched("nccl", endpoint, config, parameters, replica.vector.device), topology
    contacts = topology.contacts(endpoint.rank)
    chunk = chunk_size(replica.vector.nbytes, len(contacts))
    channel = GlooChannel(endpoint, parameters, contacts, config.insecure, chunk)
    return Mesh(config, endpoint.rank, channel, contacts), topology


def _topology_of(config: Config) -> Topology:
    if config.members:
        from peerfl.network.members import MemberList

        return MemberList(config).topology
    return Topology.of(config)


def rejoin(config: Config, transport: Transport, folder: NodeFolder, done: int) -> int:
    """The round that a resumed node starts from. Alone, it would only train over its checkpoints.

    One that was lost in its last round may well be the last one running, and may end alone.
    """
    first = transport.starting_round(done)
    if config.total_rounds - first > (0 if folder.finished else 1):
        transport.require_link()
    return first


def skip_if_behind(member: NodeState, round: int, transport: Transport) -> bool:
    """Leaves a round that the neighbours have left. The last is never skipped: it is evaluated."""
    neighbours = member.topology.neighbours(member.rank, round)
    behind = round < member.config.total_rounds - 1 and transport.should_skip(round, neighbours)
    if behind:
        transport.leave(round)
    return behind


def run_exchange(exchange: Exchange, transport: Transport) -> None:
    round, watch = exchange.context.round, exchange.watch
    with watch("wait"):
        transport.rendezvous(round, exchange.neighbours)
    for step in chain(transport.prelude(exchange), exchange.steps()):
        with watch("transfer"):
            transport.send_and_receive(step)
    transport.leave(round)
