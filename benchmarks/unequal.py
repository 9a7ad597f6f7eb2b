"""What one site that is ten times slower costs the others under --round-seconds, and gains.

A site is slowed by stopping its process for most of every period, so that its evaluation,
checkpoints and network are as slow as its training.
"""

import os
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.commands import Options, command_line, free_addresses, scratch
from benchmarks.results import Result, Row, Setup
from peerfl.results.folder import NodeFolder
from scripts.federation import Federation

PERIOD = 0.04
FAST, SLOW = 0.4, 0.04  # shares of a core, so that four sites fit on two
MODEL = f"{Path(__file__).with_name('counted.py')}:model"


class Outcome(NamedTuple):
    steps_per_second: float  # of the first three sites
    accuracy: float  # of the last


def measure(setup: Setup) -> Result:
    seconds, rounds = setup.pick((10, 4), (1, 3))
    options = {"model": MODEL, "round_seconds": seconds, "rounds": rounds, "lr": 0.01}
    options |= {"eval_every": rounds, "partition": "dirichlet:1", "threads": 1}
    equal = _run([FAST] * 4, options)
    unequal = _run([FAST] * 3 + [SLOW], options)
    alone = _run([FAST] * 3 + [SLOW], options | {"rule": "local"})
    row = Row(
        f"one site in four is 10× slower, `--round-seconds {seconds}`",
        f"the others take {unequal.steps_per_second:.1f} steps a second, and "
        f"{equal.steps_per_second:.1f} beside an equal site; it reaches {unequal.accuracy:.1%}, "
        f"and {alone.accuracy:.1%} alone",
    )
    outcomes = {"equal": equal, "unequal": unequal, "alone": alone}
    return Result([row], {name: each._asdict() for name, each in outcomes.items()})


def _run(shares: list[float], options: Options) -> Outcome:
    with scratch() as folder, ExitStack() as stack:
        federation, processes = Federation(folder), []
        for address in free_addresses(len(shares)):
            federation.add(address)
        nodes = [NodeFolder(folder / "run", rank) for rank in range(len(shares))]
        counters = [folder / f"steps-{node.rank}" for node in nodes]
        for node, counter in zip(nodes, counters, strict=True):
            command = command_line("node", folder, {**options, **federation.options(node.rank)})
            environment = os.environ | {"STEPS": str(counter)}
            processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].terminate)
        marks: dict[int, tuple[float, float]] = {}  # the time and the steps, after each round
        pids: dict[int, float] = {}
        stack.callback(_release, pids)
        while nodes[0].rounds_done() < options["rounds"] and processes[0].poll() is None:
            for node, counter, share in zip(nodes, counters, shares, strict=True):
                if counter.exists() and counter.stat().st_size and node.pid.exists():
                    pids[int(node.pid.read_text())] = share  # from its first step on
            _throttle(pids)
            if (done := nodes[0].rounds_done()) and done not in marks:
                steps = fmean(counter.stat().st_size for counter in counters[:3])
                marks[done] = time.monotonic(), steps
        _release(pids)
        assert not any(process.wait() for process in processes), "a site failed"
        # The first round includes the start, and the last the evaluation.
        (began, before), (ended, after) = marks[1], marks[options["rounds"] - 1]
        accuracy = list(nodes[-1].records())[-1]["accuracy"]
        assert accuracy is not None
        return Outcome((after - before) / (ended - began), accuracy)


def _release(pids: dict[int, float]) -> None:
    while pids:
        with suppress(ProcessLookupError):
            os.kill(pids.popitem()[0], signal.SIGCONT)


def _throttle(shares: dict[int, float]) -> None:
    """One period. The turns are staggered, and it leaves every process stopped."""
    began, events = time.monotonic(), []
    for place, (pid, share) in enumerate(shares.items()):
        start = place * (1 - FAST) / 3
        events += [(start, pid, signal.SIGCONT), (start + share, pid, signal.SIGSTOP)]
    for when, pid, number in sorted(events):
        time.sleep(max(began + when * PERIOD - time.monotonic(), 0))
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    time.sleep(max(began + PERIOD - time.monotonic(), 0))
