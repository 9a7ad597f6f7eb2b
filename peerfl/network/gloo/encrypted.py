"""One edge that may leave the host: a stream of frames, encrypted on the handshake's socket.

gloo itself takes no part. Its own framing cannot be authenticated, and it aborts the process when
that is altered.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from peerfl.network.channel import Status
from peerfl.network.frames import SMALL_BYTES, Breach
from peerfl.network.gloo.handshake import Refusal, hang_up
from peerfl.network.gloo.records import Records
from peerfl.network.stream import StreamLink

LARGEST_CHUNK = 256 << 10  # its copies stay in a core's cache
CHUNKS_HELD = 8  # by a link at most: each way plain, sealed, and the two before them
_TWIN = b"\xff"  # in place of a frame: another node has claimed your rank


def chunk_size(model_bytes: int, degree: int) -> int:
    """The size at which all of a node's links together hold no more than one model."""
    return min(max(model_bytes // (CHUNKS_HELD * max(degree, 1)), SMALL_BYTES), LARGEST_CHUNK)


class EncryptedLink(StreamLink):
    moved, streaming = 0, False  # so it has a plain link's deadlines, and no --min-rate

    def __init__(self, records: Records, chunk: int, on_twin: Callable[[], None]) -> None:
        super().__init__(self._read(), partial(hang_up, records.connection), chunk)
        records.connection.settimeout(None)
        self._records, self._on_twin = records, on_twin
        self._their_status: Status | None = None

    def tell_of_twin(self) -> None:
        with self._changed:
            self._control.append(_TWIN)
            self._changed.notify_all()

    def statuses(self) -> Iterator[Status]:
        writer = threading.Thread(target=self._write, daemon=True)
        writer.start()
        yield from super().statuses()
        writer.join()

    def _take(self, kind: int, fields: list[int], payload: memoryview) -> Status | None:
        """Any frame repeats the last status, for a heartbeat may be queued behind a model."""
        self._their_status = super()._take(kind, fields, payload) or self._their_status
        return self._their_status

    def _read(self) -> Iterator[bytes]:
        try:
            with suppress(OSError, Refusal):
                while True:
                    if (frame := self._records.read()) == _TWIN:
                        self._on_twin()
                    else:
                        yield frame
        except Breach as breach:
            self.close(str(breach))

    def _write(self) -> None:
        with suppress(OSError):  # the reader finds the connection broken too
            for frame in self.outgoing():
                self._records.write(frame)
