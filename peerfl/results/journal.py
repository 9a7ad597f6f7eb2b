"""How a store turns records into lines: plainly, or as a signed hash chain with a seal."""

import datetime
import hashlib
import json
from collections.abc import Collection, Iterable
from pathlib import Path

from peerfl.config.migrations import FORMAT
from peerfl.results.folder import NodeFolder
from peerfl.results.membership import Checked
from peerfl.results.record import Digest, Record
from peerfl.results.signing import Signer, split_line
from peerfl.support.files import write_atomically

SEALED = ("evaluation.json", "privacy.json")  # besides the model
NO_RECORDS = hashlib.sha256().hexdigest()


class Seal(Checked):
    """seal.json, which fixes where the chain ends and which files came of it."""

    format: int = FORMAT
    run: Digest
    rounds: int
    previous: Digest
    files: dict[str, Digest]
    personal: list[str]  # the tensors that the model's digest leaves out


class Chain:
    """The link to the next record: the SHA-256 of the last signed line and any lines after it.

    So the first signed record covers all that an earlier release wrote before it.
    """

    def __init__(self, lines: Iterable[bytes] = ()) -> None:
        self._hash, self.length, self.is_signed = hashlib.sha256(), 0, False
        for line in lines:
            self.add(line)

    def add(self, line: bytes) -> None:
        self.length, self.is_signed = self.length + 1, split_line(line) is not None
        if self.is_signed:
            self._hash = hashlib.sha256()
        self._hash.update(line)

    @property
    def head(self) -> str:
        return self._hash.hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Journal:
    """Signs nothing."""

    @property
    def head(self) -> str:
        """What the next record will link to."""
        return NO_RECORDS

    def line(self, record: Record) -> str:
        """The line of the next record, which the caller then appends."""
        return json.dumps(record) + "\n"

    def seal(self, model: Path, personal: Collection[str]) -> None:
        """Told of the file that is about to become the final model."""

    def rewind(self) -> None:
        """Told that records may have been taken back."""


class SignedJournal(Journal):
    def __init__(self, folder: NodeFolder, signer: Signer) -> None:
        self._folder, self._signer = folder, signer
        self._read: Chain | None = None

    @property
    def _chain(self) -> Chain:
        self._read = self._read or Chain(self._folder.lines())
        return self._read

    @property
    def head(self) -> str:
        return self._chain.head

    def line(self, record: Record) -> str:
        signer, chain = self._signer, self._chain
        if not chain.is_signed:
            write_atomically(self._folder.certificate, signer.identity.pem, durable=True)
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        link = {"run": signer.run, "time": time, "previous": chain.head}
        line = signer.sign_line("record", {**record, "chain": link})
        chain.add(line.encode())
        return line

    def seal(self, model: Path, personal: Collection[str]) -> None:
        folder, chain = self._folder, self._chain
        if not chain.is_signed:  # an earlier release's run, which was resumed with no round left
            return
        files = {name: folder.path / name for name in SEALED} | {folder.model.name: model}
        seal = Seal(
            run=self._signer.run,
            rounds=chain.length,
            previous=chain.head,
            files={name: file_digest(path) for name, path in files.items() if path.exists()},
            personal=sorted(personal),
        )
        write_atomically(folder.seal, self._signer.sign_line("seal", seal.model_dump()), True)

    def rewind(self) -> None:
        self._read = None
        if not self._folder.model.exists():  # a crash came between the seal and its model
            self._folder.seal.unlink(missing_ok=True)
