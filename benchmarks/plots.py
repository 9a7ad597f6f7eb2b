"""The two scaling plots."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

COLOURS = {"balance": "#d55e00", "sketchguard": "#0072b2"}


def draw_scaling(figures: dict[str, Any], folder: Path) -> None:
    by_degree, by_size = figures["by_degree"], figures["by_size"]
    title = f"{_millions(by_degree[0]['parameters'])} parameters"
    _plot(by_degree, "degree", title).savefig(folder / "scaling-degree.png")
    _plot(by_size, "parameters", f"degree {by_size[0]['degree']}").savefig(
        folder / "scaling-model.png"
    )


def _plot(points: list[dict[str, float]], varied: str, title: str) -> Figure:
    figure = Figure(figsize=(5.6, 3.6), dpi=130, layout="constrained")
    axes, places = figure.subplots(), [point[varied] for point in points]
    for rule, colour in COLOURS.items():
        axes.loglog(places, [point[rule] for point in points], "o-", color=colour, label=rule)
    label = _millions if varied == "parameters" else str
    axes.set_xticks(places, [label(place) for place in places])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.set(xlabel=varied, ylabel="seconds to receive, verify and mix")
    axes.set_title(f"One node against generated neighbours, half attacking; {title}", size=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    return figure


def _millions(count: float) -> str:
    return f"{count / 1e6:.2g}M"
