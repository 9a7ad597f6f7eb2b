"""Runs the benchmarks, keeps their results, and prints the table."""

import json
import time
from pathlib import Path
from typing import Any, Literal

import click

from benchmarks import isolated
from benchmarks.results import Row, Setup
from peerfl.support.files import write_atomically

NAMES = (
    *("sketch", "defence", "scaling", "training", "link"),
    *("uplink", "coding", "simulation", "memory", "copies"),
    *("judging", "growth", "encryption", "tls", "line", "unequal", "join", "tables", "privacy"),
    *("chat", "pictures", "sharding", "flower"),
)
ROOT = Path(__file__).parent.parent


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES), metavar="[NAME]...")
@click.option("--only", is_flag=True, help=f"Measure just the NAMEs, from: {', '.join(NAMES)}.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--quick", is_flag=True, help="Rehearse at sizes too small to mean anything.")
def main(names: tuple[str, ...], only: bool, device: Literal["cpu", "cuda"], quick: bool) -> None:
    """Measure time, memory and traffic. Rows not measured now show their last result."""
    if device == "cuda" and not isolated.has_gpu():
        raise click.UsageError("--device cuda: this torch sees no GPU")
    if device == "cpu" and not quick:
        file, images = ROOT / "benchmarks/results.json", ROOT / "docs/images"
    else:
        images = ROOT / "runs" / f"benchmarks-{device}{'-quick' * quick}"
        file = images / "results.json"
    images.mkdir(parents=True, exist_ok=True)

    for name in names if names or only else NAMES:
        click.echo(f"{time.strftime('%X')} measuring {name}", err=True)
        result = isolated.measure(name, Setup(device, quick))
        results = _read(file) | {name: result}
        write_atomically(file, json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    results = _read(file)
    if "scaling" in results:
        from benchmarks.plots import draw_scaling

        draw_scaling(results["scaling"]["figures"], images)

    click.echo("| name | what | measured |\n| --- | --- | --- |")
    for name in (name for name in NAMES if name in results):
        for row in map(Row._make, results[name]["rows"]):
            click.echo(f"| {name} | {row.what} | {row.measured} |")


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text()) if file.exists() else {}


if __name__ == "__main__":
    main()
