"""What a run shows: one live line on a terminal, or plain lines in a pipe, then a summary."""

import math
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import click
from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from peerfl.config import Config, settings
from peerfl.errors import InputError
from peerfl.results import agreement, alone, evaluation, privacy
from peerfl.results.failures import failures
from peerfl.results.folder import NodeFolder, attackers_are_known
from peerfl.results.progress import Follower, RoundNews, describe_plan, describe_round
from peerfl.results.summary import EXIT_STATUS, Summary, write_summary
from peerfl.support.text import printable

REFRESH_SECONDS = 0.25
MOST_CAUTIONS = 6
ONLY_AT_THE_END = ("average_precision", "balanced_accuracy", "brier")  # or a round's line wraps


def echo(message: str, err: bool = False) -> None:
    """Prints a line. A reader that has gone, as `tee` does on Ctrl-C, does not end the run."""
    try:
        click.echo(message, err=err)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())


def ranks(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))


@contextmanager
def progress(config: Config, out: Path) -> Iterator[Callable[[str], None]]:
    """Follows the run in `out`. Yields a function that prints a message above the view."""
    attack = f"{len(config.attackers)} {config.attack}" if config.attackers else "all honest"
    echo(f"{config.nodes} nodes ({attack}), {config.rule}, {describe_plan(config)}")
    console, follower, ended = Console(), Follower(config, out), threading.Event()
    live = Live(Text("Starting the nodes…"), console=console, auto_refresh=False)
    first, begun = follower.done + 1, time.monotonic()

    def show(news: RoundNews) -> None:
        nonlocal begun
        line = _describe(news, config)
        if news.done <= first:
            begun = time.monotonic()  # the first round carries the start-up, so it sets no pace
        else:
            left = (
                (time.monotonic() - begun) / (news.done - first) * (config.total_rounds - news.done)
            )
            line.append(f"  {timedelta(seconds=round(left))} left")
        if console.is_terminal:
            live.update(
                Group(ProgressBar(config.total_rounds, news.done, 60), "", line), refresh=True
            )
        else:
            echo(line.plain)

    def follow() -> None:
        while not ended.wait(REFRESH_SECONDS):
            for news in follower.news():
                show(news)

    def say(message: str) -> None:
        if console.is_terminal:
            console.print(Text(message))
        else:
            echo(message, err=True)

    if console.is_terminal:
        live.start(refresh=True)
    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield say
    except KeyboardInterrupt:
        say(after_a_stop(config, out, NodeFolder.all_in(out)))
        raise
    finally:
        ended.set()
        thread.join()
        for news in follower.news(ended=True):
            show(news)
        live.stop()


def after_a_stop(config: Config, out: Path, folders: list[NodeFolder]) -> str:
    kept = min((max(each.checkpoints(), default=0) for each in folders), default=0)
    how = f"run the same command with: --resume --out {shlex.quote(str(out))}"
    if kept:
        return f"To continue after round {kept}, {how}"
    if not config.checkpoint_every:
        return "Stopped for good: --checkpoint-every 0 kept no checkpoint to continue from."
    return f"Stopped before the first checkpoint. To start again in this folder, {how}"


def describe_metrics(values: dict[str, float | None]) -> list[str]:
    return [f"{printable(name)} {value:.4g}" for name, value in values.items() if value is not None]


def _describe(news: RoundNews, config: Config) -> Text:
    parts = [Text(describe_round(config, news.done), "bold")]
    if news.accuracy is not None:
        parts.append(Text(f"honest accuracy {news.accuracy:.1%}", "green"))
    elif news.loss is not None:
        parts.append(Text(f"honest loss {news.loss:.4g}", "green"))
    brief = {k: v for k, v in news.metrics.items() if config.metrics or k not in ONLY_AT_THE_END}
    parts += [Text(each, "green") for each in describe_metrics(brief)]
    parts.append(Text(f"accepted {news.accepted}, rejected {news.rejected}"))
    if news.saved is not None:
        parts.append(Text(f"bytes saved {round(100 * news.saved)}%"))
    if news.missing:
        parts.append(Text(f"lost nodes: {ranks(news.missing)}", "red"))
    return Text("  ").join(parts)


def conclude(out: Path) -> int:
    """Writes the summary and the report, says how the run ended, and returns its exit status."""
    from peerfl.report import write_report

    causes = failures(out)
    for failure, nodes in causes.items():
        echo(f"Error on node {ranks(nodes)}: {failure.message}", err=True)
    summary = write_summary(out)
    report = write_report(out)
    config = settings.load(out)
    evaluations = evaluation.evaluations_in(out, config)
    cautions = evaluation.cautions(evaluations, lambda nodes: f"node {ranks(nodes)}")
    echo("\n".join(_closing_lines(summary, attackers_are_known(config, out), cautions)))
    if holders := agreement.describe(summary, config):
        echo(holders)
    for line in filter(None, (alone.describe(out), privacy.describe(out))):
        echo(line)
    if (status := summary["status"]) == "stopped":  # another node was, not this command
        status = "degraded" if any(each.finished for each in NodeFolder.all_in(out)) else "failed"
    if status not in ("failed", "diverged"):
        echo(f"Models: {out / 'node-*' / 'model.safetensors'}\nReport: {report}")
    elif any(failure.exit_status == InputError.exit_status for failure in causes):
        return InputError.exit_status
    return EXIT_STATUS[status]


def _beside_baselines(overview: dict[str, Any]) -> Iterator[str]:
    rows, nodes = evaluation.describe_rows(overview["test_rows"]), len(overview["nodes"])
    guess = "class shares" if "accuracy" in overview["figures"] else "mean"
    yield f"On {rows}, beside a baseline that knows only the training rows' {guess}:"
    for name, value in overview["figures"].items():
        shown = evaluation.describe_figure(name, value)
        line = f"  {evaluation.LABELS[name]:<18}{shown:>10}"
        if value is not None:
            line += f"  baseline {evaluation.describe_figure(name, overview['baseline'][name])}"
            if name == "average_precision" and overview["positive"] is not None:
                line += f', for class "{printable(overview["positive"])}"'
            if (defined := overview["defined_at"][name]) < nodes:
                line += f", defined at {defined} of {nodes} nodes"
        yield line


def _closing_lines(summary: Summary, known: bool, cautions: Sequence[str] = ()) -> Iterator[str]:
    """`known` is whether anyone can tell who is honest."""
    whose, who = ("Honest", "Honest nodes") if known else ("Mean", "The nodes here")
    lost = f"; lost nodes: {ranks(summary['lost_nodes'])}" if summary["lost_nodes"] else ""
    yield f"Run {summary['status']}{lost}."
    if summary["isolated_nodes"]:
        yield f"Ended alone, exchanging with no neighbour: node {ranks(summary['isolated_nodes'])}."
    if summary["silent_nodes"]:
        yield f"Neighbours elsewhere that had gone silent: {ranks(summary['silent_nodes'])}."
    if summary["left_nodes"]:
        yield f"Left before the end: node {ranks(summary['left_nodes'])}."
    if summary["diverged_nodes"]:
        advice = "; lower --lr" if summary["status"] == "diverged" else ""
        yield f"Training diverged on node {ranks(summary['diverged_nodes'])}{advice}."
    overview = summary["evaluation"] or {}
    if (accuracy := summary["honest_accuracy"]) is not None:
        worst = summary["worst_honest_accuracy"]
        yield f"{whose} accuracy {accuracy:.1%} (worst node {worst:.1%})."
    elif summary["honest_loss"] is not None:
        yield f"{whose} loss {summary['honest_loss']:.4g}."
    yield from (f"Warning: {caution}." for caution in cautions[:MOST_CAUTIONS])
    if cautions[MOST_CAUTIONS:]:
        yield f"The report has {len(cautions) - MOST_CAUTIONS} more such warnings."
    if overview:
        yield from _beside_baselines(overview)
    # A user's metric may have taken the name of a figure, and is then shown too.
    shown = [*overview.get("figures", {}).items(), ("epsilon", summary["metrics"].get("epsilon"))]
    if metrics := describe_metrics(dict(m for m in summary["metrics"].items() if m not in shown)):
        yield f"{whose} {', '.join(metrics)}."
    if (success := summary["attack_success_rate"]) is not None:
        yield f"Backdoor success {success:.1%}."
    if known and (accepted := summary["byzantine_accepted_rate"]) is not None:
        yield f"Attackers (node {ranks(summary['byzantine_nodes'])}) mixed in: {accepted:.1%}."
    if summary["bytes_full"]:
        received, full = decimal(summary["bytes_received"]), decimal(summary["bytes_full"])
        ratio = summary["bytes_full"] / (summary["bytes_received"] or math.inf)
        saving = f", {ratio:.0f}× as much" if ratio >= 2 else ""
        yield f"{who} received {received}; a full exchange would take {full}{saving}."
