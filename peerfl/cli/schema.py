"""peerfl schema"""

from pathlib import Path

import click

from peerfl.cli.options import reading_options
from peerfl.config.reading import Reading, split_names
from peerfl.errors import InputError


@click.command()
@click.argument("file", type=Path)
@click.option("--to", type=click.Path(path_type=Path, dir_okay=False), help="The file to write.")
@click.option("--target", metavar="COLUMN", help="The column to predict; or leave it to the run.")
@click.option("--text", metavar="COLUMN", help="The column that a Hugging Face model reads.")
@click.option("--classes", metavar="A,B,C", help="All sites' labels, if this file may lack some.")
@click.option("--regress", is_flag=True, help="Predict a number, though the target has few values.")
@click.option("--categories", metavar="COLUMN,...", help="Columns whose numbers are only names.")
@click.option(
    "--numbers", metavar="COLUMN,...", help="Columns of numbers that look like identifiers."
)
@click.option("--force", is_flag=True, help="Replace the file at --to, whatever it holds.")
@reading_options
def schema(
    file: Path,
    to: Path | None,
    target: str | None,
    text: str | None,
    classes: str | None,
    regress: bool,
    categories: str | None,
    numbers: str | None,
    force: bool,
    reading: Reading,
) -> None:
    """Describe a table's columns, classes and scaling, for all sites to share.

    Without --to, the schema is printed.
    """
    from peerfl.data.chat.conversations import are_instructions, columns_of
    from peerfl.data.files import description
    from peerfl.data.files.formats import read_table, within_memory
    from peerfl.data.files.inference import infer
    from peerfl.results.folder import make_directory
    from peerfl.support.files import refuse_to_replace

    if file.is_dir():
        raise InputError(f"{file} is a folder; pictures need no schema, only the same --classes")
    if regress and classes:
        raise InputError("--regress predicts a number, so --classes does not apply")
    if (regress or classes or text) and not target:
        raise InputError("--regress, --classes and --text need --target")
    if to and to.resolve() == file.resolve():
        raise InputError(f"--to would overwrite the table {file}")
    with within_memory(file):
        table = read_table(file, [target] if target else [], reading)
        if not target and are_instructions(columns_of(table)):
            raise InputError(f"{file} holds instruction data, which needs no schema")
        made = infer(
            table,
            target,
            text,
            classes=split_names(classes),
            regress=regress,
            categories=split_names(categories),
            measured=split_names(numbers),
        )
    lines = list(description.summary(table, made))
    if to is None:
        click.echo("\n".join(lines), err=True)
        click.echo(made.model_dump_json(indent=2))
        return
    if not force:
        refuse_to_replace(to, made.is_in, "choose another --to, or add --force")
    make_directory(to.parent)
    made.save(to)
    click.echo("\n".join([*lines, f"Wrote {to}. Check it, then share it."]))
