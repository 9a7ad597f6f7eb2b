"""peerfl predict"""

from pathlib import Path

import click

from peerfl.cli.options import reading_options
from peerfl.config.reading import Reading


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
@click.argument("file", type=Path)
@click.option(
    "--to", type=click.Path(path_type=Path, dir_okay=False), required=True, help="The CSV to write."
)
@click.option("--model", metavar="FILE.py:NAME", help="The code of a model of your own.")
@click.option(
    "--force", is_flag=True, help="Replace any file at --to, and accept columns that do not fit."
)
@reading_options
def predict(
    folder: Path, file: Path, to: Path, model: str | None, force: bool, reading: Reading
) -> None:
    """Apply an exported model to a table's rows, or to a folder's pictures."""
    from peerfl.export.predict import predict

    click.echo(f"Wrote {predict(folder, file, to, model, force, reading):,} predictions to {to}")
