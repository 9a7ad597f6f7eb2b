"""Who holds which model at the end of a run, and how far apart they are."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import combinations
from typing import Any

from peerfl.config import Config
from peerfl.results.folder import NodeFolder
from peerfl.results.record import Agreement, relative

FAR_APART = 0.3  # of a node's travel; a run whose honest nodes end farther apart is degraded
MOST_MODELS, MOST_HOLDERS = 4, 12  # that a sentence lists
SHORT_DIGEST = 12  # characters


def agreement_of(folder: NodeFolder) -> Agreement | None:
    """The comparison that ended the run of the folder's model, if it had one."""
    agreement = None
    for record in folder.model_records():
        agreement = record.get("agreement")
    return agreement


def holdings(agreements: Mapping[int, Agreement], attackers: Collection[int]) -> dict[str, Any]:
    """The summary's `models`, `apart` and `far_apart`, from some nodes' agreements, by rank."""
    heard = [
        neighbour
        for agreement in agreements.values()
        for neighbour in agreement["neighbours"]
        if neighbour["rank"] not in attackers
    ]
    digests = {each["rank"]: each["digest"] for each in heard}
    digests |= {rank: each["digest"] for rank, each in agreements.items()}
    holders = defaultdict(list)
    for rank in sorted(digests):
        holders[digests[rank]].append(rank)
    # Positions also compare the nodes that were not neighbours.
    positions = {each["digest"]: each["position"] for each in agreements.values()}.values()
    travelled = [(position, math.hypot(*position)) for position in positions]
    gaps = [relative(math.dist(a, b), min(x, y)) for (a, x), (b, y) in combinations(travelled, 2)]
    apart = max([0.0, *gaps, *(each["apart"] for each in heard)])
    commonest = sorted(holders, key=lambda digest: -len(holders[digest]))
    return {
        "models": [{"digest": digest, "nodes": holders[digest]} for digest in commonest],
        "apart": apart if len(digests) > 1 else None,
        "far_apart": apart > FAR_APART,
    }


def _numbered(ranks: Iterable[int]) -> str:
    return f"node {', '.join(map(str, ranks))}"


def describe(
    held: Mapping[str, Any], config: Config, names: Callable[[list[int]], str] = _numbered
) -> str | None:
    """`holdings` in words, if the run was to compare any models."""
    if not (models := held["models"]):
        return None
    apart, aside = held["apart"], ", --personal tensors aside" if config.personal else ""
    listed = "; ".join(
        f"{each['digest'][:SHORT_DIGEST]} at "
        + (
            f"{count} nodes"
            if (count := len(each["nodes"])) > MOST_HOLDERS
            else names(each["nodes"])
        )
        for each in models[:MOST_MODELS]
    )
    if apart is None:
        return f"No other node's model was there to compare with: {listed}."
    if len(models) == 1 and not held["far_apart"]:
        return f"One model{aside}: {listed}."
    more = f"; and {len(models) - MOST_MODELS} more" if len(models) > MOST_MODELS else ""
    verdict = (
        "The nodes ended far apart" if held["far_apart"] else "The nodes ended near each other"
    )
    return (
        f"{verdict}{aside}. Their models differ by up to {apart:.2%} of how far training moved "
        f"them: {listed}{more}."
    )
