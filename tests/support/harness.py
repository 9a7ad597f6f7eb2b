"""Starts real nodes and reads what they leave behind."""

import ctypes
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import psutil
from safetensors.numpy import load_file

from scripts.ports import Ports

# The tests' processes outnumber the cores, and torch's threads would spin while they wait.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

ROOT = Path(__file__).parents[2]
SCRIPTED = Path(__file__).with_name("scripted.py")
PEERFL = [sys.executable, "-m", "peerfl"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TASK = {"model": f"{SCRIPTED}:model", "dataset": f"{SCRIPTED}:data", "rule": f"{SCRIPTED}:Rule"}
PATIENCE = float(os.environ.get("PEERFL_TEST_PATIENCE", 180))

# Forked from a server that has imported torch, a node starts in a fraction of a second.
FORKS = multiprocessing.get_context("forkserver")
_PRELOADED = []


def preload(*modules):
    """Call it as a module of tests is imported, which is before the server starts."""
    _PRELOADED.extend(modules)
    FORKS.set_forkserver_preload(_PRELOADED)


preload(
    *("peerfl.cli.node", "peerfl.cli.display", "peerfl.launch.supervisor"),
    *("peerfl.launch.worker", "peerfl.peer", "peerfl.network.sites"),
    *("peerfl.report.run", "matplotlib.backends.backend_svg"),
    "torch._dynamo",  # which every optimizer of torch's imports
    "pytest",  # which a target in a module of tests imports
)
# In the tests' own process and in each fork, since a full collection walks all of torch.
gc.freeze()
gc.set_threshold(50_000)


def blank_charts():
    """A patch under which charts are built but not drawn, which is most of a report's time."""
    return patch("peerfl.report.figures.render", lambda axes, format: b"")


def flags(**options):
    return [
        f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}")
        for key, value in options.items()
    ]


def fault(rank, round, phase, action):
    return {"rank": rank, "round": round, "phase": phase, "action": action}


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def both_have_ended(folder, rank):
    """Before two sites resume, or the quicker would link to the other's run as that closes."""
    Path(folder, f"ended-{rank}").touch()
    until(lambda: all(Path(folder, f"ended-{each}").exists() for each in range(2)))


# In turn, and apart for each of xdist's workers, since a port is free until its node has started.
_FIRST_PORT = 10000 + 2000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 10)
free_port = Ports(range(_FIRST_PORT, _FIRST_PORT + 2000)).take


def records(out, rank):
    path = Path(out, f"node-{rank}", "rounds.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def summary(out):
    return json.loads(Path(out, "summary.json").read_text())


def outcome(out, nodes):
    """Everything that two runs must share to be the same: models, and records but for the time."""
    own = dict.fromkeys(["seconds", "audit", "chain", "signature"])  # only members sign
    return [
        (weights(out, rank), [record | own for record in records(out, rank)])
        for rank in range(nodes)
    ]


def weights(out, rank):
    state = load_file(Path(out, f"node-{rank}", "model.safetensors"))
    return {name: value.tobytes() for name, value in state.items()}


def _command_line(arguments, environment, log, program=None, host=None):
    if host:
        _move_to(host)
    os.environ.update(environment)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # even if the tests run under nohup
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if "BLANK_CHARTS" in environment:
        blank_charts().start()
    from peerfl.cli import main

    (program or main)(arguments)


def _move_to(host):
    """Takes on the network, the mounts and the working folder of the process `host`."""
    folder = os.readlink(f"/proc/{host}/cwd")
    for kind in ("net", "mnt"):
        with open(f"/proc/{host}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.chdir(folder)


class Bench:
    """A folder with a run in it, and every process started for that run."""

    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        self.environment = {"MARKERS": str(folder), "OMP_NUM_THREADS": "1"}
        self.faults, self.nodes, self._queues = [], {}, []

    def queue(self):
        """Kept with the bench: once collected, it is gone for a process that is still starting."""
        self._queues.append(FORKS.Queue())
        return self._queues[-1]

    def schedule(self, *faults, pace=0):
        self.faults = faults
        self.environment |= {"FAULTS": json.dumps(faults), "PACE": str(pace)}

    def fired(self):
        return all((self.folder / f"fired-{i}").exists() for i in range(len(self.faults)))

    def plan(self, nodes, **options):
        self.ports = [free_port() for _ in range(nodes)]
        peers = self.folder / "peers.txt"
        peers.write_text("".join(f"127.0.0.1:{port}\n" for port in self.ports))
        self.options = TASK | {"peers": peers, "out": self.out, "threads": 1} | options

    def start(self, *ranks, environment=None, host=None, **changes):
        """Starts `peerfl node` for these ranks, or for all."""
        for rank in ranks or range(len(self.ports)):
            arguments = ["node", *flags(**self.options | {"rank": rank} | changes)]
            self.fork(rank, arguments, environment, host=host)

    def fork(self, rank, arguments, environment=None, program=None, host=None):
        """Starts `peerfl`, or `program(arguments)`, as the process of this rank or name."""
        log = self.folder / f"log-{rank}"
        settings = (arguments, self.environment | (environment or {}), log, program, host)
        self.nodes[rank] = FORKS.Process(target=_command_line, args=settings)
        self.nodes[rank].start()

    def peerfl(self, *arguments, environment=None):
        """What a command prints. It must succeed."""
        self.fork("command", list(arguments), environment)
        assert self.finish()["command"] == 0, self.log("command")
        return self.log("command")

    def host(self, prefix):
        """A `host` for `fork`: the place to which this start of a command line leads."""
        process = self.popen([*prefix, "sh", "-c", "echo && exec sleep infinity"])
        assert process.stdout.readline() == "\n"
        return process.pid

    def finish(self):
        until(lambda: not any(node.is_alive() for node in self.nodes.values()))
        assert self.fired()
        return {rank: node.exitcode for rank, node in self.nodes.items()}

    def popen(self, command, environment=None, **options):
        return subprocess.Popen(
            list(map(str, command)),
            env=os.environ | self.environment | (environment or {}),
            **{"cwd": self.folder, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            | options,
            text=True,
        )

    def run(self, command, environment=None, status=0, **options):
        process = self.popen(command, environment, **options)
        output = process.communicate(timeout=PATIENCE)[0]
        assert process.returncode == status, output
        return output

    def log(self, rank):
        return (self.folder / f"log-{rank}").read_text()

    def records(self, rank):
        return records(self.out, rank)

    def process(self, rank):
        return psutil.Process(int((self.out / f"node-{rank}" / "pid").read_text()))

    def survivors(self):
        """Our processes: those with this bench's mark in their environment, and their children."""
        roots = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("MARKERS") == str(self.folder)
        ]
        roots += [psutil.Process(node.pid) for node in self.nodes.values() if node.is_alive()]
        return roots + [child for root in roots for child in root.children(recursive=True)]

    def clean_up(self):
        with suppress(psutil.NoSuchProcess):
            for process in self.survivors():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
