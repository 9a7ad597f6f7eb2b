"""A round's bytes and seconds for an average node, with and without compression."""

from collections.abc import Iterator
from contextlib import suppress

from rich.filesize import decimal

from peerfl.build import make_codec, make_rule
from peerfl.config import Config
from peerfl.defense import capabilities
from peerfl.errors import InputError
from peerfl.learning.replica import Replica
from peerfl.topology import Topology

MBITS = 100
WHOLE = {"compress": False, "pull_budget": None, "wire_bits": None}
# What to suggest, in order, to a run that pulls whole, exact models.
SAVINGS: dict[str, dict[str, object]] = {
    "--compress": {"compress": True, "wire_dtype": "float32"},
    "--wire-bits 4": {"wire_bits": 4, "wire_dtype": "float32"},
    "--pull-budget 1": {"pull_budget": 1},
}


def mean_degree(config: Config) -> float:
    topology = Topology.of(config)
    return float(topology.links.sum() * topology.probability / config.nodes)


def models_pulled(config: Config) -> float:
    degree = 0 if config.rule == "local" else mean_degree(config)
    return min(degree, config.max_pulls or degree, config.budget or degree)


def model_bytes(config: Config, replica: Replica) -> int:
    """A whole model's worth on the wire."""
    codec = make_codec(config, 0, replica)
    return codec.nbytes(codec.whole)


def received(config: Config, replica: Replica) -> int:
    """If every neighbour passes."""
    sketch = 4 * config.sketch_size if make_rule(config).uses_sketches else 0
    return round(
        models_pulled(config) * model_bytes(config, replica) + mean_degree(config) * sketch
    )


def describe(config: Config, replica: Replica) -> Iterator[str]:
    """The run's traffic, then that of its counterpart with or without compression, if any."""
    ours = received(config, replica)
    yield f"at most {decimal(ours)} received by an average node in a round, {_seconds(ours)}"
    if config.budget or config.bits:
        other = received(config.replace(**WHOLE), replica)
        yield f"whole models would take {decimal(other)}, {_seconds(other)}"
        return
    for option, changes in SAVINGS.items():
        with suppress(InputError, ValueError):
            lean = config.replace(**changes)
            capabilities.check(make_rule(lean), lean)
            if (other := received(lean, replica)) < ours:
                yield f"with {option} {decimal(other)}, {_seconds(other)}"
            return


def _seconds(count: int) -> str:
    seconds = 8 * count / (MBITS * 1e6)
    return f"{seconds:.{0 if seconds >= 10 else 2}f} s at {MBITS} Mbit/s"
