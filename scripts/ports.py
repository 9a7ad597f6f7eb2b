"""Ports on loopback for processes that have yet to start."""

import random
import socket
from contextlib import suppress
from itertools import cycle, islice

from scripts.relay import LOOPBACK


class Ports:
    """Hands them out in turn. Keep below the ephemeral range, where any socket might take one."""

    def __init__(self, among: range) -> None:
        self._among, self._turns = among, cycle(random.sample(among, len(among)))

    def take(self) -> int:
        for port in islice(self._turns, len(self._among)):
            with suppress(OSError), socket.create_server((LOOPBACK, port)):
                return port
        raise OSError(f"no port is free in {self._among}")
