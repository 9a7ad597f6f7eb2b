"""Starts a whole network on this machine through torchrun, on loopback only."""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from peerfl.config import Config
from peerfl.config.hub import pinned
from peerfl.config.jobs import SCHEMA_FILE
from peerfl.errors import InputError, PeerflError
from peerfl.launch.control import Launch
from peerfl.launch.joining import check_real
from peerfl.launch.supervisor import describe_end, in_a_child, is_halted, settle_defaults
from peerfl.network.addresses import LOOPBACK, SECRET_VARIABLE
from peerfl.results.entry import lock_run, noting_a_stop
from peerfl.results.failures import record_failure
from peerfl.results.folder import NodeFolder, check_free, prepare
from peerfl.support import signals
from peerfl.support.environment import cores

POLL_SECONDS = 0.1
NODE_BYTES = 128 << 20  # the least that a process with torch keeps to itself


@contextmanager
def get_ready(config: Config) -> Iterator[Path]:
    """Refuses what can be refused before any process starts, then holds the run folder."""
    if config.peers:
        raise InputError("--peers and --rank are for `peerfl node`; `peerfl run` starts all nodes")
    if config.members:
        raise InputError("--members is for `peerfl node`; `peerfl run` starts all nodes")
    check_real(config)
    check_free(config)
    if (count := config.nodes * config.processes) * NODE_BYTES > psutil.virtual_memory().total:
        raise InputError(f"{count} processes do not fit in memory here; use `peerfl simulate`")
    from peerfl.node.machine import check_device
    from peerfl.node.preflight import try_once

    check_device(config, count)
    config = settle_defaults(pinned(config))
    schema = in_a_child(try_once, config)
    with lock_run(config) as config:
        out = prepare(config, range(config.nodes))
        if schema:
            schema.save(out / SCHEMA_FILE)
        with noting_a_stop(NodeFolder.all_in(out)):
            yield out


def launch(config: Config, out: Path, say: Callable[[str], None]) -> None:
    """Returns when every process has ended, and raises KeyboardInterrupt if it was told to."""
    interrupts: list[int] = []
    with (
        signals.on_stop(lambda number, _: interrupts.append(number)),
        tempfile.TemporaryDirectory(prefix="peerfl-") as folder,
    ):
        session = Launch(Path(folder), os.getpid())
        torchrun = _start(config, out, session)
        relay = threading.Thread(target=_relay, args=(torchrun.stdout, say), daemon=True)
        relay.start()
        try:
            _wait(torchrun, session, out, config, interrupts, say)
            status = torchrun.poll()
        finally:
            _end_everything(torchrun, session)
            relay.join(1)
            for node in NodeFolder.all_in(out):
                node.pid.unlink(missing_ok=True)
        if interrupts:
            raise KeyboardInterrupt
        if status:
            _record_collapse(out, status, session.log.read_text(errors="replace"))


def _record_collapse(out: Path, status: int, log: str) -> None:
    """torchrun ends all the nodes when it loses one supervisor, and says so in a traceback."""
    if first := re.search(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)", log):
        cause = f"node {first[2]}'s supervisor {describe_end(int(first[1]))}"
    else:
        cause = f"torchrun {describe_end(status)}"
    output = "".join(f"\n{line}" for line in log.splitlines()[-5:] if status > 0 and not first)
    for node in NodeFolder.all_in(out):
        if not (node.finished or node.error.exists()):
            record_failure(node, PeerflError(f"{cause}, which ended all the nodes{output}"))


def _start(config: Config, out: Path, session: Launch) -> "subprocess.Popen[str]":
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1"),
        f"--nproc_per_node={config.nodes}",
        # A file, because torchrun's TCP store would listen on every interface.
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--local-addr={LOOPBACK}"),
        f"--rdzv-endpoint={session.folder / 'rendezvous'}",
        f"--log-dir={session.folder / 'logs'}",
        *("-m", "--", "peerfl", "node", str(out / "config.yaml"), f"--out={out}"),
        *(["--resume"] if config.resume else []),
    ]
    environment = session.environment() | {
        SECRET_VARIABLE: secrets.token_hex(32),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "NCCL_SOCKET_IFNAME": socket.if_indextoname(1),
        "OMP_NUM_THREADS": str(
            config.threads or max(1, cores() // config.nodes // config.processes)
        ),
    }
    with session.log.open("w") as log:
        return subprocess.Popen(
            command,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            errors="replace",
            start_new_session=True,  # so that Ctrl-C reaches us alone
        )


def _relay(lines: Iterable[str], say: Callable[[str], None]) -> None:
    for line in lines:
        say(line.rstrip())


def _wait(
    torchrun: "subprocess.Popen[str]",
    session: Launch,
    out: Path,
    config: Config,
    interrupts: list[int],
    say: Callable[[str], None],
) -> None:
    def next_round_for_all() -> int:
        return 1 + max(folder.rounds_done() for folder in NodeFolder.all_in(out))

    stopping, halted = False, 0.0
    while interrupts in ([], [signal.SIGINT], [signal.SIGTERM]):
        if interrupts and not stopping:
            if all(folder.finished for folder in NodeFolder.all_in(out)):
                interrupts.clear()  # the run is whole, and only --compare-alone is cut short
                return
            stopping, rounds = True, session.stop_after(next_round_for_all)
            if rounds == 1 or not config.checkpoint_every:
                return  # no node has a round to keep
            say(f"Stopping after round {rounds}. Ctrl-C again stops at once.")
        with suppress(subprocess.TimeoutExpired):
            torchrun.wait(POLL_SECONDS)
            return
        # A supervisor ends its frozen node, but nobody else would end a frozen supervisor.
        halted = halted + POLL_SECONDS if _only_halted_remain(torchrun, out) else 0.0
        if halted > config.timeout:
            return


def _only_halted_remain(torchrun: "subprocess.Popen[str]", out: Path) -> bool:
    if not any(folder.finished for folder in NodeFolder.all_in(out)):
        return False
    return all(is_halted(each.pid) for each in psutil.Process(torchrun.pid).children())


def _end_everything(torchrun: "subprocess.Popen[str]", session: Launch) -> None:
    """Finds our processes by the launch in their environment, since they may be orphans."""
    torchrun.kill()
    torchrun.wait()
    mark = session.environment().items()
    while ours := [
        process
        for process in psutil.process_iter(["environ"])
        if mark <= (process.info["environ"] or {}).items()
    ]:
        for process in ours:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(ours, POLL_SECONDS)
