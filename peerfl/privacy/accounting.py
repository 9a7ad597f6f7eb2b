"""The (ε, δ) of Gaussian mechanisms, for adding or removing one unit."""

import math
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from opacus.accountants import PRVAccountant
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

LEAST_NOISE = 0.4  # below which the accountant needs too much memory
PRECISION = 0.01  # relative to the budget: the most by which ε is overstated, or left unspent


class Event(NamedTuple):
    noise_multiplier: float
    sample_rate: float
    steps: int


def _delta(mu: float, epsilon: float) -> float:
    """Of one Gaussian mechanism with sensitivity μ times its noise (Balle and Wang, 2018)."""
    return float(ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu)))


def affordable_mu(epsilon: float, delta: float) -> float:
    """Mechanisms that read every unit add up exactly, as the squares of their μ."""
    return float(brentq(lambda mu: _delta(mu, epsilon) - delta, 1e-6, 100)) * (1 - 1e-6)


def epsilon_of(events: Iterable[Event], delta: float, budget: float) -> float:
    """An upper bound."""
    return _epsilon_of(tuple(each for each in events if each.steps), delta, PRECISION * budget)


@lru_cache(maxsize=256)
def _epsilon_of(events: tuple[Event, ...], delta: float, error: float) -> float:
    if all(each.sample_rate == 1 for each in events):
        mu = math.sqrt(sum(each.steps / each.noise_multiplier**2 for each in events))
        if not mu or _delta(mu, 0) <= delta:
            return 0.0
        return float(brentq(lambda epsilon: _delta(mu, epsilon) - delta, 0, mu * (mu + 40)))
    accountant = PRVAccountant()
    accountant.history = list(events)
    with warnings.catch_warnings(action="ignore"):  # of the logarithm of 1 − q, where q is 1
        return max(float(accountant.get_epsilon(delta, eps_error=error)), 0.0)


def noise_for(epsilon: float, delta: float, rate: float, steps: int, spent: Event) -> float:
    """The least noise multiplier, nearly, with which so many steps fit in beside `spent`."""

    def cost(noise: float) -> float:
        return epsilon_of([spent, Event(noise, rate, steps)], delta, epsilon)

    # By the central limit theorem (Bu et al., 2020), which is near, but too low.
    mu = affordable_mu(epsilon, delta)
    low = high = max(LEAST_NOISE, math.log1p(mu**2 / (rate**2 * steps)) ** -0.5)
    while cost(high) > epsilon:
        low, high = high, 1.15 * high
    while high > (1 + PRECISION) * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if cost(middle) > epsilon else (low, middle)
    return high
