"""Conditions that several rules share."""

from peerfl.config import Config


def honest_majority(config: Config, degree: int) -> str | None:
    """A warning if the assumed attackers are half of a node's models or more."""
    f = config.attackers_among(degree)
    if degree + 1 > 2 * f:
        return None
    return f"the rule needs n > 2f models, but at degree {degree} n = {degree + 1} and f = {f}"


def beyond_twice_the_attackers(config: Config, degree: int) -> int:
    """2f + 1 neighbours' models, or any number if f is 0."""
    f = config.attackers_among(degree)
    return 2 * f + 1 if f else 0


def enough_for_a_median(config: Config, degree: int) -> int:
    """2f neighbours' models. Whatever f is, the median of ours and one other is their mean."""
    return max(2 * config.attackers_among(degree), min(degree, 2))
