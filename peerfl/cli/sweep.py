"""peerfl sweep"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from peerfl.cli.options import GroupedCommand, config_options

if TYPE_CHECKING:
    from peerfl.results.outcome import Outcome
    from peerfl.sweep.grid import Cell, Grid


@click.command(cls=GroupedCommand)
@click.argument("grid_file", type=click.Path(path_type=Path))
@click.option("--jobs", type=click.IntRange(1), help="Runs at once; by default, up to the cores.")
@click.option("--mode", metavar="simulate|run", help="In one process, or on real ones.")
@click.option("--keep-models/--no-keep-models", default=None, help="Keep finished runs' weights.")
@click.option("--dry-run", is_flag=True, help="Check the grid and list its runs.")
@config_options
def sweep(grid_file: Path, jobs: int | None, dry_run: bool, **options: Any) -> None:
    """Run every cell of a grid of settings, and tabulate the results.

    A flag applies to every cell. --out is the sweep's folder, by default runs/ and the grid's
    name. Start the same command again to continue.
    """
    from peerfl.sweep import read_grid

    grid = read_grid(grid_file, **options)
    if dry_run:
        click.echo("\n".join(cell.name for cell in grid.cells))
        click.echo(f"{len(grid.cells)} runs, into {grid.out}", err=True)
        return
    outcomes = _run_with_progress(grid, jobs)
    done = sum(outcome.is_done for outcome in outcomes)
    complete = sum(outcome.status == "complete" for outcome in outcomes)
    apart = f"; in {done - complete} more the nodes ended far apart" if done > complete else ""
    click.echo(f"{complete} of {len(outcomes)} runs complete{apart}")
    click.echo(f"Table:  {grid.out / 'results.csv'}\nReport: {grid.out / 'report.html'}")
    if done < len(outcomes):
        sys.exit(3 if done else 1)


def _run_with_progress(grid: "Grid", jobs: int | None) -> list["Outcome"]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from peerfl.sweep import run_sweep

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    total = len(grid.cells)
    task = bar.add_task("Runs", total=total)

    def start(todo: list["Cell"]) -> None:
        bar.reset(task, completed=total - len(todo))
        console.print(f"{total} runs, {total - len(todo)} already complete, in {grid.out}")
        bar.start()

    def show(outcome: "Outcome") -> None:
        bar.advance(task)
        accuracy = outcome.summary.get("honest_accuracy")
        result = outcome.status if accuracy is None else f"accuracy {accuracy:.1%}"
        if outcome.summary.get("far_apart"):
            result += ", far apart"
        if outcome.error:
            result = f"{outcome.status}: {outcome.error}"
        console.print(f"[{bar.tasks[0].completed:.0f}/{total}] {outcome.name}  {result}")

    try:
        return run_sweep(grid, jobs, start, show)
    finally:
        if console.is_terminal:
            bar.stop()
