"""The layout of a sweep's folder: a run folder for each cell, and the list of current cells."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock

from peerfl.config import migrations, settings
from peerfl.errors import InputError
from peerfl.results.folder import make_directory
from peerfl.results.outcome import Outcome, phase_seconds
from peerfl.results.summary import write_summary
from peerfl.support.files import refuse_to_replace, write_atomically
from peerfl.sweep.grid import Cell
from peerfl.sweep.manifest import MANIFEST, read_or_empty
from peerfl.sweep.table import write_table


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.table = path / "results.csv"
        self.page = path / "report.html"
        self.manifest = path / MANIFEST

    def run(self, cell: Cell) -> Path:
        return self.path / "runs" / cell.name

    @contextmanager
    def claim(self, cells: list[Cell]) -> Iterator[None]:
        """Holds the folder for one sweep, and notes which of its runs belong to this grid."""
        if (self.path / "config.yaml").exists():
            raise InputError(f"{self.path} holds a run, not a sweep; choose another --out")
        for path in (self.manifest, self.table, self.page):
            refuse_to_replace(path, lambda _: self._holds_a_sweep(), "choose another --out")
        make_directory(self.path / "runs")
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"the sweep in {self.path} is still going") from None
        with held:
            runs = {cell.name: migrations.changed_settings(cell.config) for cell in cells}
            manifest = {"format": migrations.FORMAT, "runs": runs}
            write_atomically(self.manifest, json.dumps(manifest, indent=1))
            yield

    def _holds_a_sweep(self) -> bool:
        """Whether its manifest says so, or its runs if the manifest is damaged."""
        return "runs" in read_or_empty(self.manifest) or any(self.path.glob("runs/*/outcome.json"))

    def cells(self) -> list[Cell]:
        manifest = read_or_empty(self.manifest)
        migrations.check_format(self.manifest, manifest)
        runs = manifest.get("runs")
        if not (runs and isinstance(runs, dict) and all(map(_is_cell, runs, runs.values()))):
            raise InputError(f"{self.manifest} is damaged; start the sweep again to rewrite it")
        return [
            Cell(name, settings.validate(migrations.fill_in(values)))
            for name, values in runs.items()
        ]

    def outcome(self, cell: Cell) -> Outcome:
        """The stored outcome. Reading thousands of runs' rounds again would take minutes."""
        stored = read_or_empty(self.run(cell) / "outcome.json")
        summary = read_or_empty(self.run(cell) / "summary.json") if stored else {}
        seconds, error = stored.get("seconds", {}), stored.get("error")
        return Outcome(cell.name, cell.config, summary, seconds, error)

    def refresh(self) -> list[Outcome]:
        """Sums up again each run that has ended, and rewrites the table."""
        outcomes = []
        for cell in self.cells():
            known = self.outcome(cell)
            outcomes.append(known if known.status == "pending" else self.record(cell, known.error))
        write_table(self.table, outcomes)
        return outcomes

    def record(self, cell: Cell, error: str | None) -> Outcome:
        """Sums up whatever the cell's run has left behind."""
        out, outcome = self.run(cell), Outcome(cell.name, cell.config, error=error)
        if (out / "config.yaml").exists():
            try:
                outcome = replace(outcome, summary=write_summary(out), seconds=phase_seconds(out))
            except InputError as damage:
                outcome = replace(outcome, error=error or str(damage))
        stored = {"seconds": outcome.seconds, "error": outcome.error}
        write_atomically(out / "outcome.json", json.dumps(stored))
        return outcome


def _is_cell(name: str, values: Any) -> bool:
    return isinstance(values, dict) and name == Path(name).name != ".."
