"""The state of a run in words, the same for the terminal and the page."""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from rich.filesize import decimal

from peerfl.results import evaluation
from peerfl.results.progress import describe_round
from peerfl.status.state import VERDICTS, Neighbour, NodeState, RunState
from peerfl.support.text import printable

MAX_DETAILED = 16  # nodes whose neighbours are listed
UNKNOWN = "–"
NUMERIC = (*VERDICTS, "trust", "sent", "received")
COLUMNS = ("neighbour", "reachable", "why", "last verdict", *NUMERIC, "pace")
TOO_MANY = "There are too many nodes here to list their neighbours; choose one with --rank."


def is_detailed(run: RunState) -> bool:
    return len(run.nodes) <= MAX_DETAILED


def title(run: RunState) -> str:
    return printable(f"{run.out.absolute().name}: {Path(run.config.rule).name}")


def label(each: NodeState | Neighbour) -> str:
    plain = f"node {each.rank}"
    return plain if each.name == plain else f"{printable(each.name)} ({plain})"


def facts(run: RunState, node: NodeState) -> list[str]:
    rounds, done, skipped = run.config.total_rounds, node.tail.done, node.totals.skipped
    found = [describe_round(run.config, done) + (f" ({skipped} skipped)" if skipped else "")]
    if node.rank in run.config.attackers:
        found.append("an attacker")
    if latest := node.latest:
        if latest["accuracy"] is not None:
            found.append(f"accuracy {latest['accuracy']:.1%}")
        numbers = [("loss", latest["loss"]), *latest.get("metrics", {}).items()]
        found += [f"{printable(name)} {value:.4g}" for name, value in numbers if value is not None]
    if final := evaluation.evaluation_of(node.tail.folder, run.config):
        found += evaluation.flaws(final)
    if (seconds := node.round_seconds) is not None:
        found.append(f"{_seconds(seconds)} a round, {_seconds(node.wait_seconds or 0)} waiting")
        if node.live:
            found.append(f"{timedelta(seconds=round(min(seconds * (rounds - done), 1e9)))} left")
    if (idle := node.idle_seconds) is not None:
        found.append(f"last record {idle:,.0f} s ago")
    return found


def notes(node: NodeState) -> list[str]:
    """Why it failed, what is wrong with its members file, and its neighbours' protocol faults."""
    found = [node.failure] if node.failure else []
    if node.membership and node.membership.rejected:
        found.append(f"The members file is rejected: {node.membership.describe_rejection()}.")
    for neighbour in node.neighbours.values():
        faults = neighbour.link.faults if neighbour.link else []
        found += [f"We ended the link to {label(neighbour)}: {each}" for each in faults]
    return [printable(line) for each in found for line in str(each).splitlines()]


def rows(node: NodeState) -> list[dict[str, str]]:
    return [_row(neighbour) for _, neighbour in sorted(node.neighbours.items())]


def _row(neighbour: Neighbour) -> dict[str, str]:
    last, trust = neighbour.last, next(reversed(neighbour.trust.values()), None)
    reason = f": {last['reason']}" if last and last["reason"] not in ("passed", "", None) else ""
    return {
        "neighbour": label(neighbour),
        "reachable": {True: "yes", False: "no", None: UNKNOWN}[neighbour.reachable],
        "why": printable(neighbour.why),
        "last verdict": printable(last["verdict"] + reason) if last else UNKNOWN,
        **{verdict: f"{neighbour.verdicts[verdict]:,}" for verdict in VERDICTS},
        "trust": _word(trust, "{:+.2g}".format),
        **{way: _word(neighbour.traffic.get(way), decimal) for way in ("sent", "received")},
        "pace": _pace(neighbour),
    }


def _pace(neighbour: Neighbour) -> str:
    parts = []
    if link := neighbour.link:
        parts += ["slow"] * link.slow + [f"kept us waiting {_seconds(link.waited_seconds)}"]
    if neighbour.work_seconds is not None:
        parts.append(f"works {_seconds(neighbour.work_seconds)} a round")
    return "; ".join(parts) or UNKNOWN


def _seconds(seconds: float) -> str:
    return f"{seconds:,.{2 if seconds < 10 else 0}f} s"


def _word(value: float | None, word: Callable[..., str]) -> str:
    return UNKNOWN if value is None else word(value)
