"""A node's records and checkpoints, kept in step through any crash.

A checkpoint is written before its record and carries a copy of it. So after a crash the records
are cut back, or completed, to exactly the rounds of the checkpoint: none doubled, none lost.
The checkpoint before the newest is kept too, and that of the last round of training, from which
an extension goes on.
"""

import json
import logging
import os
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from peerfl.config import Config, settings
from peerfl.config.migrations import FORMAT, check_format
from peerfl.errors import InputError, PeerflError
from peerfl.results.ending import Ending
from peerfl.results.failures import record_failure
from peerfl.results.folder import NodeFolder, extended_run, make_directory
from peerfl.results.journal import Journal
from peerfl.results.record import Record
from peerfl.results.tensorboard import TensorBoard
from peerfl.support.files import replacing

log = logging.getLogger("peerfl")
State = dict[str, Tensor]


class NodeStore:
    def __init__(self, config: Config, folder: NodeFolder, durable: bool = False) -> None:
        self.config, self.folder, self.durable = config, folder, durable
        self.journal = Journal()  # a member's session puts one here that signs
        self._board = TensorBoard(folder.path) if config.tensorboard else None
        pages = (folder.path.parent / name for name in ("summary.json", "report.html"))
        self._outdated = [page for page in pages if page.exists()]  # once the records change

    def commit(self, record: Record, state: Callable[[], State] | None) -> None:
        line = self.journal.line(record)
        done, every = record["round"] + 1, self.config.checkpoint_every
        ends = (self.config.rounds, self.config.total_rounds)
        if state and every and (done % every == 0 or done in ends):
            self._checkpoint(done, state(), line)
        self._append(line)
        if self._board:
            self._board.add(record)

    def export(self, state: State, personal: Collection[str] = ()) -> None:
        """An extension that went wrong leaves the earlier finished model in its place."""
        folder, metadata = self.folder, {"format": "pt", "peerfl_format": str(FORMAT)}
        earlier, replaces = folder.model_rounds, folder.model.exists() and not folder.finished
        # A run that went back to an earlier checkpoint adds no rounds, and is judged as a whole.
        since = folder.extended_from if folder.extended_from < self.config.total_rounds else 0
        replaces &= folder.rank not in self.config.attackers  # whose model nobody relies on
        if replaces and (flaw := Ending(self.config, folder.records(), since).flaw):
            self._write(aside := folder.path / "set-aside.safetensors", state, metadata)
            message = (
                f"since it was resumed, {flaw}. So {folder.model} is still the model of round "
                f"{earlier}, and the later weights are in {aside.name}"
            )
            record_failure(folder, PeerflError(message))
        else:
            # The seal comes first, so that no crash leaves a finished run without one.
            with self._writing(folder.model, state, metadata) as partial:
                _sort_metadata(partial)
                self.journal.seal(partial, personal)
            folder.mark_exported()
        self.close()

    def _write(self, path: Path, state: State, metadata: dict[str, str]) -> None:
        with self._writing(path, state, metadata):
            pass

    @contextmanager
    def _writing(self, path: Path, state: State, metadata: dict[str, str]) -> Iterator[Path]:
        """Yields the written file before it takes its place. No copy of the model is made."""
        with replacing(path, self.durable) as partial:
            try:
                safetensors.torch.save_file(state, partial, metadata)
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from None
            yield partial

    def keep_patterns(self, found: State) -> None:
        self._write(self.folder.patterns, found, {"format": str(FORMAT)})

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _withdraw_summary(self) -> None:
        while self._outdated:
            self._outdated.pop().unlink(missing_ok=True)

    def _append(self, line: str) -> None:
        self._withdraw_summary()
        try:
            with self.folder.rounds.open("a") as file:
                file.write(line)
                if self.durable:  # the next checkpoint is of no use without this line
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise PeerflError(f"cannot write {self.folder.rounds}: {error.strerror}") from None

    def _checkpoint(self, done: int, state: State, line: str) -> None:
        metadata = {"format": str(FORMAT), "record": line, "checksum": _checksum(state, line)}
        path = self.folder.path / f"checkpoint-{done}.safetensors"
        self._write(path, state, metadata)
        for rounds, old in list(self.folder.checkpoints().items())[2:]:
            if rounds != self.config.rounds:
                old.unlink()

    def latest(self, at_most: int | None = None) -> tuple[int, State, str]:
        """The newest sound checkpoint: its rounds, state and record. Changes nothing."""
        damaged = []
        for done, path in self.folder.checkpoints().items():
            if at_most is None or done <= at_most:
                if loaded := _read(path):
                    if sum(1 for _ in islice(self.folder.records(), done - 1)) < done - 1:
                        raise InputError(
                            f"{self.folder.rounds} lacks rounds that the checkpoint has done"
                        )
                    return done, *loaded
                damaged.append(done)
        # Before the first checkpoint, the last good state is the one that the seed gives.
        if damaged and min(damaged) > self.config.checkpoint_every:
            raise InputError(
                f"every checkpoint in {self.folder.path} is damaged; restore one, "
                "or delete them to train this node from the start"
            )
        return 0, {}, ""

    def progress(self, extended: Config | None) -> int:
        """The rounds that need not be done again. A finished node may have no checkpoint.

        `extended` has the stored settings, if ours extend them.
        """
        done = self.latest(self.folder.restart_of(extended) if extended else None)[0]
        is_final = self.folder.finished and self.folder.model.exists() and not extended
        return self.config.total_rounds if is_final else done

    def has_no_round_left(self) -> bool:
        """Whether the node is resumed after its last round."""
        config = self.config
        extended = extended_run(config, self.folder.path.parent)
        return config.resume and self.progress(extended) == config.total_rounds

    def recover(self, at_most: int | None = None) -> None:
        """Brings the folder back to its newest sound checkpoint."""
        done, _, line = self.latest(at_most)
        for later, path in self.folder.checkpoints().items():
            if later > done and not _read(path):
                log.warning(f"{path} is damaged; going back to the state after {done} rounds")
        # The checkpoint's own record stays if it is there, so that a kill now loses nothing.
        intact = not done or list(islice(self.folder.lines(), done - 1, done)) == [line.encode()]
        self.rewind(done, records=done if intact else done - 1)
        self._append("" if intact else line)

    def rewind(self, done: int, records: int) -> None:
        """Drops the checkpoints after `done` rounds, and all but so many records."""
        folder = self.folder
        make_directory(folder.path)
        self._withdraw_summary()
        folder.drop_checkpoints(after=done)
        for path in folder.path.glob(".*.safetensors.*"):
            path.unlink()
        if done < self.config.total_rounds and folder.finished:
            is_extended = self.config.extends(settings.load(folder.path.parent))
            folder.reopen(done if is_extended else None)
        folder.keep_records(records)
        self.journal.rewind()


def _sort_metadata(path: Path) -> None:
    """safetensors writes its keys in a random order, and equal models are to be equal files."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode())


def _read(path: Path) -> tuple[State, str] | None:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError):
        return None
    check_format(path, metadata)
    line = metadata.get("record", "")
    return (state, line) if metadata.get("checksum") == _checksum(state, line) else None


def _checksum(state: State, line: str) -> str:
    checksum = zlib.crc32(line.encode())
    for name in sorted(state):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(state[name].flatten().view(torch.uint8).numpy().data, checksum)
    return str(checksum)
