"""peerfl topology"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from peerfl.errors import InputError
from peerfl.support.files import refuse_to_replace, replacing

if TYPE_CHECKING:
    import networkx as nx
    import numpy as np

    from peerfl.topology import Topology

IMAGE_FORMATS = (".png", ".svg", ".pdf")
TITLE = "Drawn by peerfl topology"  # in an image's metadata, which tells ours from other files
MAX_LISTED = 32
MAX_DRAWN = 500_000
MAX_SEARCH = 10**7  # nodes × links; the diameter takes a search from every node


@click.command()
@click.argument("spec", metavar="[SPEC_OR_FILE]", required=False)
@click.option("--topology", "named", metavar="TEXT", help="The same as the argument.")
@click.option("--nodes", metavar="N", help="Number of nodes; by default a file's own, or else 8.")
@click.option("--seed", metavar="N", help="The run's seed.  [default: 0]")
@click.option("--round", type=click.IntRange(0), default=0, help="Which round's graph, from 0.")
@click.option("--draw", type=click.Path(path_type=Path), help="Draw it in a .png, .svg or .pdf.")
def topology(
    spec: str | None,
    named: str | None,
    nodes: str | None,
    seed: str | None,
    round: int,
    draw: Path | None,
) -> None:
    """Show a graph's degrees and connectivity: full, ring, er:P, regular:K, or a file."""
    if spec and named:
        raise InputError("give the topology once: as the argument, or as --topology")
    if draw and draw.suffix.lower() not in IMAGE_FORMATS:
        raise InputError(f"--draw {draw}: the name must end in {', '.join(IMAGE_FORMATS)}")
    if draw:
        refuse_to_replace(draw, _is_a_drawing, "delete it, or choose another --draw")
    chosen = _load(spec or named or "full", nodes, seed)
    links = chosen.adjacency(round)
    if draw and links.sum() > 2 * MAX_DRAWN:
        raise InputError(f"--draw takes a graph of at most {MAX_DRAWN:,} links")
    for warning in chosen.warnings:
        click.echo(f"Warning: {warning}", err=True)
    if chosen.probability < 1:
        click.echo(f"round {round}; each round keeps a link with probability {chosen.probability}")
    click.echo(_describe(links, chosen.names))
    if draw:
        _draw(chosen.graph(round), draw)
        click.echo(f"drawn in {draw}")


def _load(spec: str, nodes: str | None, seed: str | None) -> "Topology":
    from peerfl.config import settings
    from peerfl.config.names import is_graph_file
    from peerfl.topology import Topology

    options = {"topology": spec, "nodes": nodes, "seed": seed}
    config = settings.validate(settings.anchor(options, Path.cwd()))
    if nodes is None and is_graph_file(config.topology):
        return Topology.read(Path(config.topology), config.seed)
    return Topology.of(config)


def _describe(links: "np.ndarray", names: list[str]) -> str:
    import networkx as nx

    from peerfl.topology.connectivity import count_parts, cut_nodes

    degrees, parts = links.sum(axis=1), count_parts(links)
    facts = {
        "nodes": len(links),
        "links": degrees.sum() // 2,
        "degree": f"min {degrees.min()}, mean {degrees.mean():.1f}, max {degrees.max()}",
        "connected": "yes" if parts == 1 else f"no, {parts} parts",
        "isolated": _ranks((degrees == 0).nonzero()[0]),
        "cut nodes": _ranks(cut_nodes(links)),
    }
    if parts == 1 and len(links) * degrees.sum() // 2 <= MAX_SEARCH:
        facts["diameter"] = nx.diameter(nx.from_numpy_array(links))
    lines = [f"{name:<10} {value}" for name, value in facts.items()]
    if len(links) <= MAX_LISTED:
        lines += ["", "node  degree  neighbours"]
        lines += [f"{i:>4}  {degrees[i]:>6}  {_ranks(r.nonzero()[0])}" for i, r in enumerate(links)]
    if names:
        lines += ["", "rank  name"]
        lines += [f"{i:>4}  {n if n.isprintable() else repr(n)}" for i, n in enumerate(names)]
    return "\n".join(lines)


def _ranks(nodes: Iterable[int]) -> str:
    ranks = sorted(nodes)
    more = f" and {len(ranks) - MAX_LISTED} more" if len(ranks) > MAX_LISTED else ""
    return (" ".join(map(str, ranks[:MAX_LISTED])) or "none") + more


def _is_a_drawing(path: Path) -> bool:
    return TITLE.encode() in path.read_bytes()


def _draw(graph: "nx.Graph", path: Path) -> None:
    from peerfl.report.figures import style
    from peerfl.report.network import draw_network
    from peerfl.results.folder import make_directory

    kind = path.suffix[1:].lower()
    metadata = {"Title": TITLE} | ({"Date": None} if kind == "svg" else {})
    make_directory(path.parent)
    with style(), replacing(path) as partial:
        figure: Any = draw_network(graph, size=(5, 5)).figure
        figure.savefig(partial, format=kind, dpi=150, metadata=metadata)
