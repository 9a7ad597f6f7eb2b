"""A TCP forwarder on loopback that can be slow, distant, stalled or cut, or be an HTTP proxy."""

import queue
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

LOOPBACK = "127.0.0.1"


def _spawn(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()


class Relay:
    """Passes each connection on to `target`. `rate` is in bytes a second, each way."""

    def __init__(self, target: int, rate: float | None = None, delay: float = 0.0) -> None:
        self.target, self.rate, self.delay = target, rate, delay
        self.seen = bytearray()  # the first megabyte
        self.connections = 0
        self.open = True  # while it is not, calls are dropped
        self.flowing = threading.Event()  # while it is not, nothing is read
        self.flowing.set()
        self._sockets: set[socket.socket] = set()
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        _spawn(self._accept)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        _hang_up(self._listener)
        self._listener.close()
        self.flowing.set()
        self.cut()

    def cut(self) -> None:
        for each in list(self._sockets):
            _hang_up(each)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                _spawn(self._join, self._listener.accept()[0])

    def _admit(self, near: socket.socket) -> bool:
        return self.open

    def _edit(self, data: bytes, answering: bool) -> bytes:
        """What to pass on in place of `data`. `answering` is whether it comes from the target."""
        return data

    def _join(self, near: socket.socket) -> None:
        with near, socket.socket() as far, suppress(OSError):
            if not self._admit(near):
                return
            far.connect((LOOPBACK, self.target))
            self.connections += 1
            self._sockets |= {near, far}
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _spawn(self._pump, far, near, True)
            self._pump(near, far, False)
            self._sockets -= {near, far}

    def _pump(self, source: socket.socket, sink: socket.socket, answering: bool) -> None:
        line: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        writer = threading.Thread(target=_deliver, args=(line, sink), daemon=True)
        writer.start()
        free = 0.0  # when the line will have carried what it was given
        with suppress(OSError):
            while data := source.recv(min(int((self.rate or 1e9) / 50) + 1, 1 << 18)):
                self.flowing.wait()
                self.seen += data[: max((1 << 20) - len(self.seen), 0)]
                free = max(free, time.monotonic()) + (len(data) / self.rate if self.rate else 0)
                line.put((free + self.delay, self._edit(data, answering)))
                time.sleep(max(free - time.monotonic() - 0.02, 0))
        line.put((free + self.delay, b""))
        writer.join()


def _deliver(line: "queue.SimpleQueue[tuple[float, bytes]]", sink: socket.socket) -> None:
    with suppress(OSError):
        while (item := line.get())[1]:
            time.sleep(max(item[0] - time.monotonic(), 0))
            sink.sendall(item[1])
    _hang_up(sink)


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class Proxy(Relay):
    """Connects whoever asks for `address` to `target`, and refuses every other request."""

    def __init__(self, address: str, target: int) -> None:
        self.address = address
        super().__init__(target)

    def _admit(self, near: socket.socket) -> bool:
        request = b""
        while not request.endswith(b"\r\n\r\n") and (byte := near.recv(1)):
            request += byte
        allowed = request.startswith(f"CONNECT {self.address} ".encode())
        near.sendall(b"HTTP/1.0 200 OK\r\n\r\n" if allowed else b"HTTP/1.0 403 Forbidden\r\n\r\n")
        return allowed
