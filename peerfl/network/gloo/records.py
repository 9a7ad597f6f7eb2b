"""Encrypted records on a socket, with AES-256-GCM.

    record = sealed length of the frame, sealed frame

The nonce is a count that both ends keep and never send. So a record that is replayed, left out or
moved fails like an altered one, and each direction has its own key, so a reflected one fails too.
The length is sealed apart, so that an altered one is found at once and never acted on.
"""

import socket
from itertools import count

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from peerfl.network.frames import MAX_FRAME, Breach
from peerfl.network.gloo.handshake import Session, read_exactly

KEY_SIZE, NONCE_SIZE, TAG_SIZE, LENGTH_SIZE = 32, 12, 16, 4
USES_PER_KEY = 1 << 16  # 32 GiB at most, a tenth of what TLS 1.3 allows one AES-GCM key
ALTERED = "sent a message that arrived altered, replayed or out of order"


class _Direction:
    """One direction's keys and nonces. Only one thread uses it at a time."""

    def __init__(self, session: Session, name: bytes) -> None:
        self._session, self._name, self._uses = session, name, count()

    def advance(self) -> tuple[AESGCM, bytes]:
        """The next cipher and nonce."""
        epoch, use = divmod(next(self._uses), USES_PER_KEY)
        if use == 0:
            info = b"peerfl records from the " + self._name + epoch.to_bytes(8)
            derivation = HKDF(SHA256(), KEY_SIZE, self._session.transcript, info)
            self._cipher = AESGCM(derivation.derive(self._session.key_material))
        return self._cipher, use.to_bytes(NONCE_SIZE)


class Records:
    """Make only one for each session: a second would use its nonces again."""

    def __init__(self, connection: socket.socket, session: Session) -> None:
        self.connection = connection
        ours, theirs = (b"dialer", b"listener") if session.dialed else (b"listener", b"dialer")
        self._out, self._in = _Direction(session, ours), _Direction(session, theirs)

    def write(self, frame: bytes) -> None:
        self.connection.sendall(self._seal(len(frame).to_bytes(LENGTH_SIZE)) + self._seal(frame))

    def read(self, deadline: float | None = None) -> bytes:
        """The next frame. After a `Breach`, nothing more can be read."""
        size = int.from_bytes(self._open(LENGTH_SIZE, deadline))
        if size > MAX_FRAME:
            raise Breach("sent a frame over the size limit")
        return self._open(size, deadline)

    def _seal(self, data: bytes) -> bytes:
        cipher, nonce = self._out.advance()
        return cipher.encrypt(nonce, data, None)

    def _open(self, size: int, deadline: float | None) -> bytes:
        sealed = read_exactly(self.connection, size + TAG_SIZE, deadline)
        cipher, nonce = self._in.advance()
        try:
            return cipher.decrypt(nonce, sealed, None)
        except InvalidTag:
            raise Breach(ALTERED) from None
