"""How soon a site that joins late is as good as the others, when one neighbour in three lies."""

import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from benchmarks.commands import Options, command_line, free_addresses, scratch
from benchmarks.results import Result, Row, Setup
from peerfl.config import Config
from peerfl.results.folder import NodeFolder
from scripts.federation import Federation

THREATS = [("sketchguard", "gaussian"), ("sketchguard", "null-space"), ("peerguard", "ascent")]
SHARE, ROUNDS_SHOWN = 0.34, 3


def measure(setup: Setup) -> Result:
    gaps = {
        f"`{attack}` under `{rule}`": _gaps(rule, attack, setup.pick(15, 3))
        for rule, attack in setup.pick(THREATS, THREATS[:1])
    }
    rows = [
        Row(
            f"a newcomer against the honest sites in its first rounds; one of three runs {threat}",
            ", ".join(f"{100 * (ours - theirs):+.1f}" for ours, theirs in pairs)
            + f" points, at {pairs[-1][1]:.0%}",
        )
        for threat, pairs in gaps.items()
    ]
    return Result(rows, gaps)


def _gaps(rule: str, attack: str, head_start: int) -> list[tuple[float, float]]:
    """The newcomer's accuracy and the honest sites' mean, round by round."""
    (liar,) = Config(nodes=3, attack=attack, byzantine=SHARE).attackers
    shared = {"model": "mlp", "rule": rule, "rounds": 10_000, "max_samples": 512, "threads": 1}
    with scratch() as folder, ExitStack() as stack:
        federation, processes = Federation(folder), []
        nodes = [NodeFolder(folder / str(rank) / "run", rank) for rank in range(4)]

        def start(rank: int, options: Options) -> None:
            options = {**shared, **options, **federation.options(rank)}
            command = command_line("node", folder / str(rank), options)
            processes.append(subprocess.Popen(command, stdout=subprocess.DEVNULL))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].terminate)

        def until(condition: Callable[[], bool]) -> None:
            while not condition():
                assert all(each.poll() is None for each in processes), "a site failed"
                time.sleep(0.2)

        for address in free_addresses(3):
            federation.add(address)
        for rank in range(3):
            start(rank, {"attack": attack, "byzantine": SHARE} if rank == liar else {})
        until(lambda: nodes[0].rounds_done() >= head_start)
        start(federation.add(None), {})
        until(lambda: sum(not each["skipped"] for each in nodes[3].records()) > ROUNDS_SHOWN)
        accuracy: list[list[Any]] = [[r["accuracy"] for r in node.records()] for node in nodes]
    first = accuracy[3].count(None)
    return [
        (accuracy[3][round], fmean(accuracy[j][round] for j in range(3) if j != liar))
        for round in range(first, first + ROUNDS_SHOWN)
    ]
