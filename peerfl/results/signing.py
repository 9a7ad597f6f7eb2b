"""What a site signs, and the form in which a signature is kept. No torch is imported.

A signature covers its purpose and its run, so that none can stand in for another. A signed line is
a JSON object whose last key is `signature`. That covers the bytes before it just as they are, so
nothing rests on how JSON is parsed or written again.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from peerfl.config import Config
from peerfl.results.record import Countersignature

Purpose = Literal["record", "model", "seal"]
SIGNATURE_SIZE = 64  # bytes: r and s on P-256
# What all sites agree on, and an extension keeps. Stored signatures depend on this list.
RUN_SETTINGS = ("run_id", "seed", "gamma", "kappa", "alpha", "sketch_size", "hash_seed")
_ECDSA = ec.ECDSA(hashes.SHA256())
_SIGNED = re.compile(rb'(.*), "signature": "([0-9a-f]{128})"\}\r?\n')


def run_digest(config: Config) -> str:
    values = [getattr(config, name) for name in RUN_SETTINGS] + [Path(config.rule).name]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _message(purpose: Purpose, run: str, rank: int, content: bytes) -> bytes:
    return f"peerfl/1 {purpose} {run} {rank}\n".encode() + content


def _statement(round: int, model: str, previous: str) -> bytes:
    return f"{round} {model} {previous}".encode()


def split_line(line: bytes) -> tuple[bytes, bytes] | None:
    """What a line's signature covers, and the signature. None if it has none."""
    match = _SIGNED.fullmatch(line)
    return (match[1], bytes.fromhex(match[2].decode())) if match else None


def parse_certificate(pem: bytes) -> x509.Certificate | None:
    try:
        certificate = x509.load_pem_x509_certificate(pem)
        is_usable = isinstance(certificate.public_key(), ec.EllipticCurvePublicKey)
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        return None
    return certificate if is_usable else None


@dataclass(frozen=True)
class Identity:
    """A member of a run, as others know it."""

    rank: int
    name: str
    certificate: x509.Certificate

    @property
    def fingerprint(self) -> str:
        return self.certificate.fingerprint(hashes.SHA256()).hex()

    @property
    def pem(self) -> str:
        return self.certificate.public_bytes(serialization.Encoding.PEM).decode()

    def has_signed(self, purpose: Purpose, run: str, content: bytes, signature: bytes) -> bool:
        key, half = self.certificate.public_key(), SIGNATURE_SIZE // 2
        assert isinstance(key, ec.EllipticCurvePublicKey)
        der = utils.encode_dss_signature(*map(int.from_bytes, (signature[:half], signature[half:])))
        try:
            key.verify(der, _message(purpose, run, self.rank, content), _ECDSA)
        except InvalidSignature:
            return False
        return True

    def countersignature(
        self, run: str, round: int, model: str, previous: str, signature: bytes
    ) -> Countersignature | None:
        """This member's statement of its final model as a record keeps it, if it is genuine."""
        if not self.has_signed("model", run, _statement(round, model, previous), signature):
            return None
        return {
            "rank": self.rank,
            "name": self.name,
            "certificate": self.pem,
            "model": model,
            "previous": previous,
            "signed": signature.hex(),
        }


@dataclass(frozen=True)
class Signer:
    identity: Identity
    key: ec.EllipticCurvePrivateKey
    run: str

    def _sign(self, purpose: Purpose, content: bytes) -> bytes:
        der = self.key.sign(_message(purpose, self.run, self.identity.rank, content), _ECDSA)
        return b"".join(n.to_bytes(SIGNATURE_SIZE // 2) for n in utils.decode_dss_signature(der))

    def sign_line(self, purpose: Purpose, content: Mapping[str, Any]) -> str:
        body = json.dumps(content).removesuffix("}")
        return f'{body}, "signature": "{self._sign(purpose, body.encode()).hex()}"}}\n'

    def sign_model(self, round: int, model: str, previous: str) -> bytes:
        """States that we hold `model` after `round`, and that our chain led to `previous`."""
        return self._sign("model", _statement(round, model, previous))
