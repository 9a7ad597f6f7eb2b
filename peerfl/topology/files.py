"""Graph files, in the formats that networkx and spreadsheets write."""

import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

import networkx as nx

from peerfl.config import MAX_NODES
from peerfl.errors import InputError, nearest
from peerfl.support.files import read_text
from peerfl.topology.tables import as_rank, read_adjacency_list, read_table

PROBABILITY = "edge_probability"
UNREAD = (".net", ".paj", ".dot", ".gv", ".g6", ".s6", ".mtx", ".gz", ".bz2", ".pkl", ".gpickle")
SHEETS = (".xlsx", ".xls", ".ods")


class GraphFile(NamedTuple):
    graph: nx.Graph  # undirected, on the ranks 0 … n−1
    names: list[str]  # by rank; none if the file numbers its nodes
    warnings: list[str]  # of what the file says and a run ignores


def read_graph(path: Path) -> GraphFile:
    suffix = path.suffix.lower()
    if suffix in UNREAD + SHEETS:
        way = "save it as CSV" if suffix in SHEETS else "convert it with networkx.write_graphml"
        raise InputError(f"{path}: {suffix} files are not read; {way}")
    text = read_text(path)
    graph = _read(path, text)
    if not 0 < len(graph) <= MAX_NODES:
        raise InputError(f"{path} has {len(graph)} nodes; a graph has from 1 to {MAX_NODES}")
    if graph.is_directed():
        raise InputError(
            f"{path} is a directed graph, but links carry both ways; use networkx's to_undirected"
        )
    for key in map(str, graph.graph):
        if key != PROBABILITY and ("prob" in key.lower() or nearest(key, [PROBABILITY])):
            raise InputError(f"{path}: unknown attribute {key!r}; did you mean {PROBABILITY!r}?")
    warnings = [f"{path}: {warning}" for warning in _warnings(graph, text)]
    graph = nx.relabel_nodes(nx.Graph(graph), _label)
    if loops := list(nx.nodes_with_selfloops(graph)):
        raise InputError(f"{path}: node {loops[0]} is linked to itself")
    if any(isinstance(name, str) for name in graph):
        return GraphFile(nx.convert_node_labels_to_integers(graph), [*map(str, graph)], warnings)
    if missing := set(range(len(graph))) - set(graph):
        raise InputError(f"{path} has no node {min(missing)}: number the nodes from 0, no gaps")
    return GraphFile(graph, [], warnings)


def _label(name: object) -> int | str:
    return str(name) if (rank := as_rank(name)) is None else rank


def _read(path: Path, text: str) -> nx.Graph:
    match path.suffix.lower():
        case ".json":
            return _node_link(path, text)
        case ".graphml" | ".xml":
            return _parse(path, text, "GraphML", nx.parse_graphml)
        case ".gexf":
            return _parse(path, text, "GEXF", lambda text: nx.read_gexf(io.StringIO(text)))
        case ".gml":
            label = "label" if re.search(r"node\s*\[[^]]*\blabel\b", text[:10_000]) else "id"
            return _parse(path, text, "GML", lambda text: nx.parse_gml(text, label))
        case ".adjlist":
            return read_adjacency_list(path)
    # networkx dates its adjacency lists, and nothing else.
    return read_adjacency_list(path) if "\n# GMT " in text else read_table(path)


def _warnings(graph: nx.Graph, text: str) -> Iterator[str]:
    edges = (item for *_, data in graph.edges(data=True) for item in data.items())
    keys = {key for key, value in edges if (key, value) != ("weight", 1)} - {"id", "label"}
    if keys:
        what = "weights" if "weight" in keys else "weights and other attributes"
        yield f"the links' {what} are ignored: every link counts alike"
    if PROBABILITY not in graph.graph:
        numbers = [key for key, value in graph.graph.items() if isinstance(value, float)]
        if numbers or PROBABILITY in text:
            yield f"the graph is static, since the graph itself has no attribute {PROBABILITY}"
    named = [name for name in graph if as_rank(name) is None]
    if 0 < len(named) < len(graph):
        yield f"{named[0]!r} is not a rank, so all nodes are ranked in the file's order"


def _parse(path: Path, text: str, kind: str, parse: Callable[[str], nx.Graph]) -> nx.Graph:
    if "<!ENTITY" in text:
        raise InputError(f"{path}: XML entities are not supported")
    faults = (LookupError, ValueError, TypeError, AttributeError, RecursionError)
    try:
        return parse(text.lstrip())
    except (ParseError, nx.NetworkXError, *faults) as error:
        raise InputError(f"{path} is not valid {kind}: {error}") from None


def _node_link(path: Path, text: str) -> nx.Graph:
    try:
        data = json.loads(text, object_pairs_hook=_without_duplicates)
        graph = nx.node_link_graph(data, edges="links" if "links" in data else "edges")
        graph.graph = dict(graph.graph)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except KeyError as error:
        raise InputError(
            f"{path} is not a node-link graph: it lacks the key {error}; "
            "write it with networkx.node_link_data"
        ) from None
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a node-link graph: {error}") from None
    # networkx would add a misspelt end of an edge as a node of its own.
    if len(set(map(_label, graph))) != len(data["nodes"]):
        raise InputError(f'{path}: "nodes" must list every end of an edge, and each node once')
    if misplaced := [key for key in data if "prob" in key.lower() or nearest(key, [PROBABILITY])]:
        raise InputError(f'{path}: {misplaced[0]!r} belongs under "graph", as {PROBABILITY!r}')
    return graph


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"duplicate key {key!r}")
    return dict(pairs)
