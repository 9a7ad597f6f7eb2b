"""Prints a table of docs/results.md from the results.csv of a sweep in launch/robustness/."""

import csv
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from peerfl.config.names import ATTACKS

BOUNDS = ("oracle", "local")
FLAGS = ("nnm", "compress")  # which make another rule of a rule
MOST_COLUMNS = 10  # more attacks than this go down the page


class Run(NamedTuple):
    rule: str
    setting: str
    attack: str
    scale: str
    seed: int
    accuracy: float


def read(path: Path) -> Iterator[Run]:
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            if row["status"] == "complete" or row.get("far_apart") == "True":
                setting = f"{row['model']}, {float(row['byzantine']):.0%}, "
                setting += f"{row['partition'] or 'natural'}, {row['topology']}"
                yield Run(
                    row["rule"] + "".join(f" --{flag}" for flag in FLAGS if row[flag] == "True"),
                    "pooled" if row["nodes"] == "1" else setting,
                    row["attack"],
                    f"{float(row['attack_scale']):g}" if row["attack_scale"] else "default",
                    int(row["seed"]),
                    100 * float(row["honest_accuracy"]),
                )


def grouped(runs: Iterable[Run], field: str) -> dict[str, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[getattr(run, field)].append(run)
    return groups


def worst(runs: list[Run]) -> str:
    """The lowest accuracy of each seed, averaged."""
    lowest = [min(run.accuracy for run in each) for each in grouped(runs, "seed").values()]
    return f"{fmean(lowest):.1f}" if lowest else ""


def cell(runs: list[Run]) -> str:
    """An attack at its most harmful scale, which is named where there was a choice."""
    if len(grouped(runs, "scale")) < 2:
        return worst(runs)
    return f"{worst(runs)} ({min(runs, key=lambda run: run.accuracy).scale})"


def table(runs: list[Run]) -> list[Sequence[str]]:
    """A row for each rule in each setting, with that setting's bounds."""
    tried = {run.attack for run in runs if run.rule not in BOUNDS}
    attacks = sorted(tried, key=lambda name: [*ATTACKS, name].index(name))
    rows: list[Sequence[str]] = [
        ["rule", "setting", *map(code, attacks), "worst", *map(code, BOUNDS)]
    ]
    for setting, same in grouped(runs, "setting").items():
        by_rule = grouped(same, "rule")
        bounds = [worst(by_rule.pop(rule, [])) for rule in BOUNDS]
        for rule, own in by_rule.items():
            cells = (cell(grouped(own, "attack")[attack]) for attack in attacks)
            rows.append([code(rule), setting, *cells, f"**{worst(own)}**", *bounds])
    return list(zip(*rows, strict=True)) if len(attacks) > MOST_COLUMNS else rows


def code(name: str) -> str:
    return f"`{name}`"


def main(path: Path) -> None:
    runs = list(read(path))
    header, *rows = table([run for run in runs if run.setting != "pooled"])
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
    if pooled := [run.accuracy for run in runs if run.setting == "pooled"]:
        print(f"\nOn the pooled data, the best of {len(pooled)} runs reaches {max(pooled):.1f}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: robustness_table.py RESULTS.csv")
    main(Path(sys.argv[1]))
