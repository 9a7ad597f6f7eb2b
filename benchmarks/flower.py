"""One job in peerfl and in Flower: four sites fine-tune MiniLM over TLS, at 100 Mbit/s each."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from benchmarks import flower_run
from benchmarks.commands import PORT, Options, run_sites, scratch
from benchmarks.flower_job import SITES, write_job
from benchmarks.results import Result, Row, Setup
from benchmarks.uplink import LIMITS
from scripts import namespaces

# The rule is the default under --members. Flower keeps no checkpoints, and trains nobody alone.
PEERFL = {"rule": "peerguard", "checkpoint_every": 0, "compare_alone": False, "timeout": 300}
FLOWER = (
    "start_server and start_client, whose clients keep their models; FedAvg of all clients, in "
    "float32; the first weights are not sent; only the server evaluates, and only it gets the "
    "last model; TLS without client certificates"
)


class Lines(namespaces.Hosts):
    """Limited both ways, or a host that many send to would have a faster line than the others."""

    def limit(self) -> None:
        for host in range(len(self._names)):
            for namespace, device in self._ends(host).values():
                queue = ["qdisc", "add", "dev", device, "root", "tbf", *LIMITS]
                subprocess.run(["tc", "-n", namespace, *queue], check=True)

    def counts(self) -> list[dict[str, int]]:
        """For each host, as the queues count them, with every packet's headers."""
        counts: list[dict[str, int]] = [{} for _ in self._names]
        for host, count in enumerate(counts):
            for way, (namespace, device) in self._ends(host).items():
                show = ["tc", "-n", namespace, "-stats", "-json", "qdisc", "show", "dev", device]
                queue = json.loads(subprocess.check_output(show))[0]
                count |= {f"bytes_{way}": queue["bytes"], f"drops_{way}": queue["drops"]}
        return counts

    def _ends(self, host: int) -> dict[str, tuple[str, str]]:
        return {"out": (self._names[host], "eth0"), "in": (self._switch, f"port{host}")}


@dataclass
class Round:
    """Seconds and accuracy are means over the sites."""

    ended: float  # since the processes were started
    train: float
    evaluate: float
    accuracy: float
    worst_accuracy: float


@dataclass
class Trial:
    rounds: list[Round]  # with those that peerfl adds to settle on one model
    trained: int  # of those rounds
    exchange: float
    seconds: float
    cpu_seconds: float  # of all hosts, which share the machine's cores
    lines: list[dict[str, int]]
    notes: dict[str, Any]

    def reaches(self, accuracy: float) -> int | None:
        """The first round that does. The margin is for the rounding of a mean."""
        good = (i for i, each in enumerate(self.rounds) if each.accuracy >= accuracy - 1e-9)
        return next(good, None)


Outcome = tuple[list[Round], dict[str, Any]]


def measure(setup: Setup) -> Result:
    what = f"exchange against Flower {flower_run.VERSION}, {SITES} sites, MiniLM, 100 Mbit/s"
    if not (shutil.which("tc") and namespaces.available()):
        return Result([Row(what, "skipped: needs `ip`, `tc` and root")])
    python = flower_run.environment()
    with scratch() as folder:
        job = write_job(folder, setup)
        os.environ["HF_HUB_OFFLINE"] = "1"  # this process ends with the benchmark
        flower = _trial(partial(_flower, python), job | {"rounds": setup.pick(4, 2)})
        whole = _trial(_peerfl, job | {"rounds": 2})
        # It may need more rounds than Flower for the same accuracy.
        small = _trial(_peerfl, job | {"rounds": setup.pick(7, 2), "compress": True})
    rows = [
        Row(f"{what}, whole models", _against(whole.exchange, flower.exchange)),
        Row(f"{what}, `--compress`", _against(small.exchange, flower.exchange)),
        Row("from the start to Flower's final accuracy, `--compress`", _race(small, flower)),
        Row("settling on one model after that, whole; `--compress`", _settling(whole, small)),
    ]
    conditions = {
        "job": {key: job[key] for key in job if key not in ("dataset", "test_data")},
        "peerfl": PEERFL,
        "flower": {"version": flower_run.VERSION, "how": FLOWER, "variables": flower_run.QUIET},
        "line_each_way": " ".join(LIMITS),
        "cores_for_all_hosts": psutil.cpu_count(),
        "threads_for_each_host": 1,
    }
    trials = {"flower": asdict(flower), "whole": asdict(whole), "compress": asdict(small)}
    return Result(rows, {"conditions": conditions, **trials})


def _against(ours: float, theirs: float) -> str:
    return f"{ours:.1f} s against {theirs:.1f} s: {theirs / ours:.1f}× as fast"


def _race(peerfl: Trial, flower: Trial) -> str:
    goal = flower.rounds[-1].accuracy
    ours, theirs = peerfl.reaches(goal), flower.reaches(goal)
    assert theirs is not None
    their_time = flower.rounds[theirs].ended
    rival = f"Flower's {their_time:.0f} s (round {theirs + 1})"
    if ours is None:
        best, end = max(each.accuracy for each in peerfl.rounds), peerfl.rounds[-1].ended
        return f"never reached {goal:.1%}, against {rival}: at best {best:.1%} in {end:.0f} s"
    our_time = peerfl.rounds[ours].ended
    share = our_time / their_time
    return f"{goal:.1%} in {our_time:.0f} s (round {ours + 1}): {share:.0%} of {rival}"


def _settling(*trials: Trial) -> str:
    """Flower needs none, since its server has one model after every round."""
    spans = (each.rounds[-1].ended - each.rounds[each.trained - 1].ended for each in trials)
    return "; ".join(f"{seconds:.0f} s" for seconds in spans)


def _trial(run: Callable[[Options, Lines, float], Outcome], options: Options) -> Trial:
    with Lines(SITES + 1) as hosts:
        hosts.limit()
        cpu, start = _cpu_seconds(), time.time()
        rounds, notes = run(options, hosts, start)
        seconds, cpu, lines = time.time() - start, _cpu_seconds() - cpu, hosts.counts()
    # By the clock for both, so that nothing goes uncounted. Round 0 includes the start.
    exchange = fmean(
        now.ended - before.ended - now.train - now.evaluate
        for before, now in pairwise(rounds[: options["rounds"]])
    )
    return Trial(rounds, options["rounds"], exchange, seconds, cpu, lines, notes)


def _cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _flower(python: Path, options: Options, hosts: Lines, start: float) -> Outcome:
    rounds = []
    for each in flower_run.run_flower(python, options, hosts):
        seconds = each["ended"] - start, fmean(each["train"]), each["evaluate"]
        rounds.append(Round(*seconds, each["accuracy"], each["accuracy"]))
    return rounds, {}


def _peerfl(options: Options, hosts: Lines, start: float) -> Outcome:
    addresses = [f"{hosts.address(host)}:{PORT}" for host in range(SITES)]
    records = run_sites(addresses, {**options, **PEERFL}, addresses, hosts).honest_records
    rounds, phases, mixed = [], [], []
    for number in sorted({record["round"] for record in records}):
        sites = [record for record in records if record["round"] == number]
        ended = fmean(datetime.fromisoformat(each["chain"]["time"]).timestamp() for each in sites)
        names = sorted({name for each in sites for name in each["seconds"]})
        mean = {name: fmean(each["seconds"].get(name, 0) for each in sites) for name in names}
        accuracies = [each["accuracy"] or 0.0 for each in sites]
        seconds = ended - start, mean["train"], mean.get("evaluate", 0.0)
        rounds.append(Round(*seconds, fmean(accuracies), min(accuracies)))
        phases.append(mean)
        mixed.append(fmean(len(each["mixed"]) for each in sites))
    return rounds, {"phases": phases, "neighbours_mixed": mixed}
