"""The charts of one run."""

from collections.abc import Collection
from statistics import multimode

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter, PercentFormatter

from peerfl.report.cast import Cast
from peerfl.report.figures import (
    ATTACKER,
    HONEST,
    INK,
    MUTED,
    legend_above,
    new_axes,
)
from peerfl.report.history import History, Series
from peerfl.report.network import MAX_LABELS, draw_network
from peerfl.report.page import duration


def accuracy(history: History) -> Axes:
    axes = by_round()
    band(axes, history.series["accuracy"], HONEST, "accuracy")
    band(axes, history.series["attack_success_rate"], ATTACKER, "attack success rate")
    axes.set_ylim(0, 1.02)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    legend_above(axes)
    return axes


def loss(history: History) -> Axes:
    axes = by_round()
    band(axes, history.series["loss"], HONEST, "held-out loss")
    legend_above(axes)
    return axes


def metric(series: Series) -> Axes:
    axes = by_round()
    band(axes, series, HONEST, "")
    return axes


def distances(history: History, cast: Cast) -> Axes:
    axes, label = by_round(), "honest neighbours" if cast.known else "neighbours"
    band(axes, history.series["honest_distance"], HONEST, label)
    band(axes, history.series["attacker_distance"], ATTACKER, "attackers")
    axes.axhline(1, color=INK, linewidth=1, linestyle="dashed", label="threshold")
    axes.set(yscale="log", ylabel="distance ÷ threshold")
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, 0.1), max(high, 2))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    legend_above(axes)
    return axes


def traffic(history: History) -> Axes:
    axes = by_round()
    full, received = (history.series[key].cumulative() for key in ("bytes_full", "bytes_received"))
    axes.plot(*received, color=HONEST, label="received")
    axes.fill_between(received[0], received[1], color=HONEST, alpha=0.12, linewidth=0)
    axes.plot(*full, color=MUTED, linestyle="dashed", label="full exchange")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(EngFormatter("B"))
    legend_above(axes)
    return axes


def phases(history: History) -> Axes:
    axes = new_axes()
    means = history.honest.mean_seconds()
    names, seconds = sorted(means, key=means.__getitem__), sorted(means.values())
    bars = axes.barh(names, seconds, color=HONEST, height=0.6)
    axes.bar_label(bars, [duration(each) for each in seconds], padding=4)
    axes.margins(x=0.15)
    axes.set_xlabel("seconds")
    axes.grid(False)
    return axes


def network(history: History, cast: Cast, lost: Collection[int]) -> Axes:
    """The last round's graph, from the records, since a graph file may have changed or gone."""
    graph, attackers = nx.empty_graph(cast.nodes), history.attackers
    # In a run that was cut short, the very last round may be one node's alone.
    round = max(multimode(record["round"] for record in history.last.values()))
    records = {rank: record for rank, record in history.last.items() if record["round"] == round}
    for rank, record in records.items():
        graph.add_edges_from(((rank, int(j)) for j in record["neighbours"]), kind="not mixed")
    for rank in records.keys() - attackers:
        for j in records[rank]["mixed"]:
            graph.add_edge(rank, j, kind="attacker mixed in" if j in attackers else "mixed")
    others, names = "honest" if cast.known else "site", {j: cast.tag(j) for j in cast.names}
    return draw_network(graph, attackers, lost, others=others, names=names)


def acceptance(history: History, cast: Cast) -> Axes:
    attackers = history.attackers
    rows = sorted(rank for rank in history.totals.keys() - attackers if history.totals[rank].met)
    columns = sorted(history.honest.met, key=lambda j: (j in attackers, j))
    column_of = {j: column for column, j in enumerate(columns)}
    colours = np.zeros((len(rows), len(columns), 4), np.float32)
    colours[..., :3] = [to_rgb(ATTACKER if j in attackers else HONEST) for j in columns]
    for row, totals in enumerate(history.totals[rank] for rank in rows):
        for j, count in totals.met.items():
            colours[row, column_of[j], 3] = 0.12 + 0.88 * totals.mixed[j] / count
    axes = new_axes()
    axes.imshow(colours.clip(0, 1), aspect="auto", interpolation="none")
    size = 9 if cast.names and len(columns) <= 8 else 7
    if cast.names and sum(len(cast.tag(j)) for j in columns) > 40:
        axes.tick_params(axis="x", labelrotation=90)
    for axis, ranks in ((axes.xaxis, columns), (axes.yaxis, rows)):
        step = 1 + len(ranks) // (MAX_LABELS // 2 + 1)
        axis.set_ticks(range(0, len(ranks), step), map(cast.tag, ranks[::step]), size=size)
        if step == 1:
            axis.set_ticks(np.arange(len(ranks) + 1) - 0.5, minor=True)
    axes.grid(False)
    axes.grid(which="minor", axis="both", color="white", linewidth=2)
    axes.tick_params(which="both", length=0)
    axes.set(xlabel="neighbour", ylabel="honest node" if cast.known else "site")
    axes.set(frame_on=False, axisbelow=False)
    return axes


def by_round(*size: float) -> Axes:
    axes = new_axes(*size)
    axes.set_xlabel("rounds done")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return axes


def band(axes: Axes, series: Series, colour: str, label: str) -> None:
    if series:
        done, mean, low, high = series.band()
        axes.fill_between(done, low, high, color=colour, alpha=0.18, linewidth=0)
        axes.plot(done, mean, color=colour, label=label, marker="o" if len(done) <= 30 else "")
