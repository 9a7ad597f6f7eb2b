"""Finds a node's place: from a members file, a peer list, `peerfl run` or torchrun's store."""

import os
import socket
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from peerfl.config import Config, settings
from peerfl.config.hub import pinned
from peerfl.config.jobs import require_shared_schema
from peerfl.config.names import ASSUMING
from peerfl.defense import safety
from peerfl.errors import InputError
from peerfl.launch.control import Launch
from peerfl.launch.directory import swap_entries
from peerfl.network.addresses import (
    LOOPBACK,
    Address,
    Endpoint,
    is_loopback,
    listen,
    parse_address,
    read_peers,
    read_secret,
)
from peerfl.results.folder import new_out
from peerfl.support.environment import local_nodes
from peerfl.support.extras import require
from peerfl.topology import Topology

Directory = tuple[list[Address], Path]


def _given(file: Path | None, options: Mapping[str, Any]) -> dict[str, Any]:
    return (settings.read(file) if file else {}) | settings.anchor(options, Path.cwd())


def is_listed(file: Path | None, options: Mapping[str, Any]) -> bool:
    """Whether these are one node's settings, with a list of the others."""
    return bool(_given(file, options).keys() & {"peers", "members"})


def is_placed(file: Path | None, options: Mapping[str, Any]) -> bool:
    """Whether the settings say which node this is, so that torchrun's ranks can be its own."""
    return _names_a_node(_given(file, options))


def _names_a_node(given: dict[str, Any]) -> bool:
    return "members" in given or {"peers", "rank"} <= given.keys()


def is_follower(file: Path | None, options: Mapping[str, Any]) -> bool:
    """Whether this is a process other than the first, of a torchrun that is one node."""
    given = _given(file, options)
    several = str(given.get("processes", 1)) != "1"
    return several and os.environ.get("RANK", "0") != "0" and _names_a_node(given)


def spans_torchrun(config: Config) -> bool:
    several = config.processes > 1 and os.environ.get("WORLD_SIZE", "1") != "1"
    return several and bool(config.members or config.peers)


def _check_span(config: Config, given: dict[str, Any]) -> None:
    """Its other processes know no stored run, so they go by the flags alone."""
    count = os.environ["WORLD_SIZE"]
    if str(given.get("processes")) != count or not _names_a_node(given):
        raise InputError(
            f"torchrun started {count} processes. To be one node, they need --processes {count}, "
            "and --members, or --peers with --rank"
        )
    if config.rank in config.attackers:
        raise InputError("an attacker runs in one process, so it cannot span a torchrun")


def gather(file: Path | None, options: Mapping[str, Any], **defaults: Any) -> Config:
    """A node's settings, in which the number of nodes follows from how it was started."""
    given = _given(file, options)
    if "members" in given:
        config = _gather_member(file, options, given, defaults)
    else:
        config = _gather_fixed(file, options, given, defaults)
        Topology.of(config)
        read_secret(config, _is_exposed(config))
    if spans_torchrun(config):
        _check_span(config, given)
    if not Launch.current():  # the nodes of `peerfl run` draw as a simulation does
        config = config.deployed()
    check_real(config)
    require_shared_schema(config)
    safety.check(config, config.rule in ASSUMING)
    return pinned(config)


def _gather_member(
    file: Path | None, options: Mapping[str, Any], given: dict[str, Any], defaults: dict[str, Any]
) -> Config:
    require("--members", "sites", "grpc")
    from peerfl.network.members import MemberList, read_members

    path = Path(str(given["members"]))
    nodes = len(read_members(path))
    # A resumed node keeps the number that it started with, and so its share of a built-in dataset.
    config = settings.gather(file, options, nodes=nodes, **defaults)
    if config.nodes != nodes and not config.resume:
        raise InputError(f"--nodes is {config.nodes}, but {path} lists {nodes}; leave --nodes out")
    if not config.key:
        raise InputError("--members needs --key, this site's .key file from `peerfl keygen`")
    if config.listen:
        parse_address(config.listen, "--listen: ")
    member_list = MemberList(config)
    member_list.check_connected()
    return config.replace(rank=member_list.rank, nodes=max(config.nodes, member_list.rank + 1))


def _gather_fixed(
    file: Path | None, options: Mapping[str, Any], given: dict[str, Any], defaults: dict[str, Any]
) -> Config:
    if "peers" in given:
        peers = Path(str(given["peers"]))
        nodes, source = len(read_peers(peers)), f"{peers} lists"
        defaults["rank"] = os.environ.get("RANK")
    elif "WORLD_SIZE" in os.environ:
        nodes, source = int(os.environ["WORLD_SIZE"]), "torchrun started"
    else:
        settings.gather(file, options)  # a mistake in them is the better message
        raise InputError(
            "a node must be started by torchrun, or with --peers and --rank, or --members"
        )
    config = settings.gather(file, options, nodes=nodes, **defaults)
    if config.nodes != nodes:
        raise InputError(f"--nodes is {config.nodes}, but {source} {nodes}")
    return config


def check_real(config: Config) -> None:
    if sys.platform == "darwin" and config.nodes > 1 and not config.members:
        raise InputError(
            "on macOS gloo uses libuv, on which peerfl's links do not form; use `peerfl simulate`, "
            "or `peerfl node --members`, which runs over gRPC"
        )
    if config.shard and config.processes == 1 and not config.resume:
        raise InputError("--shard divides the model among a node's --processes; give 2 or more")
    if config.omniscient:
        raise InputError("--omniscient is for `peerfl simulate`: no real attacker sees that much")


def _is_exposed(config: Config) -> bool:
    if config.peers:
        return not all(is_loopback(host) for host, _ in read_peers(config.peers))
    return local_nodes() < config.nodes


def join(config: Config, ask: Callable[[Config, int, int], Directory] | None = None) -> Endpoint:
    """`ask` stands in for `ask_torchrun`, for a caller that must not import torch."""
    out = Path("runs", Path(config.run_id).name) if config.run_id else new_out()
    if config.members and config.rank is not None:
        return Endpoint(config.rank, None, [], out, b"")
    exposed = _is_exposed(config)
    secret = read_secret(config, exposed)
    if config.peers and config.rank is not None:
        addresses = read_peers(config.peers)
        host, port = addresses[config.rank]
        try:
            listener = listen(None if exposed else host, port, ipv6=":" in host)
        except InputError as error:
            raise InputError(f"{error}; does another node have --rank {config.rank}?") from None
        return Endpoint(config.rank, listener, addresses, out, secret)
    rank = int(os.environ["RANK"])
    ipv6 = exposed and _route_to_master()[0] == socket.AF_INET6
    listener = listen(None if exposed else LOOPBACK, _first_port(), ipv6)
    port = listener.getsockname()[1]
    if launch := Launch.current():
        addresses = [(LOOPBACK, each) for each in launch.swap_ports(rank, config.nodes, port)]
        return Endpoint(rank, listener, addresses, new_out(), secret, launch.rendezvous)
    return Endpoint(rank, listener, *(ask or ask_torchrun)(config, rank, port), secret)


def share_of_host(config: Config, endpoint: Endpoint) -> tuple[int, int]:
    """How many nodes are on this host, and which of them this one is."""
    if "LOCAL_RANK" in os.environ or not config.peers:
        return local_nodes(), int(os.environ.get("LOCAL_RANK", 0))
    hosts = [LOOPBACK if host in ("localhost", "::1") else host for host, _ in endpoint.addresses]
    return hosts.count(hosts[endpoint.rank]), hosts[: endpoint.rank].count(hosts[endpoint.rank])


def _first_port() -> int:
    """PEERFL_PORT fixes the ports of a host's nodes, for a firewall. Otherwise any will do."""
    first = os.environ.get("PEERFL_PORT", "")
    if first and not (first.isdecimal() and 0 < int(first) <= 65536 - local_nodes()):
        raise InputError(f"PEERFL_PORT must be a port number, not {first!r}")
    return int(first) + int(os.environ.get("LOCAL_RANK", 0)) if first else 0


def torchrun_store(patience: float = 365 * 86400) -> Any:
    import torch.distributed as dist

    return next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))[0]


def ask_torchrun(config: Config, rank: int, port: int) -> Directory:
    """Publishes our address once through the rendezvous store, which is not needed again."""
    store = torchrun_store(patience := max(config.max_wait, 300))
    # On the master's host that name may mean 127.0.1.1. Such a node names no address, and the
    # others use the one by which they reached the master.
    master, own = _master(), LOOPBACK
    if _is_exposed(config):
        own = "" if is_loopback(master) else _route_to_master()[1]
    entries = swap_entries(store, rank, config.nodes, [own, port, new_out().name], patience)
    out = Path("runs", Path(entries[0][2]).name)
    return [(host or master, port) for host, port, _ in entries], out


def _master() -> str:
    return os.environ.get("MASTER_ADDR", "").strip("[]")


def _route_to_master() -> tuple[int, str]:
    """The address family, IPv4 if there is a choice, and our own address on the way there."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(_master(), 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # sends nothing: it only asks the routing table
            return family, str(probe.getsockname()[0])
    except OSError as error:
        raise InputError(f"cannot reach MASTER_ADDR {_master()!r}: {error.strerror}") from None
