"""The state of a run in Prometheus's text format. What was not measured has no sample."""

from collections.abc import Iterator
from types import SimpleNamespace

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from peerfl.results.privacy import spending_of
from peerfl.status.state import STATES, VERDICTS, Neighbour, NodeState, RunState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# A name that ends in _total is a counter's. Users' text is only ever a label's value.
HELP = {
    "state": "1 for the state that the node is in.",
    "rounds_planned": "Rounds in the run.",
    "rounds_total": "Rounds that the node has recorded.",
    "last_round_timestamp_seconds": "When it recorded the last.",
    "round_seconds": "The mean length of its recent rounds.",
    "wait_seconds": "The part of that spent waiting for neighbours.",
    "accuracy": "On its held-out data.",
    "loss": "On its held-out data.",
    "metric": "Any other measure, by name.",
    "epsilon": "The privacy that the node has spent.",
    "epsilon_budget": "The most that it may spend.",
    "bytes_total": "Sketches, requests and models, by direction.",
    "members_file_rejected": "1 if the node's members file has a fault.",
    "members_suspended": "Members that are shut out until that is mended.",
    "neighbour_reachable": "1 if the node runs and reaches this neighbour.",
    "neighbour_verdicts_total": "Rounds, by verdict.",
    "neighbour_trust": "The rule's trust in it.",
    "neighbour_bytes_total": "Sketches, requests and models, by direction.",
    "neighbour_waited_seconds_total": "Time spent waiting for it, since the node started.",
    "neighbour_slow": "1 if it sets the node's pace.",
}
Sample = tuple[str, dict[str, str], float | None]


def render(run: RunState) -> str:
    families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for node in run.nodes:
        for name, labels, value in _of_node(run, node):
            if value is not None:
                labels = {"rank": str(node.rank), "node": node.name} | labels
                if name not in families:
                    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                    families[name] = kind(f"peerfl_{name}", HELP[name], labels=list(labels))
                families[name].add_metric(list(labels.values()), value)
    return generate_latest(SimpleNamespace(collect=families.values)).decode()


def _of_node(run: RunState, node: NodeState) -> Iterator[Sample]:
    yield from (("state", {"state": each}, int(each == node.state)) for each in STATES)
    yield "rounds_planned", {}, run.config.total_rounds
    yield "rounds_total", {}, node.tail.done
    yield "last_round_timestamp_seconds", {}, node.recorded_at
    yield "round_seconds", {}, node.round_seconds
    yield "wait_seconds", {}, node.wait_seconds
    for way in ("sent", "received"):
        yield "bytes_total", {"direction": way}, node.totals.bytes.get(way)
    if spending := spending_of(node.tail.folder):
        yield "epsilon", {}, spending.epsilon
        yield "epsilon_budget", {}, spending.budget
    if kept := node.membership:
        yield "members_file_rejected", {}, int(kept.rejected)
        yield "members_suspended", {}, sum(each.suspended for each in kept.members)
    if latest := node.latest:
        yield "accuracy", {}, latest["accuracy"]
        yield "loss", {}, latest["loss"]
        for name, value in latest.get("metrics", {}).items():
            yield "metric", {"name": name}, value
    for rank, neighbour in sorted(node.neighbours.items()):
        whom = {"neighbour_rank": str(rank), "neighbour": neighbour.name}
        for name, labels, value in _of_neighbour(neighbour):
            yield f"neighbour_{name}", whom | labels, value


def _of_neighbour(neighbour: Neighbour) -> Iterator[Sample]:
    yield "reachable", {}, int(bool(neighbour.reachable))
    yield from (("verdicts_total", {"verdict": v}, neighbour.verdicts[v]) for v in VERDICTS)
    yield "trust", {}, next(reversed(neighbour.trust.values()), None)
    yield from (("bytes_total", {"direction": way}, n) for way, n in neighbour.traffic.items())
    if link := neighbour.link:
        yield "waited_seconds_total", {}, link.waited_seconds
        yield "slow", {}, int(link.slow)
