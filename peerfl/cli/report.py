"""peerfl report"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from peerfl.errors import InputError
from peerfl.support.files import refuse_to_replace
from peerfl.support.text import printable

if TYPE_CHECKING:
    from peerfl.results.outcome import Outcome


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=Path)
@click.option(
    "--out",
    type=click.Path(path_type=Path, dir_okay=False),
    help="The page that compares the folders; by default comparison.html, if there are several.",
)
@click.option("--merge", is_flag=True, help="The folders are the sites' parts of one run.")
@click.option("--to", type=Path, metavar="DIR", help="With --merge: a new folder for the whole.")
def report(folders: tuple[Path, ...], out: Path | None, merge: bool, to: Path | None) -> None:
    """Write the report of a run or sweep, or compare or merge several."""
    if merge != bool(to):
        raise InputError("--merge and --to go together")
    if merge and out:
        raise InputError("--out names a comparison; --merge writes its report in --to")
    from peerfl.report import write_comparison
    from peerfl.results.folder import make_directory

    distinct = list({folder.resolve(): folder for folder in folders}.values())
    if to:
        from peerfl.report import merge as merging

        for warning in merging.merge(distinct, to):
            click.echo(f"Warning: {printable(warning)}", err=True)
        click.echo(to / "report.html")
        return
    if out or len(distinct) > 1:
        out = out or Path("comparison.html")
        refuse_to_replace(out, _is_a_report, "delete it, or choose another --out")
    rewritten = [_rewrite(folder) for folder in distinct]
    if out:
        make_directory(out.parent)
        outcomes = [outcome for some, _ in rewritten for outcome in some]
        click.echo(write_comparison(out, outcomes, out.stem, all(known for _, known in rewritten)))


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        return " · peerfl</title>".encode() in file.read(4096)


def _rewrite(folder: Path) -> tuple[list["Outcome"], bool]:
    """The folder's runs, and whether their attackers are known."""
    from peerfl.config import settings
    from peerfl.report import write_comparison, write_report
    from peerfl.results.folder import attackers_are_known
    from peerfl.results.outcome import Outcome, phase_seconds
    from peerfl.results.summary import write_summary
    from peerfl.sweep.folder import SweepFolder

    sweep = SweepFolder(folder)
    if sweep.manifest.exists():
        outcomes = sweep.refresh()
        click.echo(write_comparison(sweep.page, outcomes, folder.resolve().name))
        return outcomes, True
    summary, config = write_summary(folder), settings.load(folder)
    click.echo(write_report(folder))
    outcome = Outcome(str(folder), config, summary, phase_seconds(folder))
    return [outcome], attackers_are_known(config, folder)
