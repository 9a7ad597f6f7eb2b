"""Warnings about a set-up that is valid but unlikely to give what the user hopes for."""

import logging
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from peerfl.build import make_backdoor, make_rule
from peerfl.config import Config
from peerfl.config.names import RULES
from peerfl.config.settings import flag
from peerfl.defense.backdoor.guard import limitations
from peerfl.defense.base import Rule
from peerfl.defense.blocks import Layout
from peerfl.defense.rules.radius import Balance, SketchGuard
from peerfl.defense.safety import ROUNDS_SAMPLED
from peerfl.defense.sketch import CountSketch
from peerfl.jobs import Job
from peerfl.learning.triggered import TriggeredModel
from peerfl.results.folder import NodeFolder
from peerfl.results.warnings import OF_TRAINING, keep_warnings, warnings_of
from peerfl.topology import Topology
from peerfl.topology.connectivity import count_parts

log = logging.getLogger("peerfl")
WIDEST_STRETCH = 3.0
OF_TRIGGERS = ("trigger", "trigger_place", "backdoor_target")
READ_BY = {"verify": (SketchGuard,), "fallback": (SketchGuard, Balance)}


def announce(config: Config, parameters: int, folder: NodeFolder | None) -> None:
    """Logs the warnings at the start of a run, and keeps them for its report."""
    if folder:
        keep_warnings(folder, [])
    _warn(list(setup_warnings(config, parameters)), folder)


def announce_limitations(triggered: TriggeredModel | None, folder: NodeFolder | None) -> None:
    """Adds the warnings about `--anti-backdoor` that show only once the data has loaded."""
    if triggered:
        _warn(list(limitations(triggered)), folder)


def announce_training(warning: str, folder: NodeFolder) -> None:
    log.warning(f"Warning: {warning}")
    keep_warnings(folder, [warning], OF_TRAINING)


def announce_data(job: Job, folders: Sequence[NodeFolder], speaks: bool = True) -> None:
    """Says what was understood of the nodes' data. Of nodes that share a terminal, one `speaks`."""
    lines = job.describe([folder.rank for folder in folders])
    if not speaks:  # so only what concerns a file of its own is left to say
        said = job.describe([]) if job.config.file_per_node else lines
        lines = [line for line in lines if line not in said]
    if lines:
        log.warning("\n".join(lines))
    for folder in folders:
        job.keep_description(folder)


def _warn(warnings: list[str], folder: NodeFolder | None) -> None:
    for warning in warnings:
        log.warning(f"Warning: {warning}")
    if folder:
        keep_warnings(folder, warnings_of(folder) + warnings)


def setup_warnings(config: Config, parameters: int | None = None) -> Iterator[str]:
    topology, rule = Topology.of(config), make_rule(config)
    rounds = min(config.rounds, ROUNDS_SAMPLED) if topology.probability < 1 else 1
    lying = np.isin(range(topology.nodes), list(config.attackers))
    ever = np.zeros_like(topology.links)
    attackers: dict[int, int] = {}  # the most that an honest node of each degree meets
    for round in range(rounds):
        links = topology.adjacency(round)
        ever |= links
        degrees, liars = links.sum(axis=1)[~lying], links[:, lying].sum(axis=1)[~lying]
        for degree, count in zip(degrees.tolist(), liars.tolist(), strict=True):
            attackers[degree] = max(attackers.get(degree, 0), count)
    attackers = {degree: attackers[degree] for degree in sorted(attackers, reverse=True) if degree}

    yield from topology.warnings
    if config.epsilon and config.attackers:
        yield "--epsilon does not protect the rows that the attackers are given"
    yield from _about_the_graph(ever, np.flatnonzero(~lying))
    yield from islice(filter(None, map(rule.warning, attackers)), 1)
    yield from islice(_about_the_assumption(config, rule, attackers), 1)
    if rule.uses_sketches and parameters:
        yield from _about_the_sketch(config.sketch_size, parameters)
    if config.anti_backdoor and max(attackers, default=0) == 1:
        yield "--anti-backdoor is weaker with one model a round, having no other to compare with"
    if config.budget and parameters and config.budget * Layout(parameters).blocks < 1:
        yield (
            f"--pull-budget {config.budget:g} is less than the smallest share of this model, "
            f"1/{Layout(parameters).blocks}, so in some rounds a node pulls nothing"
        )
    for key, readers in READ_BY.items():
        if _is_given(config, key) and config.rule in RULES and not isinstance(rule, readers):
            yield f"{flag(key)} {getattr(config, key)} has no effect on --rule {config.rule}"
    for key in OF_TRIGGERS:
        if _is_given(config, key) and "attack" not in config.own_code and not make_backdoor(config):
            yield f"{flag(key)} {getattr(config, key)} has no effect, as nobody plants a backdoor"


def _is_given(config: Config, key: str) -> bool:
    return bool(getattr(config, key) != Config.model_fields[key].default)


def _about_the_graph(ever: np.ndarray, honest: np.ndarray) -> Iterator[str]:
    among_honest = ever[np.ix_(honest, honest)]
    if (groups := count_parts(among_honest)) > 1:
        yield f"the honest nodes are not connected: they form {groups} groups, which learn apart"
    surrounded = honest[ever[honest].any(axis=1) & ~among_honest.any(axis=1)]
    if len(surrounded):
        yield f"only attackers surround node {', '.join(map(str, surrounded))}"


def _about_the_assumption(config: Config, rule: Rule, attackers: dict[int, int]) -> Iterator[str]:
    """The gravest first."""
    share, name = config.assumed_share, "--nnm"
    if rule.assumes_attackers or not config.nnm:
        name = f"--rule {config.rule}"
    assumed = {degree: config.attackers_among(degree) for degree in attackers}
    assumes = rule.assumes_attackers or config.nnm
    if assumes and not share and config.assumed_byzantine is None:
        yield (
            f"{name} assumes that no neighbour is an attacker, and so is no defence; give the "
            "share that it should withstand, as in --assumed-byzantine 0.3"
        )
    for degree, f in assumed.items() if assumes else ():
        if attackers[degree] > f or (share and not f):
            met = f", but an honest node meets {attackers[degree]}" if attackers[degree] else ""
            yield (
                f"{name} assumes {f} attackers among {degree} neighbours ({share:g} of them, "
                f"rounded down){met}; raise --assumed-byzantine"
            )


def _about_the_sketch(size: int, parameters: int) -> Iterator[str]:
    if size > parameters:
        yield (
            f"--sketch-size {size} is above the model's {parameters} parameters, so sketches cost "
            "more traffic than they save; lower it, or use a rule without sketches"
        )
    elif CountSketch(parameters, size).stretch() > WIDEST_STRETCH:
        yield (
            f"--sketch-size {size} is too small to judge distances within a "
            f"factor of {WIDEST_STRETCH:g}; use a few hundred or more"
        )
