"""Seconds spent in each phase of a round."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopwatch:
    """Time in a nested phase counts for that phase alone, so the phases add up."""

    def __init__(self, synchronise: Callable[[], None] | None = None) -> None:
        self._synchronise = synchronise  # a GPU may still be at work when a call returns
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._phase: str | None = None
        self._since = 0.0

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        outer = self.switch(phase)
        try:
            yield
        finally:
            self.switch(outer)

    def switch(self, phase: str | None) -> str | None:
        """Counts the time from now on for this phase, or for none. Returns the phase before."""
        if self._synchronise:
            self._synchronise()
        now, previous = time.perf_counter(), self._phase
        if previous:
            self.seconds[previous] += now - self._since
        self._phase, self._since = phase, now
        return previous
