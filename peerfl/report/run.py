"""report.html for one run."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from peerfl.config import Config, script, settings
from peerfl.config.options import Attacks
from peerfl.report import alone, run_charts
from peerfl.report.cast import Cast
from peerfl.report.figures import embed, style
from peerfl.report.history import History
from peerfl.report.page import write_page
from peerfl.report.quality import Quality
from peerfl.report.understood import understood
from peerfl.results import agreement, evaluation, privacy
from peerfl.results.ending import Ending
from peerfl.results.failures import failures
from peerfl.results.folder import NodeFolder, attackers_are_known
from peerfl.results.links import names_in
from peerfl.results.membership import read_membership
from peerfl.results.record import scores
from peerfl.results.summary import summarise
from peerfl.results.warnings import warnings_in

MAX_METRICS = 12  # charts; the figures are all shown


def write_report(out: Path) -> Path:
    """Writes the page from the node folders in `out`, and returns its path."""
    config, summary = settings.load(out), summarise(out)
    folders = NodeFolder.all_in(out)
    cast = _cast(config, out, summary["nodes_seen"])
    history = History(out, cast.attackers)
    finished = {each.rank: Ending.of(config, each).state for each in folders if each.finished}
    lost = {*summary["lost_nodes"], *summary["silent_nodes"]}
    hidden = settings.TRANSIENT | script.unknown_settings(config)
    hidden |= set() if cast.known or cast.attackers else set(Attacks.model_fields)
    evaluations = evaluation.evaluations_in(out, config)
    with style():
        quality = Quality.of(evaluations, cast) if evaluations and summary["evaluation"] else None
        charts = _charts(history, cast, lost)
        measured = [(name, series) for name, series in history.metrics.items() if series]
        metrics = {
            name: embed(run_charts.metric(series)) for name, series in measured[:MAX_METRICS]
        }
        drawings = history.suspicions.drawings(out)
    return write_page(
        out / "report.html",
        "run.html",
        name=out.absolute().name,
        config=config,
        cast=cast,
        finished=finished,
        behind=_behind_the_figures(history, finished.keys() - cast.attackers, config.total_rounds),
        memberships={each.rank: kept for each in folders if (kept := read_membership(each))},
        settings=config.model_dump(mode="json", exclude=hidden, exclude_none=True),
        summary=summary,
        holders=agreement.describe(summary, config, lambda ranks: ", ".join(map(cast.name, ranks))),
        digests={rank: each["digest"] for each in summary["models"] for rank in each["nodes"]},
        history=history,
        charts=charts,
        drawings=drawings,
        metrics=metrics,
        quality=quality,
        cautions=evaluation.cautions(evaluations, lambda ranks: ", ".join(map(cast.name, ranks))),
        labels=evaluation.LABELS,
        describe_figure=evaluation.describe_figure,
        describe_rows=evaluation.describe_rows,
        understood=understood(folders),
        reasons=_reasons(history),
        failures=failures(out),
        warnings=warnings_in(out),
        alone=alone.section(out),
        privacy=privacy.describe(out),
    )


def _cast(config: Config, out: Path, seen: list[int]) -> Cast:
    names, known = names_in(out), attackers_are_known(config, out)
    # Members may have joined since the settings were stored.
    nodes = max([config.nodes, *(rank + 1 for rank in (*names, *seen))])
    # A site's --attack says what its own nodes did, and nothing of the others.
    return Cast(nodes, config.attackers if known else config.attackers & set(seen), known, names)


def _behind_the_figures(
    history: History, ranks: set[int], rounds: int
) -> defaultdict[tuple[str, str], list[int]]:
    """The ranks in each of the summary's means, by ("score" or "metric", name)."""
    behind = defaultdict(list)
    for rank, record in history.last.items():
        if rank in ranks and record["round"] == rounds - 1:
            values = {("score", name): v for name, v in scores(record).items()}
            values |= {("metric", name): v for name, v in record.get("metrics", {}).items()}
            for key in (key for key in values if values[key] is not None):
                behind[key].append(rank)
    return behind


def _charts(history: History, cast: Cast, lost: set[int]) -> dict[str, str]:
    """The charts of what was measured, by name."""
    series, drawn = history.series, {}
    if series["accuracy"]:
        drawn["accuracy"] = run_charts.accuracy(history)
    elif series["loss"]:
        drawn["loss"] = run_charts.loss(history)
    if history.last:
        drawn["network"] = run_charts.network(history, cast, lost)
    if history.honest.met:
        drawn["acceptance"] = run_charts.acceptance(history, cast)
        drawn["traffic"] = run_charts.traffic(history)
    if series["honest_distance"] or series["attacker_distance"]:
        drawn["distances"] = run_charts.distances(history, cast)
    if history.honest.seconds:
        drawn["phases"] = run_charts.phases(history)
    return {name: embed(axes) for name, axes in drawn.items()}


def _reasons(history: History) -> list[tuple[Any, ...]]:
    """Each verdict and reason, with how often it met any other neighbour, and an attacker."""
    counts = history.reasons
    kinds = sorted({(verdict, reason) for verdict, reason, _ in counts})
    return [(*kind, counts[*kind, False], counts[*kind, True]) for kind in kinds]
