"""Divides a site's budget, and writes down each use of it before the rows are read.

The units are split into parts for training, judging and testing, so each part has the whole budget.
"""

import math
from typing import get_args

from peerfl.config import Config
from peerfl.privacy import noise
from peerfl.privacy.accounting import PRECISION, Event, affordable_mu, epsilon_of, noise_for
from peerfl.results.folder import NodeFolder
from peerfl.results.privacy import Mechanism, Part, Spending

DELTA = 1e-5  # by default, or a tenth of one in the units if that is less
FOR_THE_COUNT, FOR_THE_LAST_TEST = 0.02, 0.7  # shares of μ²
JUDGING, MOST_JUDGING = 0.15, 256  # the share, and the expected number, of units held out for it


def plan(config: Config, units: int, trials: int) -> Spending:
    """All sizes follow from a noisy count of the `units`, since the true one is private too."""
    assert config.epsilon
    budget = config.epsilon
    counting = 1 / (affordable_mu(budget, config.delta or DELTA) * math.sqrt(FOR_THE_COUNT))
    # A count that the noise has swamped would make for absurd steps.
    count = math.ceil(max(units + noise.gaussian(1, counting)[0], counting, 1))
    delta = config.delta or min(DELTA, 0.1 / count)
    mu = affordable_mu((1 - PRECISION) * budget, delta)  # room for another accountant's rounding
    share = min(JUDGING, MOST_JUDGING / count) * bool(trials)
    rate = min(1.0, config.step_size / (count * (1 - share)))
    steps = config.rounds * steps_in_a_round(config, rate)
    training = noise_for(budget, delta, rate, steps, Event(counting, 1.0, 1))

    def unsampled(rows: Part, steps: int, mu_squared: float) -> Mechanism:
        multiplier = math.sqrt(max(steps, 1) / mu_squared)
        return Mechanism(rows=[rows], noise_multiplier=multiplier, planned_steps=steps)

    tests = sum(map(config.evaluates_after, range(1, config.total_rounds)))
    mechanisms = {
        "count": Mechanism(
            rows=["training", "judging"], noise_multiplier=counting, steps=1, planned_steps=1
        ),
        "training": Mechanism(
            rows=["training"], noise_multiplier=training, sample_rate=rate, planned_steps=steps
        ),
        "judging": unsampled("judging", trials, mu**2 - counting**-2),
        "test": unsampled("test", tests, (1 - FOR_THE_LAST_TEST) * mu**2),
        "last test": unsampled("test", 1, FOR_THE_LAST_TEST * mu**2),
    }
    return Spending(
        delta=delta,
        budget=budget,
        unit=config.privacy_unit,
        seed=config.seed,
        noisy_count=count,
        judging_share=share,
        mechanisms=mechanisms,
    )


def steps_in_a_round(config: Config, rate: float) -> int:
    return config.local_steps or config.local_epochs * math.ceil(1 / rate)


class Ledger:
    """Unlike a checkpoint, it never goes back: a round that is run again is paid for again."""

    def __init__(self, spending: Spending, folder: NodeFolder) -> None:
        self.spending, self._folder = spending, folder

    def __getitem__(self, name: str) -> Mechanism:
        return self.spending.mechanisms[name]

    def spend(self, name: str, wanted: int) -> int:
        """Returns how many of these steps the budget still has, once they are on the disk."""
        mechanism, spending = self[name], self.spending
        if (granted := min(wanted, mechanism.planned_steps - mechanism.steps)) <= 0:
            return 0
        mechanism.steps += granted
        spending.epsilon = max(map(self._epsilon_of, get_args(Part)))
        spending.save(self._folder)
        return granted

    def _epsilon_of(self, part: Part) -> float:
        used = (each for each in self.spending.mechanisms.values() if part in each.rows)
        events = (Event(each.noise_multiplier, each.sample_rate, each.steps) for each in used)
        return epsilon_of(events, self.spending.delta, self.spending.budget)
