"""Graphs as rows of text: edge lists, adjacency matrices and adjacency lists.

What could be read in two ways is refused, since a wrong graph trains without complaint.
"""

import csv
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import numpy as np

from peerfl.config import MAX_NODES
from peerfl.errors import InputError
from peerfl.support.files import read_lines

ENDS = ("source target", "from to", "src dst", "u v", "node1 node2", "nodea nodeb")
SQUARE = "; a matrix must be a square of numbers, with the same names above it as beside it"
LISTS = "if it is an adjacency list, end the file's name in .adjlist"


class Row(NamedTuple):
    where: str
    cells: list[str]
    attributes: str  # what networkx appends to an edge, from after the opening brace

    def refuse(self, expected: str, advice: str = "") -> InputError:
        found = " ".join(self.cells)[:60]
        return InputError(f"{self.where}: expected {expected}, not {found!r}{advice}")


def number(name: object) -> float | None:
    try:
        return float(str(name))
    except ValueError:
        return None


def as_rank(name: object) -> int | None:
    """The rank that a name spells, if any. NumPy and pandas write 1 as 1.0 or 1.000e+00."""
    value = number(name)
    return int(value) if value is not None and 0 <= value < 1e9 and value.is_integer() else None


def read_table(path: Path) -> nx.Graph:
    rows = _rows(path)
    matrix = _matrix(rows)
    return _edge_list(rows) if matrix is None else matrix


def read_adjacency_list(path: Path) -> nx.Graph:
    """The graph, with its nodes in the order of the rows, which networkx's reader does not keep."""
    rows = _rows(path)
    if any(row.attributes for row in rows):
        raise InputError(f"{path} is a multiline adjacency list; use networkx.write_graphml")
    graph = nx.Graph()
    graph.add_nodes_from(row.cells[0] for row in rows)
    graph.add_edges_from((row.cells[0], other) for row in rows for other in row.cells[1:])
    return graph


def _rows(path: Path) -> list[Row]:
    rows: list[Row] = []
    for where, line in read_lines(path):
        if line.startswith("sep=") and not rows:  # Excel's hint
            continue
        line, _, attributes = line.partition("{")
        # A name may hold a space, and a weight a decimal comma, if a stronger separator is used.
        for separator in (each for each in ";\t, " if each in line or each == " "):
            try:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            except csv.Error as error:
                raise InputError(f"{where}: {error}") from None
            if len(cells := [cell for each in cells if (cell := each.strip(' \t,;"'))]) > 1:
                break
        if not cells:
            raise InputError(f"{where}: expected a link; a JSON file's name must end in .json")
        rows.append(Row(where, cells, attributes))
    return rows


def _matrix(rows: list[Row]) -> nx.Graph | None:
    """A square of numbers, with the nodes' names above it, or beside it too. Otherwise None."""
    size = len(rows[-1].cells) if rows else 0
    table, names = [row.cells for row in rows], None
    corner = bool(table) and (len(table[0]) < size or number(table[0][0]) is None)
    if corner and [c[0].lower() for c in table[1:]] == [n.lower() for n in table[0][1 - size :]]:
        table, names = [cells[1:] for cells in table[1:]], table[0][1 - size :]
    elif len(table) == size + 1 and len(set(table[0])) == size:
        table, names = table[1:], table[0]
    try:
        values = np.array(table, dtype=float)
    except ValueError:
        return None
    if values.shape != (len(table),) * 2:
        return None
    # Narrow ones may be edge lists too, but only a matrix has nothing on its diagonal.
    if size < 3 or (size == 3 and values.diagonal().any()):
        return None
    for i, j in np.argwhere((values != 0) != (values.T != 0))[:1]:
        raise InputError(
            f"{rows[i - len(table)].where}: the adjacency matrix is not symmetric in column "
            f"{j + 1}, but links carry both ways; {LISTS}"
        )
    if not (values >= 0).all() or len(set(names or ())) < len(names or ()):
        raise InputError(f"{rows[0].where}: a matrix needs distinct names, and numbers from 0 up")
    return nx.relabel_nodes(nx.from_numpy_array(values), dict(enumerate(names or ())))


def _edge_list(rows: list[Row]) -> nx.Graph:
    rows, columns, headed = _below_header(rows)
    named = ([row.cells[i] for i in columns if i < len(row.cells)] for row in rows)
    links = list(zip(rows, named, strict=True))
    numbered = any(number(end) is not None for _, ends in links for end in ends)
    graph, width = nx.Graph(), len(rows[0].cells) if rows else 0
    for row, ends in links:
        ranks = [rank for end in ends if (rank := as_rank(end)) is not None]
        if len(ends) < 2 or len(ranks) != (2 if numbered else 0):
            raise row.refuse("two ranks" if numbered else "two names", SQUARE * (width > 3))
        if len(row.cells) != width or (width > 3 and not headed):
            raise row.refuse("two nodes, and a weight in all rows or none", f"; {LISTS}")
        first, second = ranks or ends
        if first == second:
            raise InputError(f"{row.where}: node {first} is linked to itself")
        graph.add_edge(first, second, **_attributes(row, columns))
        if max(ranks, default=len(graph) - 1) >= MAX_NODES:
            raise InputError(f"{row.where}: a graph has at most {MAX_NODES} nodes")
    if not numbered:
        _check_spelling(rows, graph)
    if not headed:
        _check_unambiguous(rows, graph, numbered)
    return graph


def _below_header(rows: list[Row]) -> tuple[list[Row], tuple[int, int], bool]:
    """The rows of links, the columns of their ends, and whether a header named those."""
    if not rows:
        return rows, (0, 1), False
    head, below = [re.sub(r"[\s_]", "", cell.lower()) for cell in rows[0].cells], rows[-1].cells
    for first, second in map(str.split, ENDS):
        if first in head and second in head:
            index = len(below) == len(head) + 1 and below[0].isdecimal()  # pandas gives it no name
            return rows[1:], (head.index(first) + index, head.index(second) + index), True
    words = number(head[0]) is None and [number(cell) is None for cell in head] != [True, False]
    return rows[words and number(below[0]) is not None :], (0, 1), False


def _attributes(row: Row, columns: tuple[int, int]) -> dict[str, object]:
    column = max(columns) + 1
    if len(row.cells) <= column:
        return {"attributes": True} if ":" in row.attributes or column > 2 else {}
    weight = number(row.cells[column].replace(",", "."))
    if weight == 0:
        raise InputError(f"{row.where}: a link of weight 0 is ambiguous; leave the row out")
    if weight is None and len(row.cells) == 3 and number(row.cells[0]) is None:
        raise row.refuse("two names", f"; quote a name with a space in it, or {LISTS}")
    return {"attributes": True} if weight is None else {"weight": weight}


def _check_spelling(rows: list[Row], graph: nx.Graph) -> None:
    """Refuses one name typed in two ways, which would make two nodes."""
    spellings: dict[str, str] = {}
    for name in graph:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".").replace(" ", "")
        if (first := spellings.setdefault(plain, name)) != name:
            where = next(row.where for row in rows if name in row.cells)
            raise InputError(f"{where}: is {name!r} the same node as {first!r}? spell them alike")


def _check_unambiguous(rows: list[Row], graph: nx.Graph, numbered: bool) -> None:
    if len(rows) < 2:
        return
    where, cells, _ = rows[0]
    advice = "begin the file with the header source,target"
    if not numbered and all(graph.degree(name) == 1 for name in cells[:2]):
        raise InputError(f"{where}: is {' '.join(cells)[:60]!r} a link or a header? {advice}")
    if numbered and len(cells) == 3 and len({row.cells[0] for row in rows}) == len(rows):
        thirds = {row.cells[2] for row in rows}
        if len(thirds) > 1 and all(c.isdecimal() and int(c[:9]) <= len(graph) for c in thirds):
            raise InputError(
                f"{where}: is the third column a weight or a node? {advice},weight or "
                f"index,source,target; {LISTS}"
            )
