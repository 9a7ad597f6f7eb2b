"""How many copies of a large model a node holds at its peak, and its launcher meanwhile."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.commands import run_nodes
from benchmarks.results import MB, Result, Row, Setup

NODES = 3
# Plain SGD, which itself needs two copies. The second round trains after an exchange.
OPTIONS = {"rounds": 2, "momentum": 0, "batch_size": 16, "lr": 0.01}
DEFENCES: dict[str, dict[str, object]] = {
    "sketchguard": {"rule": "sketchguard"},
    "peerguard": {"rule": "peerguard"},
    "peerguard --outer-momentum 0.5": {"rule": "peerguard", "outer_momentum": 0.5},
}
MODELS = f"{Path(__file__).with_name('perceptrons.py')}:"
DATA = MODELS + "few_images"


def measure(setup: Setup) -> Result:
    large = MODELS + setup.pick("huge", "narrow")
    copies = {}
    for rule, defence in DEFENCES.items():
        options = OPTIONS | defence | {"dataset": DATA, "device": setup.device}
        base, run = (run_nodes(NODES, options | {"model": m}) for m in (MODELS + "slight", large))
        assert any(len(record["mixed"]) == NODES - 1 for record in run.honest_records)
        size = run.honest_records[0]["bytes_full"] // (NODES - 1)
        copies[rule] = (max(run.peak_bytes) - max(base.peak_bytes)) / size
    around = [_around_the_nodes(model) for model in (MODELS + "slight", large)]
    rows = [
        Row(
            f"a node's peak memory beyond torch's own, a {size / MB:.0f} MB model, plain SGD",
            ", ".join(f"`{rule}` {count:.1f}" for rule, count in copies.items()) + " model copies",
        ),
        Row(
            f"the launcher, torchrun and {NODES} supervisors, while the nodes train",
            f"{around[1] / MB:.0f} MB with that model, {around[0] / MB:.0f} MB with a tiny one",
        ),
    ]
    return Result(rows, {"model_bytes": size, "copies": copies, "around_bytes": around})


def _around_the_nodes(model: str) -> int:
    """The most that `peerfl run` has resident outside the training processes."""
    with tempfile.TemporaryDirectory(prefix="peerfl-benchmark-") as folder:
        options = OPTIONS | {
            "model": model,
            "dataset": DATA,
            "rule": "sketchguard",
            "nodes": NODES,
            "out": f"{folder}/run",
        }
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        command, most = [sys.executable, "-m", "peerfl", "run", *flags], 0
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as launcher:
            while launcher.poll() is None:
                with suppress(OSError, psutil.Error):
                    nodes = {int(pid.read_text()) for pid in Path(folder).glob("run/*/pid")}
                    if len(nodes) == NODES:
                        everyone = [launcher, *launcher.children(recursive=True)]
                        others = [each for each in everyone if each.pid not in nodes]
                        most = max(most, sum(each.memory_info().rss for each in others))
                time.sleep(0.05)
    assert most and launcher.returncode == 0
    return most
