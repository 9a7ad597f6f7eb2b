"""peerfl predict"""

from pathlib import Path

import click


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
@click.argument("file", type=Path)
@click.option(
    "--to", type=click.Path(path_type=Path, dir_okay=False), required=True, help="The CSV to write."
)
@click.option("--model", metavar="FILE.py:NAME", help="The code of a model of your own.")
@click.option("--force", is_flag=True, help="Replace the file at --to, whatever it holds.")
def predict(folder: Path, file: Path, to: Path, model: str | None, force: bool) -> None:
    """Apply an exported model to a table's rows."""
    from peerfl.export.predict import predict

    click.echo(f"Wrote {predict(folder, file, to, model, force):,} predictions to {to}")
