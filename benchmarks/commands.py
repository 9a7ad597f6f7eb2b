"""Runs peerfl's commands as a user would, and notes their time and peak memory.

Linux starts a child's peak memory at its parent's, so whoever uses this must not import torch.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peerfl.config.settings import flag
from peerfl.network.addresses import LOOPBACK, SECRET_VARIABLE
from peerfl.results.folder import NodeFolder, Record
from peerfl.results.summary import Summary, summarise
from scripts.federation import Federation
from scripts.namespaces import Hosts
from scripts.ports import Ports

Options = Mapping[str, Any]
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
PORT = 7700  # on hosts of their own
_PORTS = Ports(range(30000, 32768))  # above the tests'


@dataclass
class Run:
    seconds: float  # from the first process's start to the last one's end
    peak_bytes: list[int]  # resident, for each command
    summary: Summary
    honest_records: list[Record]


def simulate(options: Options) -> Run:
    with scratch() as folder:
        return _run(folder, [command_line("simulate", folder, options)])


def run_nodes(
    nodes: int, options: Options, hosts: Hosts | None = None, variables: Options | None = None
) -> Run:
    """A process for each node, on loopback or each on one of `hosts`."""
    addresses = (
        [f"{hosts.address(i)}:{PORT}" for i in range(nodes)] if hosts else free_addresses(nodes)
    )
    with scratch() as folder:
        peers = folder / "peers.txt"
        peers.write_text("\n".join(addresses))
        shared = {"peers": peers, "threads": 1, "timeout": 300, **options}
        commands = [command_line("node", folder, shared | {"rank": rank}) for rank in range(nodes)]
        if hosts:
            commands = [hosts.command(rank, command) for rank, command in enumerate(commands)]
        return _run(folder, commands, variables)


def run_sites(
    addresses: list[str], options: Options, listen: list[str], hosts: Hosts | None = None
) -> Run:
    """A member for each published address, which binds the matching one of `listen`."""
    with scratch() as folder:
        federation, commands = Federation(folder), []
        for address, bound in zip(addresses, listen, strict=True):
            rank = federation.add(address)
            own = federation.options(rank) | {"listen": bound, "threads": 1}
            command = command_line("node", folder, {**options, **own})
            commands.append(hosts.command(rank, command) if hosts else command)
        return _run(folder, commands)


def free_addresses(count: int) -> list[str]:
    return [f"{LOOPBACK}:{_PORTS.take()}" for _ in range(count)]


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="peerfl-benchmark-") as name:
        yield Path(name)


def command_line(verb: str, folder: Path, options: Options) -> list[str]:
    command = [sys.executable, "-m", "peerfl", verb, "--out", str(folder / "run")]
    for key, value in {"rule": "sketchguard", **options}.items():  # whatever the job's default
        is_switch = isinstance(value, bool)
        command += [flag(key if value else f"no_{key}")] if is_switch else [flag(key), str(value)]
    return command


def _run(folder: Path, commands: list[list[str]], variables: Options | None = None) -> Run:
    log, environment = folder / "log.txt", os.environ | {SECRET_VARIABLE: secrets.token_hex()}
    environment.update(variables or {})
    start = time.perf_counter()
    with log.open("a") as output, ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
            stack.enter_context(process)
            stack.callback(process.terminate)
            processes.append(process)
        peaks = [peak_at_exit(process, log) for process in processes]
    seconds = time.perf_counter() - start

    out = folder / "run"
    summary = summarise(out)
    assert summary["status"] == "complete", json.dumps(summary)
    honest = [n for n in NodeFolder.all_in(out) if n.rank not in summary["byzantine_nodes"]]
    records = [record for node in honest for record in node.records()]
    verdicts = {each["verdict"] for record in records for each in record["neighbours"].values()}
    assert "absent" not in verdicts, "a link failed, so the run did less than was asked"
    return Run(seconds, peaks, summary, records)


def peak_at_exit(process: subprocess.Popen[bytes], log: Path) -> int:
    """The largest of the process and its children."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{process.args!r} failed:\n{log.read_text()}")
    return usage.ru_maxrss * MAXRSS_UNIT
