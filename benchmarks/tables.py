"""The commands on a large CSV file, in CPU time against a process that only has pyarrow read it."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.commands import MAXRSS_UNIT, scratch
from benchmarks.results import MB, Result, Row, Setup
from peerfl.results.folder import NodeFolder

COLUMNS, TURNS, WRITTEN_AT_ONCE = 20, 3, 10_000
PEERFL = (sys.executable, "-m", "peerfl")
BARE = (sys.executable, "-c", "import sys, pyarrow.csv; pyarrow.csv.read_csv(sys.argv[1])")
START = ("--nodes=1", "--rounds=1", "--local-steps=1", "--max-samples=1000", "--threads=1")


class Cost(NamedTuple):
    seconds: float  # of CPU
    peak_bytes: float


def measure(setup: Setup) -> Result:
    rows, few = setup.pick((1_000_000, 1000), (2000, 100))
    turns, narrow = setup.pick((TURNS, 200), (1, 20))
    with scratch() as folder:
        large = _costs(folder / "large", rows, COLUMNS, turns)
        short = _costs(folder / "short", rows // 10, COLUMNS, turns)
        slim, wide = (_costs(folder / str(n), few, n, 1) for n in (narrow, 10 * narrow))
    bare, verbs = large["bare"].seconds, ("schema", "start", "predict")

    def ratios(more: dict[str, Cost], less: dict[str, Cost]) -> str:
        return ", ".join(f"{more[each].seconds / less[each].seconds:.1f}×" for each in verbs)

    results = [
        Row(
            f"{rows:,} rows of {COLUMNS} columns: `schema`, a run's start and `predict`, against "
            f"pyarrow's bare read of {bare:.2f} s",
            ", ".join(f"{large[each].seconds / bare:.1f}×" for each in verbs),
        ),
        Row(
            "their peak memory, and `predict`'s on a tenth of the rows",
            ", ".join(f"{large[each].peak_bytes / MB:.0f}" for each in verbs)
            + f" and {short['predict'].peak_bytes / MB:.0f} MB",
        ),
        Row(
            f"their time on ten times the rows; on {10 * narrow:,} columns against {narrow}",
            f"{ratios(large, short)}; {ratios(wide, slim)}",
        ),
    ]
    return Result(results, {"large": large, "short": short, "slim": slim, "wide": wide})


def _costs(folder: Path, rows: int, columns: int, turns: int) -> dict[str, Cost]:
    """The least of the turns, since page faults can triple a short process's time.

    A model for `predict` is exported from the first run.
    """
    folder.mkdir()
    table, model = _write(folder / "rows.csv", rows, columns), folder / "model"
    costs: dict[str, list[Cost]] = {"bare": [], "schema": [], "start": [], "predict": []}
    for turn in range(turns):
        job = (*PEERFL, "simulate", f"--dataset={table}", "--target=y", *START)
        costs["bare"] += (_cost(*BARE, table) for _ in range(turns))
        costs["schema"].append(_cost(*PEERFL, "schema", table, "--target=y"))
        costs["start"].append(_start(*job, out=folder / str(turn)))
        if not turn:
            _cost(*PEERFL, "export", folder / "0", "--to", model)
        costs["predict"].append(_cost(*PEERFL, "predict", model, table, "--to", folder / "to.csv"))
    return {name: Cost(*map(min, zip(*each, strict=True))) for name, each in costs.items()}


def _write(path: Path, rows: int, columns: int) -> Path:
    """Of every five inputs, three have decimals, one whole numbers, and one words."""
    rng, words = np.random.default_rng(0), np.array(["north", "south", "east", "west", "centre"])
    with path.open("w") as file:
        print(*(f"x{i}" for i in range(columns - 1)), "y", sep=",", file=file)
        for start in range(0, rows, WRITTEN_AT_ONCE):
            draws = rng.normal(50, 20, (columns - 1, min(WRITTEN_AT_ONCE, rows - start)))
            kinds = [each.round(3) for each in draws]
            kinds[3::5] = [each.astype(int) for each in draws[3::5]]
            kinds[4::5] = [words[each.astype(int) % 5] for each in draws[4::5]]
            cells = [each.tolist() for each in (*kinds, np.where(draws[0] > 50, "yes", "no"))]
            file.writelines(",".join(map(str, row)) + "\n" for row in zip(*cells, strict=True))
    return path


def _start(*command: object, out: Path) -> Cost:
    """The time until the first round's record, and the peak of the whole run."""
    seconds = []

    def watch(pid: int) -> None:
        record, process = NodeFolder(out, 0), psutil.Process(pid)
        while not record.recorded_bytes and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        seconds.append(sum(process.cpu_times()[:2]))

    peak = _cost(*command, f"--out={out}", meanwhile=watch).peak_bytes
    return Cost(seconds[0], peak)


def _cost(*command: object, meanwhile: Callable[[int], None] = lambda pid: None) -> Cost:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet) as process:
        meanwhile(process.pid)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    assert not process.returncode, f"{command} failed"
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * MAXRSS_UNIT)
