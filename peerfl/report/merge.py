"""Gathers the folders that the sites of one run wrote, into one run folder.

They may come from other organisations, so only known files are copied, and no link is followed.
"""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from peerfl.config import Config, settings
from peerfl.config.inputs import locate
from peerfl.config.jobs import SCHEMA_FILE
from peerfl.data.files import cells
from peerfl.errors import InputError, PeerflError
from peerfl.report.run import write_report
from peerfl.results import evaluation, membership, privacy, tables, warnings
from peerfl.results.audit import Audit, compare
from peerfl.results.folder import NodeFolder, is_running, make_directory, still_going
from peerfl.results.links import read_links
from peerfl.results.summary import write_summary
from peerfl.support.files import read_text

# Who attacks is a site's own affair, and the number of members grows.
ROLES = ("nodes", "attack", "byzantine")
NOTES = (
    privacy.FILE,
    warnings.FILE,
    membership.FILE,
    tables.FILE,
    evaluation.FILE,
)
MOST_FAULTS = 5  # in one message
Sites = dict[Path, Config]


def merge(outs: list[Path], to: Path) -> list[str]:
    """Returns any warnings. The new folder appears whole, with its report, or not at all."""
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"{to} exists and is not an empty folder; choose another --to")
    sites = {out: settings.load(out) for out in outs}
    nodes = _nodes(sites)
    config, differences = _with_roles(sites, nodes), list(_differences(sites))
    differences += _audit(sites, nodes)
    make_directory(to.parent)
    try:
        with tempfile.TemporaryDirectory(prefix=".peerfl-", dir=to.parent) as scratch:
            merged = Path(scratch, to.resolve().name)  # the page is named after it
            merged.mkdir()
            settings.write(config, merged)
            _copy(outs[0] / SCHEMA_FILE, merged)
            for rank, node in nodes.items():
                _copy_node(node, NodeFolder(merged, rank), config.total_rounds)
            first = NodeFolder(merged, min(nodes))
            warnings.keep_warnings(first, warnings.warnings_in(merged) + differences)
            write_summary(merged)
            write_report(merged)
            merged.replace(to.resolve())
    except OSError as error:
        raise PeerflError(f"cannot merge into {to}: {error}") from None
    return differences


def _nodes(sites: Sites) -> dict[int, NodeFolder]:
    nodes: dict[int, NodeFolder] = {}
    for out in sites:
        if is_running(out):
            raise InputError(f"{still_going(out)}; `peerfl status` shows it meanwhile")
        if not (folders := NodeFolder.all_in(out)):
            raise InputError(f"{out} has no node's folder")
        for node in folders:
            if (first := nodes.setdefault(node.rank, node)) is not node:
                raise InputError(f"{first.path} and {node.path} are both node {node.rank}")
    return nodes


def _differences(sites: Sites) -> Iterator[str]:
    """Refuses the folders of another run, and names what sites of one run may differ in."""
    (first, ours), *others = sites.items()
    for out in sites:
        if _schema(out) != _schema(first):
            raise InputError(f"{first} and {out} are not of one run: their schemas differ")
    for key in Config.model_fields:
        if key in ROLES or (key in settings.OPERATIONAL and key not in settings.SHARED):
            continue
        for out, theirs in others:
            a, b = getattr(ours, key), getattr(theirs, key)
            if a == b or (locate(a) and locate(b)):  # each site has its own paths
                continue
            difference = f"{settings.flag(key)} is {a} in {first}, but {b} in {out}"
            if key in settings.SHARED:
                raise InputError(f"these are not of one run: {difference}")
            yield f"{difference}; the report shows the first"
            break


def _audit(sites: Sites, nodes: dict[int, NodeFolder]) -> Iterator[str]:
    """Refuses folders that were altered, and names the members for which that cannot be told."""
    audits = [Audit(node, sites[node.path.parent]) for node in nodes.values()]
    compare(audits)
    if faults := [fault for each in audits for fault in each.faults]:
        more = "; `peerfl audit` lists more" if faults[MOST_FAULTS:] else ""
        raise InputError("; ".join(faults[:MOST_FAULTS]) + more)
    for each in audits:
        if first := each.history.signed_from:
            yield f"{each.folder.path} is signed only from round {first}"
        elif first is None and any(config.members for config in sites.values()):
            yield f"{each.folder.path} is unsigned"
        yield from each.cautions


def _schema(out: Path) -> str | None:
    """In any letter case, as the handshake compares it."""
    return cells.key(read_text(out / SCHEMA_FILE)) if (out / SCHEMA_FILE).exists() else None


def _with_roles(sites: Sites, nodes: dict[int, NodeFolder]) -> Config:
    """The first site's settings, under which just those nodes attack that did so at home."""
    attackers = {rank for rank, node in nodes.items() if rank in sites[node.path.parent].attackers}
    for each in sorted(sites.values(), key=lambda config: -config.nodes):
        if each.attackers & nodes.keys() == attackers:
            roles = {key: getattr(each, key) for key in ROLES}
            return next(iter(sites.values())).replace(**roles)
    raise InputError("the sites' --attack and --byzantine disagree on which nodes attacked")


def _copy_node(node: NodeFolder, copy: NodeFolder, rounds: int) -> None:
    # Read here, so that a fault is named by the path that the user knows.
    read_links(node)
    membership.read_membership(node)
    done = sum(1 for _ in node.records())
    if node.finished and done < rounds:
        raise InputError(f"{node.rounds} is damaged: it has {done} rounds, but {rounds} were done")
    copy.path.mkdir()
    files = node.rounds, node.links, node.error, node.left, node.stopped, node.patterns
    for file in (*files, *(node.path / name for name in NOTES)):
        _copy(file, copy.path)
    if node.finished:  # or it is that of an earlier round
        _copy(node.model, copy.path)
    if node.model_history == node.rounds:  # likewise
        _copy(node.seal, copy.path)
    _copy(node.certificate, copy.path)
    _copy(node.alone, copy.path)
    if done == rounds and not (copy.finished or copy.error.exists() or copy.stopped.exists()):
        copy.mark_finished()  # its site has kept the model to itself


def _copy(file: Path, folder: Path) -> None:
    if file.is_symlink() or (file.exists() and not file.is_file()):
        raise InputError(f"{file} is not a plain file")
    if file.exists():
        shutil.copyfile(file, folder / file.name)
