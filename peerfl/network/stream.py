"""One edge, as a stream of frames each way. It does not know what carries them.

- One thread reads all that arrives, at once. So a frame never waits behind unread ones, and what
  we hold of a neighbour's is the buffer that we granted and a few small messages.
- Another takes the frames to send, one at a time, so a status overtakes the rest of a model.
- Whatever we did not ask for is a breach, which closes this link and nothing else.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from peerfl.network import frames
from peerfl.network.channel import Status
from peerfl.network.frames import SMALL_BYTES, Breach, Goodbye

MAX_UNREAD = 64  # small messages
STATUS_GAP = 0.005  # we send no faster, and allow twice that rate
STATUS_BURST = 2000
GOODBYE_SECONDS = 3.0


@dataclass
class Message:
    data: memoryview
    incoming: bool
    offset: int = 0
    done: bool = False

    @property
    def small(self) -> bool:
        return len(self.data) <= SMALL_BYTES


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


class StreamLink:
    def __init__(self, incoming: Iterator[bytes], cancel: Callable[[], object], chunk: int) -> None:
        """`incoming` ends with the stream, and `cancel` ends the stream."""
        self.closed = False
        self.invitation = self.their_invitation = -1
        self.fault: str | None = None
        self.their_goodbye: Goodbye | None = None
        self.bytes_sent = self.bytes_received = 0
        self.heard = 0  # statuses
        self.completed = False  # whether a large message has arrived
        self.stalled = False  # whether we gave up while one was due
        self._frames, self._cancel, self._chunk = incoming, cancel, chunk
        self._changed = threading.Condition()
        self._grace = threading.Timer(GOODBYE_SECONDS, cancel)
        self._grace.daemon = True
        self._goodbye: Goodbye | None = None
        self._status: Status | None = None  # the latest, if it is still to be sent
        self._status_due = 0.0
        self._allowance, self._allowed_at = float(STATUS_BURST), time.monotonic()
        self._control: deque[bytes] = deque()
        self._unread: deque[tuple[int, memoryview]] = deque()
        self._sending: Message | None = None
        self._receiving: Message | None = None
        self._grant: int | None = None
        self._acknowledged = 0

    @property
    def moved(self) -> int:
        return self.bytes_received + self._acknowledged

    @property
    def streaming(self) -> bool:
        with self._changed:
            arriving = self._receiving is not None and self._receiving.offset > 0
            return arriving or (self._sending is not None and self._grant is not None)

    def tell(self, stage: int, blocked: bool) -> None:
        with self._changed:
            self._status = Status(stage, self.invitation, blocked)
            self._changed.notify_all()

    def send(self, tensor: Tensor) -> Message:
        message = Message(_bytes_of(tensor), incoming=False)
        with self._changed:
            self._sending = None if self.closed else message
            self._changed.notify_all()
        return message

    def receive(self, buffer: Tensor) -> Message:
        message = Message(_bytes_of(buffer), incoming=True)
        with self._changed:
            if not (message.small or self.closed):
                self._receiving = message
                self._control.append(frames.pack(frames.GRANT, self.invitation, len(message.data)))
                self._changed.notify_all()
        return message

    def wait(self, transfer: Message) -> bool:
        with self._changed:
            try:
                while not (self._is_done(transfer) or self.closed):
                    self._changed.wait()
            except Breach as breach:
                self.close(str(breach))
            return transfer.done

    def _is_done(self, message: Message) -> bool:
        size = len(message.data)
        if message.done:
            return True
        if message.incoming and self._unread:
            round, data = self._unread.popleft()
            if (round, len(data)) != (self.invitation, size):
                raise Breach(f"sent {len(data)} bytes of round {round} where {size} were due")
            message.data[:], message.done = data, True
        elif not message.incoming and self._grant not in (None, size) and not message.small:
            raise Breach(f"asked for {self._grant} bytes of a message that has {size}")
        return message.done

    def close(self, fault: str | None = None) -> None:
        with self._changed:
            if not self.closed:
                self.fault, self.stalled = fault, self.streaming or bool(self._receiving)
                self.end(Goodbye.FAULT if fault else None)

    def end(self, goodbye: Goodbye | None) -> None:
        """Closes the link. With a goodbye, the stream gets a moment to carry it."""
        with self._changed:
            if self.closed:
                return
            self.closed, self._goodbye = True, goodbye
            self._sending = self._receiving = None  # the buffer may go to another neighbour now
            self._changed.notify_all()
            if goodbye is None:
                self._grace.interval = 0
            self._grace.start()

    def outgoing(self) -> Iterator[bytes]:
        """The frames to send, until the link is closed."""
        while True:
            with self._changed:
                while not (self.closed or (frame := self._next_frame())):
                    pause = self._status_due - time.monotonic()
                    self._changed.wait(pause if self._status else None)
                if self.closed:
                    break
            yield frame
        if self._goodbye is not None:
            yield from self._control
            yield frames.pack(frames.GOODBYE, self._goodbye)

    def _next_frame(self) -> bytes:
        if self._control:
            return self._control.popleft()
        if self._status and (now := time.monotonic()) >= self._status_due:
            status, self._status, self._status_due = self._status, None, now + STATUS_GAP
            return frames.pack(frames.STATUS, *status, self.bytes_received)
        if (message := self._sending) is None:
            return b""
        if message.small:
            self._sending, message.done = None, True
            self.bytes_sent += len(message.data)
            self._changed.notify_all()
            return frames.pack(frames.SMALL, self.invitation, payload=message.data)
        if self._grant != len(message.data) or (offset := message.offset) == len(message.data):
            return b""
        part = message.data[offset : offset + self._chunk]
        message.offset += len(part)
        self.bytes_sent += len(part)
        return frames.pack(frames.CHUNK, self.invitation, offset, payload=part)

    def statuses(self) -> Iterator[Status]:
        for frame in self._frames:
            status = None
            with self._changed:
                try:
                    if not self.closed:  # if it is, we read on while our goodbye is on its way
                        status = self._take(*frames.unpack(frame))
                except Breach as breach:
                    self.close(str(breach))
            if status:
                yield status
        self.end(None)
        self._grace.cancel()
        self._cancel()

    def _take(self, kind: int, fields: list[int], payload: memoryview) -> Status | None:
        if kind == frames.STATUS:
            return self._take_status(*fields)
        if kind == frames.GOODBYE:
            if fields[0] >= len(Goodbye):
                raise Breach("sent a goodbye of an unknown kind")
            self.their_goodbye = Goodbye(fields[0])
            self.end(None)
        elif fields[0] != self.invitation or self.invitation < 0:
            raise Breach(f"sent a frame of round {fields[0]} out of turn")
        elif kind == frames.CHUNK:
            self._take_chunk(fields[1], payload)
        elif kind == frames.SMALL:
            self._take_small(payload)
        elif kind == frames.GRANT:
            if self._grant is not None:
                raise Breach("asked for a message twice")
            self._grant = fields[1]
            self._changed.notify_all()
        else:
            self._take_receipt(fields[1])
        return None

    def _take_status(self, stage: int, invitation: int, blocked: int, received: int) -> Status:
        now = time.monotonic()
        earned = 2 * (now - self._allowed_at) / STATUS_GAP
        self._allowance, self._allowed_at = min(self._allowance + earned, STATUS_BURST) - 1, now
        if self._allowance < 0:
            raise Breach("flooded us with heartbeats")
        status = Status(stage, invitation, bool(blocked))
        if blocked > 1 or not status.is_valid or received > self.bytes_sent:
            raise Breach("sent an impossible status")
        self.heard += 1
        self._acknowledged = max(self._acknowledged, received)
        return status

    def _take_small(self, data: memoryview) -> None:
        if len(data) > SMALL_BYTES or len(self._unread) >= MAX_UNREAD:
            raise Breach("sent more than we asked for")
        self._unread.append((self.invitation, data))
        self.bytes_received += len(data)
        self._changed.notify_all()

    def _take_chunk(self, offset: int, part: memoryview) -> None:
        if (message := self._receiving) is None:
            raise Breach("sent a chunk that we had not asked for")
        size = len(message.data)
        if offset != message.offset:
            raise Breach("sent a chunk out of order")
        if len(part) != min(self._chunk, size - offset):
            raise Breach("sent a chunk of the wrong size")
        message.data[offset : offset + len(part)] = part
        message.offset += len(part)
        self.bytes_received += len(part)
        if message.offset == size:
            self._receiving, message.done, self.completed = None, True, True
            self._control.append(frames.pack(frames.RECEIPT, self.invitation, size))
            self._changed.notify_all()

    def _take_receipt(self, size: int) -> None:
        message = self._sending
        if message is None or message.small or not size == message.offset == len(message.data):
            raise Breach("acknowledged a message that we had not sent")
        self._sending = self._grant = None
        self._acknowledged, message.done = self.bytes_sent, True
        self._changed.notify_all()
