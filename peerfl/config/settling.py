"""What `--settle` takes, and how many rounds `auto` stands for.

All nodes must know the number beforehand, so it follows from settings that they share. Stored runs
say `auto`, so changing a number here changes what they mean.
"""

from typing import Any

MOST_GIVEN = 10**6
ON_FULL, ON_OTHERS, ON_SHARES, MOST = 6, 8, 12, 64


def parse(value: Any) -> int | str:
    text = str(value).lower()
    if text == "auto":
        return text
    if not (text.isdecimal() and int(text) <= MOST_GIVEN):
        raise ValueError(f"expected auto or a number from 0 to {MOST_GIVEN:,}, not {value!r}")
    return int(text)


def rounds(rule: str, topology: str, nodes: int, pulls_shares: bool) -> int:
    """`nodes` counts only on a ring, which no member can join."""
    count = ON_SHARES if pulls_shares else ON_FULL if topology.lower() == "full" else ON_OTHERS
    if topology.lower() == "ring":  # its mixing time grows with the square of its length
        count = max(count, nodes**2 // 3)
    # Most other rules keep half of a node's own model in each mix.
    return min(count if rule == "peerguard" else 2 * count, MOST)
