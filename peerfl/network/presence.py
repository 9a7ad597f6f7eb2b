"""How long a neighbour is waited for. No I/O happens here, and time is given in ticks.

Both timers belong to the neighbour, not to a round. That of silence is reset when it is heard
from, and that of slowness when it moves on. So a dead or stuck neighbour costs one wait,
however long it stays so.

Where the channel shows a message's progress, each byte earns the time that it would take at
`--min-rate`. So a slow link is waited for, and a trickle is not.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from peerfl.config import Config

# A neighbour that is itself waiting must outlast its own wait, or one stall would cascade.
BLOCKED_PATIENCE = 4
WORKING, MEETING, EXCHANGING = range(3)


def stage_of(round: int, phase: int) -> int:
    """A node's progress as one number."""
    return 3 * round + phase


def majority(neighbours: int) -> int:
    return neighbours // 2 + 1


def heartbeat_interval(config: Config) -> float:
    return min(1.0, config.timeout / 5, config.max_wait / 10)


@dataclass
class Presence:
    config: Config
    stage: int = 0  # as it claims
    refusal: str | None = None
    excused: bool = False  # for its silence, by an outage
    _blocked: bool = False
    _furthest: int = 0
    silence: float = 0.0
    _waited: float = 0.0
    _lag: float = 0.0  # of the message under way, behind the minimum rate

    def hear(self, stage: int, blocked: bool, our_stage: int) -> None:
        self.stage, self._blocked, self.silence = stage, blocked, 0.0
        # Claims beyond our own round earn no patience, or a liar could count up for ever.
        progress = min(stage, our_stage + 1)
        if progress > self._furthest:
            self._furthest, self._waited = progress, 0.0

    def tick(self, seconds: float, awaited: bool) -> None:
        self.silence += seconds
        if awaited:
            blocked = self._blocked and self.silence < 3 * heartbeat_interval(self.config)
            self._waited += seconds / BLOCKED_PATIENCE if blocked else seconds

    def count(self, seconds: float, moved: int, streaming: bool) -> None:
        """Takes in the bytes that crossed its link during a tick."""
        earned = moved / (1000 * self.config.min_rate)
        self.silence = 0.0 if moved else self.silence
        self._waited = max(self._waited - earned, 0.0)
        self._lag = max(self._lag + seconds - earned, 0.0) if streaming else 0.0

    @property
    def trickling(self) -> bool:
        """One that has fallen silent as well is dead or frozen, which is no fault."""
        return self._lag > self.config.timeout > 2 * self.silence

    @property
    def silent(self) -> bool:
        return self.silence > self.config.timeout

    @property
    def overdue(self) -> bool:
        return self._waited > self.config.max_wait

    @property
    def given_up(self) -> bool:
        return (self.silent and not self.excused) or self.overdue or self.refusal is not None

    def has_left(self, round: int) -> bool:
        return self.stage > stage_of(round, EXCHANGING)


@dataclass
class Outage:
    """When the last neighbours fall silent together, the network has likelier failed than they.

    They are excused for up to `--max-wait`, so that the rounds are not spent alone. Once one is
    heard, the others have another timeout in which to come back.
    """

    config: Config
    _ago: float = math.inf
    _is_told: bool = False

    def tick(self, seconds: float, everyone: Collection[Presence]) -> None:
        # Heartbeats are out of phase, and the first to time out must be excused already.
        nearly = self.config.timeout - 2 * heartbeat_interval(self.config)
        is_total = all(each.silence > nearly or each.refusal for each in everyone)
        quiet = min((each.silence for each in everyone), default=0.0)
        if is_total and self._ago > 0:
            self._is_told = False
            for each in everyone:  # but not those that were gone before
                each.excused = each.silence - quiet <= self.config.timeout
        self._ago = 0 if is_total else self._ago + seconds
        if self._ago > self.config.timeout or quiet > self.config.max_wait:
            for each in everyone:
                each.excused = False

    def is_news(self, awaited: Collection[Presence]) -> bool:
        """True once in an outage, when it first holds up a round."""
        is_news = not self._is_told and any(each.silent and not each.given_up for each in awaited)
        self._is_told |= is_news
        return is_news


def left_behind(round: int, neighbours: list[Presence], contacts: list[Presence]) -> bool:
    """Whether to skip a round: most of its live neighbours, and two at least, have left it.

    So must most of all our contacts, or a few liars would end our training while others are away.
    """
    ahead = sum(each.has_left(round) for each in neighbours)
    live = sum(each.has_left(round) or not (each.silent or each.refusal) for each in neighbours)
    is_majority = sum(each.has_left(round) for each in contacts) >= majority(len(contacts))
    return ahead >= 2 and 2 * ahead > live and is_majority
