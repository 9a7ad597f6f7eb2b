"""Draws a graph, with its attackers and what became of each link."""

import math
from collections.abc import Collection, Mapping
from typing import Literal

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from peerfl.report.figures import ATTACKER, HONEST, INK, LOST, legend_above, new_axes

MAX_EDGES = 3000
MAX_LABELS = 40
# By an edge's "kind", from the bottom layer to the top.
EDGES: dict[str, tuple[str, Literal["dotted", "solid"]]] = {
    "not mixed": (LOST, "dotted"),
    "link": (HONEST, "solid"),
    "mixed": (HONEST, "solid"),
    "attacker mixed in": (ATTACKER, "solid"),
}


def draw_network(
    graph: nx.Graph,
    attackers: Collection[int] = (),
    lost: Collection[int] = (),
    size: tuple[float, float] = (5.4, 3.1),
    others: str = "honest",
    names: Mapping[int, str] | None = None,
) -> Axes:
    """`others` is the legend's word for a node that is neither an attacker nor lost."""
    axes, places = new_axes(*size), _layout(graph)
    edges = list(graph.edges(data="kind", default="link"))
    if len(edges) > MAX_EDGES:
        axes.set_xlabel(f"{MAX_EDGES:,} of {len(edges):,} links are drawn")
        chosen = np.random.default_rng(0).choice(len(edges), MAX_EDGES, replace=False)
        edges = [edges[index] for index in chosen]
    opacity = min(0.8, 5 / math.sqrt(len(edges) + 1))
    key = []
    for kind, (colour, dashes) in EDGES.items():
        if lines := [(places[a], places[b]) for a, b, each in edges if each == kind]:
            drawn = LineCollection(lines, colors=colour, linestyles=dashes, linewidths=1, zorder=1)
            drawn.set(alpha=opacity, rasterized=len(edges) > 500)
            axes.add_collection(drawn)
            key.append(Line2D([], [], color=colour, linestyle=dashes, label=kind))

    roles = {n: "attacker" if n in attackers else "lost" if n in lost else others for n in graph}
    area = min(260, 3600 / len(graph))
    looks = {others: (HONEST, "o"), "attacker": (ATTACKER, "s"), "lost": (LOST, "X")}
    for role, (colour, marker) in looks.items():
        if points := [places[node] for node in graph if roles[node] == role]:
            x, y = np.transpose(points)
            axes.scatter(x, y, area, colour, marker=marker, linewidths=0, clip_on=False)
            key.append(Line2D([], [], color=colour, marker=marker, linestyle="", label=role))
    if len(graph) <= MAX_LABELS:
        for node, (x, y) in places.items():
            axes.text(x, y, str(node), color="white", size=7, ha="center", va="center_baseline")
            if names and node in names:
                _name_beside(axes, names[node], x, y, math.sqrt(area) / 2 + 3)
    if attackers or lost:
        legend_above(axes, columns=6, handles=key, fontsize=8, handletextpad=0.4)
    axes.set(xticks=[], yticks=[], xlim=(-1.1, 1.1), ylim=(-1.12, 1.12), frame_on=False)
    return axes


def _name_beside(axes: Axes, name: str, x: float, y: float, offset: float) -> None:
    """Writes a name on the side that faces away from the graph's middle."""
    side, align = (offset, "left") if x >= 0 else (-offset, "right")
    axes.annotate(
        name, (x, y), (side, 0), textcoords="offset points", color=INK, ha=align, va="center"
    )


def _layout(graph: nx.Graph) -> dict[int, np.ndarray]:
    """The nodes' positions: a spring layout for a small, sparse graph, or else a circle."""
    circle = nx.circular_layout(sorted(graph))
    degrees = [degree for _, degree in graph.degree]
    if len(graph) <= 100 and max(degrees) > 2 and np.mean(degrees) <= 4 and nx.is_connected(graph):
        return nx.spring_layout(graph, pos=circle, iterations=200, weight=None, seed=0)
    return circle
