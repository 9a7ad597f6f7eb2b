"""peerfl export"""

from pathlib import Path

import click


@click.command()
@click.argument("run", type=Path)
@click.option("--to", type=Path, metavar="DIR", required=True, help="A new folder for the model.")
@click.option("--rank", type=int, help="Whose model; by default the one that most nodes hold.")
@click.option("--merge", is_flag=True, help="Fold LoRA adapters into the weights.")
@click.option("--force", is_flag=True, help="Export what would be refused as unsafe.")
def export(run: Path, to: Path, rank: int | None, merge: bool, force: bool) -> None:
    """Write a run's model as a folder to ship."""
    from peerfl.export.folder import export

    click.echo(f"Exported the model of node {export(run, to, rank, merge, force)} to {to}")
