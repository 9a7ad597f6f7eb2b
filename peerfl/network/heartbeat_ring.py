"""Tells every node of a world group, within a --timeout, that one of them is lost.

NCCL cannot: it waits until the group's own timeout. So each node sends heartbeats to the next in
a ring, and the rank of a lost node is passed around it.
"""

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

from peerfl.config import Config
from peerfl.network.addresses import Endpoint
from peerfl.network.presence import heartbeat_interval

_WORD = struct.Struct("!i")  # one of these two, or the rank that was lost
_ALIVE, _GOODBYE = -1, -2


class HeartbeatRing:
    """Made once all nodes are up. Raises OSError if the next one cannot be reached."""

    def __init__(self, config: Config, endpoint: Endpoint, on_loss: Callable[[int], None]) -> None:
        self._previous, self._on_loss = (endpoint.rank - 1) % config.nodes, on_loss
        self._closed = threading.Event()
        address = endpoint.addresses[(endpoint.rank + 1) % config.nodes]
        self._next = socket.create_connection(address, config.timeout)
        assert endpoint.listener
        endpoint.listener.settimeout(config.timeout)
        for loop in (self._beat, self._listen):
            threading.Thread(target=loop, args=(config, endpoint), daemon=True).start()

    def _send(self, word: int) -> None:
        with suppress(OSError):
            self._next.sendall(_WORD.pack(word))

    def _beat(self, config: Config, endpoint: Endpoint) -> None:
        while not self._closed.wait(heartbeat_interval(config)):
            self._send(_ALIVE)

    def _listen(self, config: Config, endpoint: Endpoint) -> None:
        assert endpoint.listener
        try:
            connection, _ = endpoint.listener.accept()
        except OSError:
            return  # the previous node cannot reach us, and says so
        connection.settimeout(config.timeout)
        with connection, connection.makefile("rb") as stream:
            try:
                while (word := _WORD.unpack(stream.read(_WORD.size))[0]) == _ALIVE:
                    pass
            except (OSError, struct.error):
                word = self._previous
        if word != _GOODBYE and not self._closed.is_set():
            self._send(word)
            self._on_loss(word)

    def close(self, orderly: bool) -> None:
        self._closed.set()
        if orderly:
            self._send(_GOODBYE)
        self._next.close()
