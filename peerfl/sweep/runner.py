"""Runs the cells of a grid that are not yet complete, and tabulates all of them."""

import shutil
from collections.abc import Callable
from contextlib import closing
from typing import Any

from peerfl.config.datasets import DATASETS
from peerfl.data.sources import load_corpus
from peerfl.report import write_comparison
from peerfl.results.folder import NodeFolder, make_directory
from peerfl.results.outcome import Outcome
from peerfl.support.environment import cores
from peerfl.sweep.folder import SweepFolder
from peerfl.sweep.grid import Cell, Grid
from peerfl.sweep.pool import work_through
from peerfl.sweep.table import write_table


def run_sweep(
    grid: Grid,
    jobs: int | None = None,
    on_start: Callable[[list[Cell]], None] = lambda cells: None,
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
) -> list[Outcome]:
    """Runs a grid, and writes its table however that ends. `on_start` gets the cells to do."""
    folder = SweepFolder(grid.out)
    with folder.claim(grid.cells):
        todo = [cell for cell in grid.cells if not folder.outcome(cell).is_done]
        _load_shared_data(todo)
        on_start(todo)
        widest = max((_processes(grid, c) * (c.config.threads or 1) for c in todo), default=1)
        jobs = max(1, min(jobs or cores() // widest, len(todo)))
        try:
            requests = ((cell, _job(grid, folder, cell, jobs)) for cell in todo)
            with closing(work_through(requests, jobs)) as ended:
                for cell, error in ended:
                    outcome = folder.record(cell, error)
                    if outcome.is_done and not grid.keep_models:
                        for node in NodeFolder.all_in(folder.run(cell)):
                            node.discard_weights()
                    on_outcome(outcome)
        finally:
            outcomes = [folder.outcome(cell) for cell in grid.cells]
            write_table(folder.table, outcomes)
        write_comparison(folder.page, outcomes, grid.out.name)
    return outcomes


def _load_shared_data(cells: list[Cell]) -> None:
    """Builds the cache in sight of the user, and says once what would fail every run."""
    sources = {(cell.config.dataset, cell.config.data_dir) for cell in cells}
    if len(sources) == 1 and (source := sources.pop())[0] in DATASETS:
        load_corpus(*source)


def _processes(grid: Grid, cell: Cell) -> int:
    return cell.config.nodes * cell.config.processes if grid.mode == "run" else 1


def _job(grid: Grid, folder: SweepFolder, cell: Cell, jobs: int) -> dict[str, Any]:
    out = folder.run(cell)
    resume = (out / "config.yaml").exists()
    if not resume:
        shutil.rmtree(out, ignore_errors=True)  # a start that got nowhere
    make_directory(out)
    config = cell.config.replace(
        out=out, resume=resume, compare_alone=bool(cell.config.compare_alone)
    )
    if not config.threads and jobs > 1:  # a run that has the machine to itself chooses better
        config = config.replace(threads=max(1, cores() // jobs // _processes(grid, cell)))
    return {"mode": grid.mode, "options": config.model_dump(mode="json")}
