"""Who the nodes of a run are, as far as its folder knows, and what a report calls them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from peerfl.support.text import printable

MOST_NAMED = 4  # in a note under a mean
LONGEST_TAG = 22  # characters in a chart


@dataclass(frozen=True)
class Cast:
    nodes: int
    attackers: Collection[int]
    known: bool  # that all the others are honest
    names: dict[int, str] = field(default_factory=dict)

    def label(self, rank: int) -> str:
        """A node's name and rank, for a table or a list."""
        return f"{self.names[rank]} (node {rank})" if rank in self.names else str(rank)

    def labels(self, ranks: Iterable[int]) -> str:
        return ", ".join(map(self.label, ranks))

    def name(self, rank: int) -> str:
        """A node's name, for a sentence."""
        return self.names.get(rank, f"node {rank}")

    def tag(self, rank: int) -> str:
        """A short name, for a chart. A long one keeps both ends, since either may differ."""
        name, half = printable(self.names.get(rank, str(rank))), LONGEST_TAG // 2
        return name if len(name) <= LONGEST_TAG else f"{name[:half]}…{name[1 - half :]}"

    def share(self, ranks: Collection[int]) -> str:
        """A count in words, such as "2 of 3 sites (alpha, beta)"."""
        total = self.nodes - len(self.attackers) if self.known else self.nodes
        text = f"{len(ranks)} of {total} {'honest node' if self.known else 'site'}"
        text += "s" * (total != 1)
        if 0 < len(ranks) < total and len(ranks) <= MOST_NAMED:
            text += f" ({', '.join(map(self.name, sorted(ranks)))})"
        return text

    def mean_of(self, ranks: Collection[int]) -> str:
        return f"mean of {self.share(ranks)}" if len(ranks) > 1 else self.share(ranks)
