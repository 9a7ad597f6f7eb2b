"""The handshake parameters: what two nodes must agree on before a tensor passes.

Message sizes follow from them, and gloo aborts a process that is sent more than it expects.
"""

import hashlib
import math
import struct
from dataclasses import dataclass, field

from peerfl.config.hub import FOLDER
from peerfl.config.options import in_scope
from peerfl.config.scopes import HANDSHAKE
from peerfl.config.settings import flag

SETTINGS = in_scope(HANDSHAKE)
GRAPH, SHAPES, INITIAL, FROZEN = "topology", "model shapes", "initial weights", "frozen weights"
SCHEMA, CLASSES, TOKENIZER = "schema", "classes", "tokenizer or image processor"
REVISION, PRETRAINED = "model revision", "pretrained weights"
NAMES = (*SETTINGS, GRAPH, SHAPES, SCHEMA, CLASSES, TOKENIZER, REVISION)  # compared exactly
WEIGHTS = (INITIAL, FROZEN, PRETRAINED)  # compared with a tolerance
DIGEST_SIZE = 8
FINGERPRINT_SIZE = 32  # numbers, in units of the tolerance
FINGERPRINT = struct.Struct(f"!{FINGERPRINT_SIZE}d")
SIZE = DIGEST_SIZE * len(NAMES) + FINGERPRINT.size * len(WEIGHTS)
SEEDING_ADVICE = "call torch.manual_seed with one seed on every node before making the model"


@dataclass(frozen=True)
class Parameters:
    values: dict[str, object]
    fingerprints: dict[str, bytes] = field(default_factory=dict)
    base: str | None = None  # the --model, if that is a pretrained one

    def digests(self) -> bytes:
        """What we tell another node, in `SIZE` bytes."""
        return b"".join(self._parts().values())

    def _parts(self) -> dict[str, bytes]:
        parts = {name: _digest(self.values.get(name)) for name in NAMES}
        nothing = bytes(FINGERPRINT.size)
        return parts | {name: self.fingerprints.get(name, nothing) for name in WEIGHTS}

    def difference(self, theirs: bytes) -> str | None:
        """Names what differs from another node's digests, if anything does."""
        names = []
        for name, ours in self._parts().items():
            part, theirs = theirs[: len(ours)], theirs[len(ours) :]
            if name == REVISION and _digest(FOLDER) in (ours, part):
                continue
            if not (alike(ours, part) if name in WEIGHTS else ours == part):
                names.append(name)
        # Other weights are the news only when nothing else explains them.
        if {SHAPES, SCHEMA, CLASSES, "seed", "init"} & set(names):
            names = [name for name in names if name not in WEIGHTS]
        described = [
            f"{flag(name)} ({name} is {self.values.get(name)} here)"
            if name in (*SETTINGS, CLASSES)
            else name
            for name in names
        ]
        return f"it differs in {', '.join(described)}{self._advice(set(names))}" if names else None

    def _advice(self, names: set[str]) -> str:
        if names & {REVISION, TOKENIZER, PRETRAINED} or (self.base and names & set(WEIGHTS)):
            seed = ", and seed whatever is random in it"
            here = f" (--model is {self.base} here)" if self.base else seed
            return f"; load the same revision of the pretrained model on every node{here}"
        if CLASSES in names:
            return "; give every site the same --classes, with those that it lacks"
        if FROZEN in names:
            return f"; load the same frozen weights on every node, or {SEEDING_ADVICE}"
        if INITIAL in names:
            is_pretrained = PRETRAINED in self.fingerprints
            return f"; {SEEDING_ADVICE}" + ("" if is_pretrained else ', or pass init="independent"')
        return ""


def _digest(value: object) -> bytes:
    return hashlib.sha256(repr(value).encode()).digest()[:DIGEST_SIZE]


def alike(ours: bytes, theirs: bytes) -> bool:
    return math.dist(FINGERPRINT.unpack(ours), FINGERPRINT.unpack(theirs)) <= 1
