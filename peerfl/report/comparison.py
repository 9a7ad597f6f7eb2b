"""The page that compares the runs of a sweep, or any several runs."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import PercentFormatter

from peerfl.config import script, settings
from peerfl.report.figures import PALETTE, embed, legend_above, new_axes, style
from peerfl.report.groups import PEACE, PLACED, Group, group, group_by, spread, varied
from peerfl.report.page import write_page
from peerfl.results.outcome import Outcome

MAX_CHARTS = 48
MARKERS = "osD^vP"
LABELS = {
    "error_rate": "test error rate",
    "honest_loss": "held-out loss",
    "attack_success_rate": "attack success rate",
    "defence": "seconds of defence a round",
    "traffic": "bytes received ÷ full exchange",
}


class Panel(NamedTuple):
    section: str
    threat: str
    measure: str
    groups: list[Group]
    across: str | None  # the settings along the x axis; by default the attackers' share


def write_comparison(path: Path, outcomes: list[Outcome], title: str, known: bool = True) -> Path:
    """`known` is whether every run's attackers are."""
    ended = [run for run in outcomes if run.status in ("complete", "degraded")]
    groups, keys = group(ended, known), varied(ended)
    measure = "error_rate" if any(run.error_rate is not None for run in ended) else "honest_loss"
    rules = list(dict.fromkeys(each.rule for each in groups))
    panels = _panels(groups, measure, ", ".join(keys))
    with style():
        charts = [(panel, _draw(panel, rules)) for panel in panels[:MAX_CHARTS]]
    hidden = {*keys, *PLACED, *settings.TRANSIENT}
    first = (ended or outcomes)[0].config
    # What comes with a rule is no axis, but differs all the same.
    hidden |= {key for run in ended for key, value in run.config if value != getattr(first, key)}
    shared = first.model_dump(exclude=hidden | script.unknown_settings(first), exclude_none=True)
    return write_page(
        path,
        "comparison.html",
        title=title,
        known=known,
        outcomes=outcomes,
        groups=groups,
        varied=", ".join(keys),
        measure=measure,
        labels=LABELS,
        rules=rules,
        overview=_overview(groups, measure),
        sections=group_by(charts, lambda chart: chart[0].section),
        charts_left_out=len(panels) - len(charts),
        settings=shared,
    )


def _overview(groups: list[Group], measure: str) -> dict[str, dict[str, Any]]:
    """By threat and rule: the mean over every share and setting."""

    def mean(members: list[Group]) -> float | None:
        overall = spread(each.mean for member in members if (each := member.spread(measure)))
        return overall.mean if overall else None

    return {
        threat: {rule: mean(same) for rule, same in group_by(members, lambda g: g.rule).items()}
        for threat, members in group_by(groups, lambda g: g.threat).items()
    }


def _panels(groups: list[Group], measure: str, keys: str) -> list[Panel]:
    """Against the attackers' share; where only other settings differ, against those."""
    measures = [measure, "attack_success_rate"]
    if keys and len({each.share for each in groups}) == 1:
        sections, across = {f"By {keys}": groups}, keys
        measures += ["defence", "traffic"]
    else:
        heading = f"By attacker share, with {keys} = " if keys else "By attacker share"
        sections, across = group_by(groups, lambda g: heading + g.setting), None
    panels = []
    for section, members in sections.items():
        threats = group_by(members, lambda g: g.threat)
        # The run with no attackers is where every attack's line starts.
        peace = threats.pop(PEACE, []) if len(threats) > 1 else []
        for threat, attacked in threats.items():
            for name in measures:
                if any(each.spread(name) for each in attacked):
                    panels.append(Panel(section, threat, name, peace + attacked, across))
    return panels


def _draw(panel: Panel, rules: list[str]) -> str:
    axes = new_axes()
    ticks = list(dict.fromkeys(each.setting for each in panel.groups))

    def place(group: Group) -> float:
        return ticks.index(group.setting) if panel.across else group.share

    if panel.across:
        crowded = sum(map(len, ticks)) > 50
        tilt: dict[str, Any] = {"rotation": 20, "ha": "right"} if crowded else {}
        axes.set_xticks(range(len(ticks)), [tick[-30:] for tick in ticks], **tilt)
    else:
        axes.set_xticks(sorted({each.share for each in panel.groups}))
        axes.xaxis.set_major_formatter(lambda share, _: f"{share * 100:.3g}%")
    for rule, members in group_by(panel.groups, lambda g: g.rule).items():
        points = [
            (place(g), s.mean, s.low, s.high) for g in members if (s := g.spread(panel.measure))
        ]
        if points:
            x, mean, low, high = np.transpose(sorted(points))
            index = rules.index(rule)
            colour, marker = PALETTE[index % len(PALETTE)], MARKERS[index % len(MARKERS)]
            # Hollow markers of different shapes stay visible where rules tie.
            axes.plot(x, mean, color=colour, marker=marker, mfc="none", ms=6, label=rule[-24:])
            axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
            axes.vlines(x, low, high, color=colour, linewidth=1)
    axes.set(xlabel=panel.across or "attackers", ylabel=LABELS[panel.measure])
    if panel.measure not in ("honest_loss", "defence"):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, 1.08 * axes.dataLim.y1 or 1)
    legend_above(axes, columns=5 if sum(map(len, rules)) < 36 else 3)
    return embed(axes)
