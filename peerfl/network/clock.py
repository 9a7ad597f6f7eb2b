"""The mesh's time, and everything with which it waits."""

import threading
import time


class Clock:
    """Real time. The tests have another clock, under which a wait takes none."""

    now = staticmethod(time.monotonic)
    Condition = threading.Condition
    Event = threading.Event
    Thread = threading.Thread


REAL = Clock()
