"""The one place where a `Config` becomes a node's parts. A new part is registered here."""

from typing import TYPE_CHECKING, TypeVar

from peerfl.attacks.backdoors import Backdoor
from peerfl.attacks.base import Attack
from peerfl.config import Config
from peerfl.config.names import ATTACKS, RULES
from peerfl.defense import capabilities
from peerfl.defense.backdoor.filter import BackdoorFilter
from peerfl.defense.backdoor.guard import AntiBackdoor
from peerfl.defense.base import Rule
from peerfl.defense.momentum import OuterMomentum
from peerfl.defense.nearest import NearestMixing
from peerfl.defense.wrapper import Wrapper
from peerfl.errors import InputError
from peerfl.learning.replica import Replica
from peerfl.network.addresses import Endpoint
from peerfl.network.gloo.connector import GlooChannel
from peerfl.network.gloo.encrypted import chunk_size
from peerfl.network.members import MemberList
from peerfl.network.mesh import Mesh
from peerfl.network.nccl import Batched
from peerfl.network.parameters import Parameters
from peerfl.network.transport import Transport, Unlinked
from peerfl.protocol.codec import Codec
from peerfl.protocol.handshake import parameters_of
from peerfl.protocol.sliced import Sliced
from peerfl.results.folder import NodeFolder
from peerfl.results.signing import Signer, run_digest
from peerfl.support import plugins
from peerfl.support.stopwatch import Stopwatch
from peerfl.topology import Topology

if TYPE_CHECKING:
    from peerfl.network.grpc.handshake import Handshake

Kind = TypeVar("Kind", Rule, Attack)


def _make(reference: str, base: type[Kind], config: Config) -> Kind:
    kind = plugins.load(reference)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(f"{reference} must be a subclass of peerfl.{base.__name__}")
    with plugins.blame_users_frames(reference):
        return kind(config)


def make_rule(config: Config) -> Rule:
    return _make(RULES.get(config.rule, config.rule), Rule, config)


def make_attack(config: Config) -> Attack:
    return _make(ATTACKS.get(config.attack, config.attack), Attack, config)


def make_backdoor(config: Config) -> Backdoor | None:
    """The run's attack, if it has a trigger."""
    attack = make_attack(config) if config.attackers else None
    return attack if isinstance(attack, Backdoor) else None


def make_codec(config: Config, round: int, replica: Replica) -> Codec:
    kind = Sliced if config.budget or config.bits else Codec
    return kind(config, round, replica)


def make_defence(rule: Rule, guard: AntiBackdoor | None, watch: Stopwatch) -> Rule | Wrapper:
    """The rule in one round's wrappers, the innermost first."""
    defence: Rule | Wrapper = rule
    if rule.config.nnm:
        defence = NearestMixing(defence)
    if guard:
        defence = BackdoorFilter(defence, guard, watch)
    if rule.config.outer_momentum:
        defence = OuterMomentum(defence)
    return defence


def make_parameters(config: Config, replica: Replica, topology: Topology) -> Parameters:
    return parameters_of(config, make_rule(config), replica, topology)


def make_handshake(config: Config, member_list: MemberList, replica: Replica) -> "Handshake":
    """For `--members`, who need not agree on their number, nor on who has an edge so far."""
    from peerfl.network.grpc import handshake

    uncounted = config.model_copy(update={"nodes": 0})
    parameters = make_parameters(uncounted, replica, member_list.topology.pattern)
    return handshake.Handshake(member_list, parameters, handshake.chunk_size(config))


def make_signer(config: Config) -> Signer:
    """For `--members`, with the key that TLS uses too."""
    members = MemberList(config)
    return Signer(members.own.identity, members.key, run_digest(config))


def connect(
    config: Config,
    endpoint: Endpoint,
    replica: Replica,
    folder: NodeFolder | None,
    is_done: bool = False,
) -> tuple[Transport, Topology]:
    """A node's links and its graph, which under `--members` follows the members file."""
    if is_done and config.backend != "nccl":  # whose group needs every node
        return Unlinked(), MemberList(config).topology if config.members else Topology.of(config)
    if config.members:
        from peerfl.network.sites import Sites

        members = MemberList(config, folder)
        capabilities.require_enough_models(make_rule(config), config, members.topology)
        return Sites(config, make_handshake(config, members, replica), folder), members.topology
    topology = Topology.of(config)
    parameters = make_parameters(config, replica, topology)
    if config.backend == "nccl":
        return Batched("nccl", endpoint, config, parameters, replica.vector.device), topology
    contacts = topology.contacts(endpoint.rank)
    chunk = chunk_size(replica.vector.nbytes, len(contacts))
    channel = GlooChannel(endpoint, parameters, contacts, config.insecure, chunk)
    return Mesh(config, endpoint.rank, channel, contacts), topology
