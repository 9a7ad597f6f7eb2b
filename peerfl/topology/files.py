"""Graph files: edge lists, GraphML and node-link JSON."""

import json
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx

from peerfl.config import MAX_NODES
from peerfl.errors import InputError
from peerfl.files import read_rows, read_text


def read_graph(path: Path) -> nx.Graph:
    """An undirected graph on the ranks 0 … n−1."""
    reader = {".graphml": _graphml, ".json": _node_link}.get(path.suffix.lower(), _edge_list)
    graph = reader(path)
    if not 0 < len(graph) <= MAX_NODES:
        raise InputError(f"{path} has {len(graph)} nodes; a graph has from 1 to {MAX_NODES}")
    if graph.is_directed():
        raise InputError(f"{path} is a directed graph, but links carry both ways")
    if loops := list(nx.nodes_with_selfloops(graph)):
        raise InputError(f"{path}: node {loops[0]} is linked to itself")
    if not all(_is_rank(str(name)) for name in graph):
        return nx.convert_node_labels_to_integers(nx.Graph(graph))
    graph = nx.relabel_nodes(nx.Graph(graph), int)
    if missing := set(range(len(graph))) - set(graph):
        raise InputError(f"{path} has no node {min(missing)}: number the nodes from 0, no gaps")
    return graph


def _is_rank(cell: str) -> bool:
    return cell.isdecimal() and len(cell) < 10


def _edge_list(path: Path) -> nx.Graph:
    graph = nx.Graph()
    for index, (where, cells) in enumerate(read_rows(path)):
        if index == 0 and not any(cell.lstrip("-")[:1].isdecimal() for cell in cells):
            continue  # a header
        if len(cells) > 2 and cells[2].startswith("{"):
            cells = cells[:2]  # networkx appends each edge's attributes
        if len(cells) > 2 or not all(map(_is_rank, cells)):
            raise InputError(f"{where}: expected two ranks, not {' '.join(cells)[:60]!r}")
        ranks = [int(cell) for cell in cells]
        if len(set(ranks)) < len(ranks):
            raise InputError(f"{where}: node {ranks[0]} is linked to itself")
        if max(ranks) >= MAX_NODES:
            raise InputError(f"{where}: a graph has at most {MAX_NODES} nodes")
        nx.add_path(graph, ranks)
    return graph


def _graphml(path: Path) -> nx.Graph:
    text = read_text(path)
    if "<!ENTITY" in text:
        raise InputError(f"{path}: XML entities are not supported")
    try:
        return nx.parse_graphml(text.lstrip())
    except (ParseError, nx.NetworkXError, KeyError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid GraphML: {error}") from None


def _node_link(path: Path) -> nx.Graph:
    text = read_text(path)
    try:
        data = json.loads(text)
        graph = nx.node_link_graph(data, edges="links" if "links" in data else "edges")
        graph.graph = dict(graph.graph)
        return graph
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a node-link graph: {error!r}") from None
