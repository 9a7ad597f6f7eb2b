"""A member's identity: a P-256 key, and a self-signed certificate that the others pin."""

import datetime
import os
import re
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from peerfl.config import MAX_NODES
from peerfl.errors import InputError
from peerfl.results.folder import make_directory
from peerfl.support.files import read_text

# TLS insists on a host name. Members are told apart by their certificates, so all share this one.
TLS_NAME = "member.peerfl.invalid"
LIFETIME = datetime.timedelta(days=3650)
# A pinned certificate gains nothing from a start date, and a clock that is behind would refuse it.
VALID_FROM = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
MAX_BYTES = 16 << 10
PEM = serialization.Encoding.PEM
Key = ec.EllipticCurvePrivateKey


def generate(name: str, folder: Path) -> tuple[Path, Path]:
    """Writes NAME.key and NAME.pem, and returns their paths. Overwrites neither."""
    if not re.fullmatch(r"\w[\w.-]*", name) or len(name.encode()) > 64:
        raise InputError(f"--name takes up to 64 letters, digits, dots and dashes, not {name!r}")
    paths = folder / f"{name}.key", folder / f"{name}.pem"
    for path in filter(os.path.lexists, paths):
        raise InputError(f"{path} exists already; choose another --name or --to")
    key = ec.generate_private_key(ec.SECP256R1())
    make_directory(folder)
    _create(paths[0], key_pem(key), 0o600)
    _create(paths[1], _certify(key, name).public_bytes(PEM), 0o644)
    return paths


def _certify(key: Key, name: str) -> x509.Certificate:
    # TLS looks a certificate up by its subject, so two sites that pick one name must differ.
    unique = x509.NameAttribute(NameOID.SERIAL_NUMBER, os.urandom(8).hex())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name), unique])
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(VALID_FROM)
        .not_valid_after(now + LIFETIME)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )


def _create(path: Path, content: bytes, mode: int) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def key_pem(key: Key) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def read_key(path: Path) -> Key:
    if "PRIVATE KEY" in str(path):  # every other message would repeat the path
        raise InputError("--key takes the path of the key's file, not the key")
    text = read_text(path, MAX_BYTES)
    try:
        key = serialization.load_pem_private_key(text.encode(), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Key):
        raise InputError(f"--key {path} is not a private key; give the .key of `peerfl keygen`")
    return key


def read_certificate(path: Path) -> x509.Certificate:
    text = read_text(path, MAX_BYTES)
    if "PRIVATE KEY" in text:
        raise InputError(f"{path} holds a private key, which must stay at its site; list the .pem")
    if certificate := _parse_certificate(text):
        return certificate
    raise InputError(f"{path} is not a certificate from `peerfl keygen`, or is damaged")


@lru_cache(maxsize=MAX_NODES)  # every change of the members file has all of them read again
def _parse_certificate(text: str) -> x509.Certificate | None:
    try:
        (certificate,) = x509.load_pem_x509_certificates(text.encode())
        certificate.verify_directly_issued_by(certificate)
        key = certificate.public_key()
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        usable = isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)
        if usable and x509.DNSName(TLS_NAME) in names:
            return certificate
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.ExtensionNotFound):
        pass
    return None


def out_of_date(certificate: x509.Certificate) -> str | None:
    """Why the certificate is not valid now, if it is not. It completes "the certificate ..."."""
    now = datetime.datetime.now(datetime.UTC)
    if now < (start := certificate.not_valid_before_utc):
        return f"is not valid until {start:%Y-%m-%d %H:%M} UTC"
    if now > (end := certificate.not_valid_after_utc):
        return f"expired on {end:%Y-%m-%d}"
    return None


def digest(certificate: x509.Certificate) -> bytes:
    return certificate.fingerprint(hashes.SHA256())
