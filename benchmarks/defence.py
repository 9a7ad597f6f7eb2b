"""A node's whole defence step, on neighbours' models that are already in memory."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks import baselines
from benchmarks.baselines import State, TableSketch
from benchmarks.neighbours import Neighbours, defend, honest, make_node, paper_model
from benchmarks.results import Result, Row, Setup
from benchmarks.timing import Action, median_seconds
from peerfl.node.node import Node

DEGREE = 16


def plain_defence(node: Node, neighbours: Neighbours) -> Callable[..., tuple[State, list[int]]]:
    """The baseline on the same inputs, which are put into its form beforehand."""
    shapes = {name: tensor.shape for name, tensor in node.replica.trainable.items()}

    def as_state(vector: Tensor) -> State:
        parts = vector.split([shape.numel() for shape in shapes.values()])
        return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}

    ranks = node.topology.neighbours(0, 0)
    return partial(
        baselines.defend,
        node.config,
        TableSketch(node.sketch),
        as_state(node.replica.vector.clone()),
        {j: neighbours.message("sketch", j).cpu().numpy() for j in ranks},
        {j: as_state(neighbours.message("model", j)) for j in ranks},
    )


def measure(setup: Setup) -> Result:
    torch.set_num_threads(1)
    replica = paper_model(setup.pick("baseline", "small"), setup.device)
    node = make_node(replica, DEGREE, "sketchguard")
    neighbours = Neighbours(replica.vector, DEGREE)
    baseline = plain_defence(node, neighbours)
    assert baseline()[1] == honest(node.topology.neighbours(0, 0))
    ours = partial(defend, node, neighbours.send_and_receive)
    rivals: dict[str, Action] = {"peerfl": ours, "baseline": baseline}
    rivals["no re-sketch"] = partial(baseline, resketch=False)
    seconds = median_seconds(rivals, setup.pick(21, 1))
    speedup, lean = (seconds[name] / seconds["peerfl"] for name in ("baseline", "no re-sketch"))
    row = Row(
        f"defence step, d = {len(replica.vector) / 1e6:.1f}M, degree {DEGREE}, half rejected",
        f"{seconds['peerfl'] * 1e3:.0f} ms: {speedup:.1f}× the baseline's speed; "
        f"{lean:.1f}× without its re-sketch",
    )
    return Result([row], {"seconds": seconds})
