"""The paper's Tables VI and VII for one node: `sketchguard` against `balance`, over a link."""

from functools import partial

import torch

from benchmarks.feed import Feed, open_feed
from benchmarks.neighbours import defend, make_node, paper_model
from benchmarks.results import GB, Result, Row, Setup
from benchmarks.timing import median_seconds

DEGREES = (16, 32, 96, 154, 299)
MODELS = ("tiny", "small", "baseline", "large", "xlarge")
RULES = ("sketchguard", "balance")
WARM_UP_DEGREE = 4
BYTES_FOR_A_POINT = 12 * GB  # larger points get fewer turns

Point = dict[str, float]


def measure(setup: Setup) -> Result:
    torch.set_num_threads(1)
    model, degree = setup.pick(("baseline", 154), ("tiny", 16))
    with open_feed() as feed:
        point = partial(_point, setup, feed)
        by_degree = [point(model, each) for each in setup.pick(DEGREES, DEGREES[:2])]
        by_size = [point(each, degree) for each in setup.pick(MODELS, MODELS[:2])]
    degrees = f"degrees {by_degree[0]['degree']} to {by_degree[-1]['degree']}"
    sizes = f"{by_size[0]['parameters'] / 1e6:.1f}M to {by_size[-1]['parameters'] / 1e6:.0f}M"
    rows = [_row(f"{degrees} (Table VI)", by_degree), _row(f"d = {sizes} (Table VII)", by_size)]
    return Result(rows, {"by_degree": by_degree, "by_size": by_size})


def _point(setup: Setup, feed: Feed, model: str, degree: int) -> Point:
    replica, send_and_receive = (
        paper_model(model, setup.device),
        partial(feed.send_and_receive, model),
    )
    nodes = {rule: make_node(replica, degree, rule) for rule in RULES}
    for rule, node in nodes.items():
        # A few neighbours make all the buffers, in a fraction of the time.
        small = make_node(replica, WARM_UP_DEGREE, rule)
        small.rule = node.rule
        defend(small, send_and_receive)
    turns = min(setup.pick(7, 3), max(1, BYTES_FOR_A_POINT // (degree * replica.vector.nbytes)))
    rivals = {rule: partial(defend, node, send_and_receive) for rule, node in nodes.items()}
    seconds = median_seconds(rivals, turns, warm_up=False)
    return {"degree": degree, "parameters": len(replica.vector), "turns": turns, **seconds}


def _row(where: str, points: list[Point]) -> Row:
    speedups = [point["balance"] / point["sketchguard"] for point in points]
    return Row(
        f"defence step with receiving, {where}",
        ", ".join(f"{speedup:.2f}×" for speedup in speedups) + " `balance`'s speed",
    )
