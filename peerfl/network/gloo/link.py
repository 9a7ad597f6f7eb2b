"""One plain edge: a two-rank gloo group for tensors, and the handshake's socket for signs of life.

A group of its own confines a failure to its edge. A link is either in step or closed: whoever
gives up on a message closes it, so nothing late is ever taken for a later round's.

gloo never wakes a thread that waits on a half-transferred message, even when the link fails. So
the receiver waits on an empty trailer that follows the message, and the sender on an empty receipt.
"""

import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from peerfl.network.channel import Status
from peerfl.network.gloo.handshake import Refusal, hang_up, read_exactly

SETUP_SECONDS = 3.0
FOREVER = timedelta(days=365)  # waits end when the link is closed, not by gloo's clock
MOMENT = timedelta(seconds=1)
MAX_ADDRESS = 1024
_TAGS = 2**30
_MARKER_SIZE = 8
_PAYLOAD, _TRAILER, _RECEIPT = range(3)
_NOTHING = torch.empty(0, device="cpu")  # whatever default device a script has set
_STATUS = struct.Struct("!Iib")
_TWIN = b"\xff" * _STATUS.size  # in place of a status: another node has claimed your rank
_LENGTH = struct.Struct("=Q")


class Transfer(NamedTuple):
    """A message under way."""

    signal: Any  # the receive of its trailer, or of its receipt
    rest: list[Any]  # complete by then, unless the peer cheats
    buffer: Tensor | None = None  # if it is incoming
    marker: Tensor | None = None  # what the buffer's end must no longer hold


def parse_status(frame: bytes) -> Status:
    if not (status := Status(*_STATUS.unpack(frame))).is_valid:
        raise Refusal("not a status")
    return status


def _mark_end(buffer: Tensor) -> Tensor | None:
    """gloo accepts a short message in silence, which would leave another neighbour's in the buffer.

    Short floats arrive as non-finite. Any byte is valid, so bytes get a marker that the sender
    cannot guess. A message that covers a part of it ends in noise, as it might have anyway.
    """
    if buffer.is_floating_point():
        buffer[-1] = torch.nan
        return None
    if len(buffer) < _MARKER_SIZE:
        buffer.zero_()
        return None
    marker = buffer.new_tensor(list(secrets.token_bytes(_MARKER_SIZE)))
    buffer[-_MARKER_SIZE:] = marker
    return marker


def check_address(theirs: bytes, ours: bytes) -> None:
    """gloo trusts the lengths inside an address, and crashes on wrong ones."""

    def layout(address: bytes) -> tuple[bytes, int] | None:
        if len(address) < _LENGTH.size:
            return None
        after_host = address[_LENGTH.size + _LENGTH.unpack_from(address)[0] :]
        return after_host[: _LENGTH.size], len(after_host)

    if layout(theirs) != layout(ours):
        raise Refusal("not a gloo address")


class _AddressSwap(dist.Store):
    """All that gloo asks of a store is the other side's address, which our socket can carry."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connection = connection

    def set(self, key: str, value: Any) -> None:
        self._key, self._ours = key, bytes(value)
        self._connection.sendall(len(self._ours).to_bytes(2) + self._ours)

    def get(self, key: str) -> bytes:
        if key == self._key:
            return self._ours
        deadline = time.monotonic() + SETUP_SECONDS
        size = int.from_bytes(read_exactly(self._connection, 2, deadline))
        theirs = read_exactly(self._connection, min(size, MAX_ADDRESS), deadline)
        check_address(theirs, self._ours)
        return theirs

    def wait(self, *arguments: Any) -> None:
        pass


class GlooLink:
    moved, streaming = 0, False  # gloo tells nothing of a message until it is whole
    fault = None  # nor of what went wrong

    def __init__(
        self, connection: socket.socket, dialed: bool, on_twin: Callable[[], None]
    ) -> None:
        self._on_twin, self.heard = on_twin, 0
        self._connection, self._other = connection, int(not dialed)
        self._store = _AddressSwap(connection)  # gloo keeps no Python reference to it
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        # The peer has just reached us at this address, which no hostname can promise.
        address = connection.getsockname()[0].removeprefix("::ffff:")
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout, options._threads = timedelta(seconds=SETUP_SECONDS), 1
        self._group = gloo(self._store, int(dialed), 2, options)
        connection.settimeout(None)
        self.closed = False
        self.invitation = self.their_invitation = -1

    def tell(self, stage: int, blocked: bool) -> None:
        """Never waits: a peer that has stopped reading loses the link."""
        self._say(_STATUS.pack(stage, self.invitation, blocked))

    def tell_of_twin(self) -> None:
        self._say(_TWIN)

    def _say(self, frame: bytes) -> None:
        with suppress(OSError):
            if self._connection.send(frame, socket.MSG_DONTWAIT) == len(frame):
                return
        hang_up(self._connection)

    def statuses(self) -> Iterator[Status]:
        """Until the link ends."""
        with suppress(OSError, Refusal):
            while True:
                frame = read_exactly(self._connection, _STATUS.size)
                self.heard += 1
                if frame == _TWIN:
                    self._on_twin()
                else:
                    yield parse_status(frame)

    def send(self, tensor: Tensor) -> Transfer:
        receipt = self._post(self._group.recv, _NOTHING, _RECEIPT)
        payload = self._post(self._group.send, tensor, _PAYLOAD)
        return Transfer(receipt, [payload, self._post(self._group.send, _NOTHING, _TRAILER)])

    def receive(self, buffer: Tensor) -> Transfer:
        marker = _mark_end(buffer)
        payload = self._post(self._group.recv, buffer, _PAYLOAD)
        trailer = self._post(self._group.recv, _NOTHING, _TRAILER)
        return Transfer(trailer, [payload], buffer, marker)

    def _post(self, operation: Any, tensor: Tensor, part: int) -> Any:
        try:
            return operation([tensor], self._other, (3 * self.invitation + part) % _TAGS)
        except RuntimeError:
            return None

    def wait(self, transfer: Transfer) -> bool:
        signal, rest, buffer, marker = transfer
        whole = _ends(signal, FOREVER) and all(_ends(work, MOMENT) for work in rest)
        if whole and buffer is not None and marker is not None:
            whole = not buffer[-_MARKER_SIZE:].equal(marker)
        if not whole:
            self.close()
            return False
        if buffer is not None:
            # Kept, not awaited: the sender can send nothing more until it has this receipt.
            self._receipt = self._post(self._group.send, _NOTHING, _RECEIPT)
        return True

    def close(self, fault: str | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        hang_up(self._connection)
        # Only a timeout makes gloo close a pair, so wait for a message that nobody will send.
        with suppress(RuntimeError):
            tag = _TAGS + secrets.randbelow(_TAGS)
            self._group.recv([_NOTHING.new_empty(1)], self._other, tag).wait(
                timedelta(milliseconds=2)
            )


def _ends(work: Any, patience: timedelta) -> bool:
    try:
        return work is not None and bool(work.wait(patience))
    except RuntimeError:
        return False
