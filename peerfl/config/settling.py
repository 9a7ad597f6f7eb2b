"""What `--settle` takes, and how many rounds `auto` stands for.

All nodes must know the number beforehand, so it follows from settings that they share. Stored runs
say `auto`, so changing a number here changes what they mean.
"""

from typing import Any

MOST_GIVEN = 10**6
ON_FULL, ON_OTHERS, MOST_ON_A_RING = 4, 8, 64


def default(rule: str) -> int | str:
    return "auto" if rule == "peerguard" else 0


def parse(value: Any) -> int | str:
    text = str(value).lower()
    if text == "auto":
        return text
    if not (text.isdecimal() and int(text) <= MOST_GIVEN):
        raise ValueError(f"expected auto or a number from 0 to {MOST_GIVEN:,}, not {value!r}")
    return int(text)


def rounds(topology: str, nodes: int, pulls_shares: bool) -> int:
    """`nodes` counts only on a ring, which no member can join."""
    if topology.lower() == "ring":  # its mixing time grows with the square of its length
        return min(max(nodes**2 // 3, ON_OTHERS), MOST_ON_A_RING)
    return ON_FULL if topology.lower() == "full" and not pulls_shares else ON_OTHERS
