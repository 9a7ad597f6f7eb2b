"""peerfl generate"""

from pathlib import Path

import click

from peerfl.cli.options import reading_options
from peerfl.config.reading import Reading


@click.command()
@click.argument("folder", metavar="DIR", type=Path)
@click.argument("file", type=Path, required=False)
@click.option("--prompt", help="One prompt, whose answer is printed.")
@click.option(
    "--to", type=click.Path(path_type=Path, dir_okay=False), help="The JSONL to write for FILE."
)
@click.option(
    "--max-new-tokens",
    type=click.IntRange(1),
    default=256,
    show_default=True,
    help="Most tokens in an answer.",
)
@click.option("--force", is_flag=True, help="Replace any file at --to.")
@reading_options
def generate(
    folder: Path,
    file: Path | None,
    prompt: str | None,
    to: Path | None,
    max_new_tokens: int,
    force: bool,
    reading: Reading,
) -> None:
    """Have an exported language model answer a prompt, or a file's rows."""
    if (prompt is None) == (file is None) or (file is None) != (to is None):
        raise click.UsageError("give either --prompt TEXT, or a FILE and --to OUT.jsonl")
    from peerfl.export.generate import answer, answer_rows

    if file and to:
        count = answer_rows(folder, file, to, max_new_tokens, force, reading)
        click.echo(f"Wrote {count:,} answers to {to}")
    else:
        click.echo(answer(folder, str(prompt), max_new_tokens))
