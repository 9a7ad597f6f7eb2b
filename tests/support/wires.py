"""Connections on loopback, and a relay that tampers with what it carries."""

import socket

from scripts.relay import LOOPBACK, Relay


def connected():
    with socket.create_server((LOOPBACK, 0)) as server:
        return socket.create_connection(server.getsockname()), server.accept()[0]


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


class Tamperer(Relay):
    """Once `change` is set, applies it to the target's next piece of at least `size` bytes."""

    change, size = None, 0

    def _edit(self, data, answering):
        if not (answering and self.change and len(data) >= self.size):
            return data
        change, self.change = self.change, None
        return change(data)
