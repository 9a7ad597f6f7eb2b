"""A model's passage between two sites on loopback: against bare gRPC, and at 2.5 GB."""

import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import psutil
import torch
from torch import Tensor

from benchmarks.commands import MAXRSS_UNIT, free_addresses
from benchmarks.results import GB, MB, Result, Row, Setup
from benchmarks.timing import median_seconds
from peerfl.config import Config
from peerfl.network import keys
from peerfl.network.frames import MAX_CHUNK
from peerfl.network.grpc.handshake import Handshake, chunk_size
from peerfl.network.members import MemberList
from peerfl.network.parameters import Parameters
from peerfl.network.sites import Sites
from peerfl.network.step import Step
from scripts.federation import Federation

SENDER, RECEIVER = 0, 1
PAPER_MODEL = 6_603_710  # numbers in `baseline`
UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


def measure(setup: Setup) -> Result:
    torch.set_num_threads(1)
    size, huge = setup.pick((PAPER_MODEL, 625_000_000), (100_000, 20_000_000))
    with tempfile.TemporaryDirectory() as folder:
        federation, (address, bare_address) = Federation(Path(folder)), free_addresses(2)
        federation.add(address)
        federation.add(None)
        context = multiprocessing.get_context("spawn")
        inbox, orders = context.Pipe(duplex=False)
        sender = context.Process(target=_send, args=(federation, bare_address, size, inbox))
        sender.start()
        try:
            site = rendezvous(federation, RECEIVER)
            bare = partial(_pull_bare, _bare_channel(site.member_list, bare_address), size)
            rivals = {"whole": partial(bare, b"whole"), "chunks": partial(bare, b"chunks")}
            rivals["peerfl"] = partial(_pull, site, orders, size)
            seconds = median_seconds(rivals, setup.pick(31, 3))
            figures = {"seconds": seconds, "bytes": 4 * size} | _pull_huge(site, orders, huge)
            site.close(linger=False)
        finally:
            sender.kill()
    share = min(seconds["whole"], seconds["chunks"]) / seconds["peerfl"]
    rate = f"{4 * size / seconds['peerfl'] / MB:.0f} MB/s: {share:.0%} of bare gRPC's rate"
    growth = "{huge_seconds:.1f} s; the receiver's memory grows by {huge_copies:.2f} models"
    rows = [
        Row(f"a {4 * size / MB:.0f} MB model between two sites on loopback", rate),
        Row(f"a {4 * huge / GB:.1f} GB model between two sites", growth.format(**figures)),
    ]
    return Result(rows, figures)


def rendezvous(federation: Federation, rank: int) -> Sites:
    config = Config(**federation.options(rank), nodes=2, timeout=120)
    site = Sites(config, Handshake(MemberList(config), Parameters({}), chunk_size(config)), None)
    site.rendezvous(0, [1 - rank])
    return site


def _pull(site: Sites, orders: Connection, size: int, deliver: Any = lambda *_: None) -> None:
    orders.send(size)
    site.send_and_receive(step := Step("model", {}, [SENDER], size, torch.float32, deliver))
    assert sum(step.received.values()) == 4 * size, "the link failed"


def _pull_huge(site: Sites, orders: Connection, size: int) -> dict[str, float]:
    def check(_: int, model: Tensor) -> None:
        figures["huge_seconds"] = time.perf_counter() - start
        parts = model.view(torch.int32).split(1 << 20)
        for index, part in enumerate(parts):
            assert part.equal(torch.arange(len(part), dtype=torch.int32) + (index << 20))

    orders.send(-size)
    site.send_and_receive(Step("ready", {}, [SENDER], 1, torch.float32, lambda *_: None))
    figures: dict[str, float] = {}
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    _pull(site, orders, size, check)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_UNIT
    return figures | {"huge_copies": (peak - before) / (4 * size)}


def _numbered(size: int) -> Tensor:
    return torch.arange(size, dtype=torch.int32).view(torch.float32)


def _send(federation: Federation, bare_address: str, size: int, orders: Connection) -> None:
    """An order is the size of the model to send; a negative one, to make."""
    torch.set_num_threads(1)
    model = _numbered(size)
    member_list = MemberList(Config(**federation.options(SENDER), nodes=2))
    server = _bare_server(member_list, bare_address, model.numpy().tobytes())
    site = rendezvous(federation, SENDER)
    while server:
        if (order := orders.recv()) < 0:
            model = _numbered(-order)
        message = model[:1] if order < 0 else model
        site.send_and_receive(
            Step("model", {RECEIVER: message}, [], len(message), model.dtype, print)
        )


def _credentials(member_list: MemberList) -> tuple[bytes, bytes, bytes]:
    """The other's certificate, our key and our certificate."""
    other = member_list.members[1 - member_list.rank].certificate.public_bytes(keys.PEM)
    return other, keys.key_pem(member_list.key), member_list.own.certificate.public_bytes(keys.PEM)


def _bare_server(member_list: MemberList, address: str, model: bytes) -> Any:
    """Serves bytes that are ready to go, as one message or as a stream of chunks."""
    chunks = [model[at : at + MAX_CHUNK] for at in range(0, len(model), MAX_CHUNK)]

    def serve(request: bytes, context: Any) -> Iterator[bytes]:
        return iter([model] if request == b"whole" else chunks)

    method = grpc.unary_stream_rpc_method_handler(serve)
    handler = grpc.method_handlers_generic_handler("bare", {"pull": method})
    server = grpc.server(ThreadPoolExecutor(1), [handler], options=UNLIMITED)
    other, *ours = _credentials(member_list)
    server.add_secure_port(address, grpc.ssl_server_credentials([ours], other, True))
    server.start()
    return server


def _bare_channel(member_list: MemberList, address: str) -> Any:
    options = [*UNLIMITED, ("grpc.ssl_target_name_override", keys.TLS_NAME)]
    options.append(("grpc.enable_http_proxy", 0))
    credentials = grpc.ssl_channel_credentials(*_credentials(member_list))
    return grpc.secure_channel(address, credentials, options)


def _pull_bare(channel: Any, size: int, how: bytes) -> None:
    assert sum(map(len, channel.unary_stream("/bare/pull")(how))) == 4 * size
