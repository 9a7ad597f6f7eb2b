"""peerfl audit"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peerfl.errors import InputError
from peerfl.support.text import printable

if TYPE_CHECKING:
    from peerfl.results.audit import Audit

MOST_FAULTS = 20  # that are listed for a node
UNPINNED = (
    "These folders carry their own certificates, so someone could have signed them anew with "
    "other keys. To rule that out, give your own copy of the members file as --members."
)


@click.command()
@click.argument("run", type=Path)
@click.option("--members", type=Path, metavar="FILE", help="Require these members' certificates.")
@click.option("--models", is_flag=True, help="List every model that was sent.")
def audit(run: Path, members: Path | None, models: bool) -> None:
    """Check a run's signed records, and list what left each site."""
    from peerfl.config import settings
    from peerfl.network.members import read_members
    from peerfl.results.audit import Audit, compare
    from peerfl.results.folder import NodeFolder

    config, folders = settings.load(run), NodeFolder.all_in(run)
    if not folders:
        raise InputError(f"{run} has no node's folder")
    pinned = [each.identity for each in read_members(members)] if members else None
    audits = [Audit(folder, config, pinned) for folder in folders]
    compare(audits)
    sites = pinned or [site for each in audits for site, _ in each.signatures]
    names = {site.rank: site.name for site in sites}
    for each in audits:
        for line in _describe(each, names, models):
            click.echo(printable(line))
    if any(each.faults for each in audits):
        click.echo("The audit failed.")
        raise SystemExit(1)
    if not any(each.is_signed for each in audits):
        click.echo("The run is unsigned, so an alteration would not show. Only members sign.")
    else:
        click.echo(f"Nothing signed was altered. {'' if members else UNPINNED}".strip())


def _describe(audit: "Audit", names: Mapping[int, str], every_model: bool) -> Iterator[str]:
    def name(rank: int) -> str:
        return f"{names[rank]} (node {rank})" if rank in names else f"node {rank}"

    history, first = audit.history, audit.history.signed_from
    state = "unsigned" if first is None else f"signed from round {first}" if first else "signed"
    yield f"{name(audit.rank)}: {history.chain.length} records, {state}"
    if audit.owner and history.times:
        yield f"  from {history.times[0]} to {history.times[-1]}"
        yield f"  certificate {audit.owner.fingerprint}"
    for j in sorted(history.bytes_sent.keys() | history.models_sent.keys()):
        sent = history.models_sent[j]
        count = f"; models among them: {len(sent)}" if audit.is_signed else ""
        yield f"  sent to {name(j)}: {history.bytes_sent[j]:,} bytes{count}"
        for round, each in sent if every_model else sent[-1:]:
            label, cut = "" if every_model else "the last, ", "" if each["whole"] else ", cut short"
            yield f"    {label}round {round}, {each['step']}: {each['digest']}{cut}"
    if audit.model:
        signers = ", ".join(name(site.rank) for site in audit.signers) or "nobody"
        yield f"  final model {audit.model}, signed by {signers}"
    for site, said in audit.signatures:
        if said["model"] != audit.model:
            yield f"  {name(site.rank)} signed another model, {said['model']}"
    if audit.signatures:
        for j in sorted(history.fingerprints.keys() - {site.rank for site, _ in audit.signatures}):
            yield f"  {name(j)} gave no valid signature"
    yield from (f"  Note: {each} was sealed, but is not here to check" for each in audit.absent)
    yield from (f"  Note: {each}" for each in audit.cautions)
    yield from (f"  FAILED: {each}" for each in audit.faults[:MOST_FAULTS])
    if more := audit.faults[MOST_FAULTS:]:
        yield f"  FAILED: and {len(more)} more"
