"""What passes on a stream after the handshake. Each frame is one gRPC message, or one record.

    status   stage, invitation, blocked, bytes received so far
    small    round, a whole message
    grant    round, the size of the large message that we have a buffer for
    chunk    round, offset, a part of that message
    receipt  round, its size, once it is whole
    goodbye  why the link ends

No frame carries a size that is acted on: each is only compared with what we expect.
"""

import struct
from enum import IntEnum

STATUS, SMALL, GRANT, CHUNK, RECEIPT, GOODBYE = range(6)
HEADERS = {
    STATUS: struct.Struct("!BIiBQ"),
    SMALL: struct.Struct("!Bi"),
    GRANT: struct.Struct("!BiQ"),
    CHUNK: struct.Struct("!BiQ"),
    RECEIPT: struct.Struct("!BiQ"),
    GOODBYE: struct.Struct("!BB"),
}
SMALL_BYTES = 16 << 10  # up to this, a message is sent without a grant, which saves a round trip
MIN_CHUNK, MAX_CHUNK = 4 << 10, 1 << 20
MAX_FRAME = MAX_CHUNK + HEADERS[CHUNK].size


class Goodbye(IntEnum):
    LEAVING, FINISHED, REVOKED, FAULT = range(4)


class Breach(Exception):
    """The neighbour broke the protocol. The message completes "it ..."."""


def pack(kind: int, *fields: int, payload: memoryview | bytes = b"") -> bytes:
    return b"".join((HEADERS[kind].pack(kind, *fields), payload))


def unpack(frame: bytes) -> tuple[int, list[int], memoryview]:
    """A frame's kind, fields and payload."""
    if not frame or (header := HEADERS.get(frame[0])) is None:
        raise Breach("sent a frame of an unknown kind")
    if len(frame) < header.size or (len(frame) > header.size and frame[0] not in (SMALL, CHUNK)):
        raise Breach("sent a frame of the wrong size")
    kind, *fields = header.unpack_from(frame)
    return kind, fields, memoryview(frame)[header.size :]
