"""The state of a run as a page with curves, which fetches itself anew while it is open."""

from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from peerfl.report import run_charts
from peerfl.report.figures import PALETTE, embed, legend_above, style
from peerfl.report.history import Series
from peerfl.report.page import render_page
from peerfl.report.run import MAX_METRICS
from peerfl.status import words
from peerfl.status.state import Curve, RunState
from peerfl.support.text import printable

LONGEST_LABEL = 28
Lines = defaultdict[str, list[Curve]]  # by label; several curves under one label make a band


class Page:
    def __init__(self) -> None:
        self._drawn_at: object = None
        self._charts: list[tuple[str, str]] = []

    def render(self, run: RunState, nonce: str) -> str:
        # Drawing takes CPU time from the training, so it waits for a new record.
        version = [(node.name, node.tail.done, node.recorded_at) for node in run.nodes]
        if version != self._drawn_at:
            self._drawn_at, self._charts = version, _charts(run)
        return render_page("status.html", run=run, words=words, charts=self._charts, nonce=nonce)


def _charts(run: RunState) -> list[tuple[str, str]]:
    """Titles and images. Attackers are left out, as in a report, unless only they are here."""
    nodes = [node for node in run.nodes if node.rank not in run.config.attackers] or run.nodes
    scores: defaultdict[str, Lines] = defaultdict(lambda: defaultdict(list))
    metrics: defaultdict[str, Lines] = defaultdict(lambda: defaultdict(list))
    trust: Lines = defaultdict(list)
    for node in nodes:
        for charts, curves in ((scores, node.scores), (metrics, node.metrics)):
            for name, curve in curves.items():
                charts[name][words.label(node)].append(curve)
        for _, neighbour in sorted(node.neighbours.items()):
            if neighbour.trust:
                trust[words.label(neighbour)].append(neighbour.trust)
    with style():
        drawn = [(name.title(), _draw(scores[name], name == "accuracy")) for name in sorted(scores)]
        drawn += [("Trust in each neighbour", _draw(trust))] if trust else []
        drawn += [(printable(name), _draw(metrics[name])) for name in list(metrics)[:MAX_METRICS]]
        return [(title, embed(axes)) for title, axes in drawn]


def _draw(lines: dict[str, list[Curve]], as_percent: bool = False) -> Axes:
    if len(lines) > len(PALETTE):
        lines = {
            f"mean and range of {len(lines)}": [each for some in lines.values() for each in some]
        }
    axes = run_charts.by_round(4.4, 3.0)
    for colour, curves in zip(PALETTE, lines.values(), strict=False):
        series = Series()
        for curve in curves:
            for round, value in curve.items():
                series.add(round, value)
        run_charts.band(axes, series, colour, "")
    if as_percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    labels = [x if len(x) <= LONGEST_LABEL else f"{x[: LONGEST_LABEL - 1]}…" for x in lines]
    columns = 1 if max(map(len, labels)) > 20 else 2
    legend_above(axes, columns, handles=axes.get_lines(), labels=labels)
    return axes
