"""peerfl schema"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from peerfl.errors import InputError

if TYPE_CHECKING:
    from peerfl.data.files.schema import Schema


@click.command()
@click.argument("file", type=Path)
@click.option("--to", type=click.Path(path_type=Path, dir_okay=False), help="The file to write.")
@click.option("--target", metavar="COLUMN", help="The column to predict; or leave it to the run.")
@click.option("--text", metavar="COLUMN", help="The column that a Hugging Face model reads.")
@click.option("--classes", metavar="A,B,C", help="All sites' labels, if this file may lack some.")
@click.option("--regress", is_flag=True, help="Predict a number, though the target has few values.")
@click.option("--categories", metavar="COLUMN,...", help="Columns whose numbers are only names.")
@click.option("--force", is_flag=True, help="Replace the file at --to, whatever it holds.")
def schema(
    file: Path,
    to: Path | None,
    target: str | None,
    text: str | None,
    classes: str | None,
    regress: bool,
    categories: str | None,
    force: bool,
) -> None:
    """Describe a table's columns, classes and scaling, for all sites to share.

    Without --to, the schema is printed.
    """
    from peerfl.config.jobs import split_names
    from peerfl.data.files.inference import infer
    from peerfl.data.files.table import read_table
    from peerfl.results.folder import make_directory
    from peerfl.support.files import refuse_to_replace

    if regress and classes:
        raise InputError("--regress predicts a number, so --classes does not apply")
    if (regress or classes or text) and not target:
        raise InputError("--regress, --classes and --text need --target")
    if to and to.resolve() == file.resolve():
        raise InputError(f"--to would overwrite the table {file}")
    table = read_table(file, [target] if target else [])
    made = infer(
        table,
        target,
        text,
        classes=split_names(classes),
        regress=regress,
        categories=split_names(categories),
    )
    if to is None:
        click.echo(made.model_dump_json(indent=2))
        return
    if not force:
        refuse_to_replace(to, made.is_in, "choose another --to, or add --force")
    make_directory(to.parent)
    made.save(to)
    click.echo(f"{_describe(made)}\nWrote {to}, from {len(table):,} rows. Check it, then share it.")


def _describe(made: "Schema") -> str:
    lines = [f"Column:  {column.name}, {column.kind}" for column in made.columns]
    if made.target:
        kind = f"one of {', '.join(made.classes)}" if made.classes else "a number"
        reads = f"the text in {made.text}" if made.text else f"{made.width} numbers a row"
        lines += [f"Target:  {made.target.name}, {kind}", f"A model reads {reads}."]
    return "\n".join(lines)
