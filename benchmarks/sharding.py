"""The memory that being a peer costs the second process of a sharded site."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.commands import free_addresses, peak_at_exit, scratch
from benchmarks.results import MB, Result, Row, Setup


def measure(setup: Setup) -> Result:
    width = setup.pick(4000, 50)
    with scratch() as folder:
        (peers := folder / "peers.txt").write_text("\n".join(free_addresses(2)))
        plain = _peaks(folder, [[width]] * 2)
        ours = _peaks(folder, [[width, peers, 0]] * 2 + [[width, peers, 1]])
    row = Row(
        "the second of two sharded processes, a 1 GB model, plain SGD, against FSDP2 alone",
        f"{ours[1] / MB:,.0f} MB: {ours[1] / plain[1]:.2f}×; the first has {ours[0] / MB:,.0f} MB",
    )
    return Result([row], {"plain_bytes": plain, "peer_bytes": ours})


def _peaks(folder: Path, arguments: list[list[object]]) -> list[int]:
    """The first two processes are the site, and any third is its neighbour."""
    host, port = free_addresses(1)[0].split(":")
    site = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2"}
    site["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    with (log := folder / "log.txt").open("w") as output, ExitStack() as stack:
        processes = []
        for index, own in enumerate(arguments):
            command = [sys.executable, "-m", "benchmarks.sharded_loop", *map(str, own)]
            variables = os.environ | {"OMP_NUM_THREADS": "1"}
            variables |= site | {"RANK": str(index)} if index < 2 else {}
            processes.append(subprocess.Popen(command, stdout=output, stderr=output, env=variables))
            stack.callback(processes[-1].kill)
        return [peak_at_exit(process, log) for process in processes]
