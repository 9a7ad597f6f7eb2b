"""The layout of a run folder, and the reader of its records. No torch is imported."""

import fcntl
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from peerfl.config import Config, settings
from peerfl.config.migrations import FORMAT
from peerfl.errors import InputError
from peerfl.results.record import Record, parse_record
from peerfl.support.files import refuse_to_replace, write_atomically

RUN_LOCK = ".lock"  # held by a command that runs all the nodes


class NodeFolder:
    def __init__(self, out: Path, rank: int) -> None:
        self.rank = rank
        self.path = out / f"node-{rank}"
        self.rounds = self.path / "rounds.jsonl"
        self.model = self.path / "model.safetensors"
        self.patterns = self.path / "patterns.safetensors"  # found by --anti-backdoor
        self.alone = self.path / "alone.json"  # the model beside one that was trained alone
        self.pid = self.path / "pid"
        self.error = self.path / "error.json"
        self.links = self.path / "links.json"  # under --members: how each neighbour is reached
        self.certificate = self.path / "certificate.pem"  # under --members: who signs
        self.seal = self.path / "seal.json"  # and its signature of the finished run
        self.left = self.path / "left"  # under --members: it was stopped, and said goodbye
        self.stopped = self.path / "stopped"  # by Ctrl-C or SIGTERM
        self.waiting = self.path / ".waiting"  # it is resumed, and no neighbour has linked yet
        self.frozen = self.path / ".frozen"  # set by the node's supervisor, for the others
        self._reopened = self.path / "reopened.json"  # the run has gone on beyond its model
        self._model_records = self.path / "reopened.jsonl"  # the records of that model
        self._discarded = self.path / "model.discarded"
        self._lock = self.path / ".lock"

    @staticmethod
    def all_in(out: Path) -> list["NodeFolder"]:
        names = (path.name.removeprefix("node-") for path in out.glob("node-*") if path.is_dir())
        return [NodeFolder(out, rank) for rank in sorted(map(int, filter(str.isdecimal, names)))]

    def lines(self, offset: int = 0) -> Iterator[bytes]:
        """The whole lines from a byte offset on. A last one may still be under way."""
        if self.rounds.exists():
            with self.rounds.open("rb") as file:
                file.seek(offset)
                yield from (line for line in file if line.endswith(b"\n"))

    def rounds_done(self) -> int:
        return sum(1 for _ in self.lines())

    def records(self) -> Iterator[Record]:
        return Tail(self).read()

    def checkpoints(self) -> dict[int, Path]:
        """By the number of rounds done, newest first."""
        paths = self.path.glob("checkpoint-*.safetensors")
        found = {path.stem.removeprefix("checkpoint-"): path for path in paths}
        numbered = {int(done): path for done, path in found.items() if done.isdecimal()}
        return dict(sorted(numbered.items(), reverse=True))

    def restart_of(self, stored: Config) -> int:
        """The rounds that an extension of this run keeps: those of training, if it can."""
        return stored.rounds if stored.rounds in self.checkpoints() else stored.total_rounds

    def drop_checkpoints(self, after: int) -> None:
        for done, path in self.checkpoints().items():
            if done > after:
                path.unlink(missing_ok=True)

    def keep_records(self, count: int) -> None:
        with self.rounds.open("ab") as file:
            file.truncate(sum(map(len, islice(self.lines(), count))))

    @property
    def recorded_bytes(self) -> int:
        return self.rounds.stat().st_size if self.rounds.exists() else 0

    @property
    def finished(self) -> bool:
        """Whether it has exported its model, which it does only after the last round."""
        return (self.model.exists() and not self._reopened.exists()) or self._discarded.exists()

    @property
    def model_rounds(self) -> int:
        """The rounds after which the model was exported."""
        return self._reopening("rounds")

    @property
    def extended_from(self) -> int:
        """The first round of the extension that is to replace the model."""
        return self._reopening("extended_from")

    def _reopening(self, key: str) -> int:
        if not self._reopened.exists():
            return self.rounds_done()
        try:
            content = json.loads(self._reopened.read_bytes())
            return int(content["rounds"] if key not in content else content[key])
        except (OSError, ValueError, LookupError, TypeError):
            raise InputError(f"{self._reopened} is damaged; restore it") from None

    @property
    def model_history(self) -> Path:
        """The file that has the records of the model."""
        is_reopened = self._reopened.exists() and self._model_records.exists()
        return self._model_records if is_reopened else self.rounds

    def model_records(self) -> Iterator[Record]:
        """Those of the rounds that went into the model, which an extension may have replaced."""
        if self.model_history == self.rounds:
            return islice(self.records(), self.model_rounds)
        lines = self._model_records.read_bytes().splitlines()
        return (parse_record(line, i, self._model_records) for i, line in enumerate(lines))

    def reopen(self, extended_from: int | None = None) -> None:
        """Makes a finished node unfinished. Its model stays until it has finished again."""
        lines = list(self.lines())  # first, as a node cuts them only once it is unfinished
        self.alone.unlink(missing_ok=True)
        if self.finished and self.model.exists():
            write_atomically(self._model_records, b"".join(lines).decode(errors="replace"))
            content = {"format": FORMAT, "rounds": len(lines)}
            content |= {} if extended_from is None else {"extended_from": extended_from}
            write_atomically(self._reopened, json.dumps(content) + "\n")

    def mark_exported(self) -> None:
        self._reopened.unlink(missing_ok=True)
        self._model_records.unlink(missing_ok=True)

    def mark_stopped(self) -> None:
        if self.path.is_dir() and not (self.finished or self.error.exists()):
            self.stopped.touch()

    def forget_last_ending(self) -> None:
        for mark in (self.error, self.left, self.stopped):
            mark.unlink(missing_ok=True)

    def mark_finished(self) -> None:
        """Marks as finished a folder that holds no model."""
        self._discarded.touch()

    def discard_weights(self) -> None:
        """Frees a finished node's disk space."""
        self.mark_finished()
        for path in self.path.glob("*.safetensors"):
            path.unlink()

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        """Holds the folder for one running node. The kernel lets go if the holder dies."""
        make_directory(self.path)
        with locked(self._lock, f"{self.path} is in use: a node of rank {self.rank} is running"):
            if self.recorded_bytes and not resume:
                raise InputError(occupied(self.path))
            self.rounds.touch()
            self.forget_last_ending()
            yield

    @property
    def running(self) -> bool:
        return is_held(self._lock)


class Tail:
    """Reads a node's records as they are written, from after the first `skip`."""

    def __init__(self, folder: NodeFolder, skip: int = 0) -> None:
        self.folder = folder
        self._seek(skip)

    @property
    def was_cut(self) -> bool:
        """Whether a resume has taken back a record that was read."""
        start = self._offset - len(self._last)
        return bool(self.done) and next(self.folder.lines(start), b"") != self._last

    def read(self) -> Iterator[Record]:
        """The rounds that have ended since the last call."""
        for line in self.folder.lines(self._offset):
            record = parse_record(line, self.done, self.folder.rounds)
            self._advance(line)
            yield record

    def follow(self) -> Iterator[Record]:
        """Like `read`, for a live view: it goes back with a resume, and stops short of damage."""
        with suppress(InputError, OSError):  # the node itself names a damaged file
            if self.was_cut:
                self._seek(self.done)
            yield from self.read()

    def _seek(self, rounds: int) -> None:
        self.done, self._offset, self._last = 0, 0, b""
        for line in islice(self.folder.lines(), rounds):
            self._advance(line)

    def _advance(self, line: bytes) -> None:
        self.done, self._offset, self._last = self.done + 1, self._offset + len(line), line


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    try:
        lock = path.open("a")
    except OSError as error:
        raise InputError(f"cannot write in {path.parent}: {error.strerror}") from None
    with lock:
        for _ in range(10):
            if _try_lock(lock, fcntl.LOCK_EX):
                break
            time.sleep(0.05)  # whoever asks if we are running holds the lock for an instant
        else:
            raise InputError(refusal)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough: forks share the lock


def is_held(path: Path) -> bool:
    try:
        with path.open() as lock:
            return not _try_lock(lock, fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_running(out: Path) -> bool:
    return is_held(out / RUN_LOCK) or any(folder.running for folder in NodeFolder.all_in(out))


def attackers_are_known(config: Config, out: Path) -> bool:
    """Whether one command started every node, as `run`, `simulate` and `sweep` do.

    Only then are the nodes outside `config.attackers` known to be honest. Nodes that are started
    one by one each have their own settings and code. Such a command leaves its lock file behind.
    """
    return not config.members and (out / RUN_LOCK).exists()


def _try_lock(file: Any, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def occupied(path: Path) -> str:
    return f"{path} already holds a run; choose another --out, or add --resume to continue it"


def still_going(out: Path) -> str:
    return f"the run in {out} is still going"


def make_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}") from None


def new_out() -> Path:
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")


def check_free(config: Config) -> None:
    """Refuses a folder that holds another run, for a command that runs all the nodes."""
    if config.out is None:
        return
    if is_running(config.out):
        raise InputError(still_going(config.out))
    folders = NodeFolder.all_in(config.out)
    # Empty node folders beside our lock are all that a kill at the very start leaves.
    if (config.out / RUN_LOCK).exists():
        folders = [each for each in folders if each.recorded_bytes or each.finished]
    if not config.resume and (folders or (config.out / "config.yaml").exists()):
        raise InputError(occupied(config.out))
    if not config.resume and not (config.out / RUN_LOCK).exists():
        for name in ("inputs.json", "summary.json", "report.html"):
            refuse_to_replace(config.out / name, lambda _: False, "choose another --out")


def prepare(config: Config, ranks: Iterable[int]) -> Path:
    """Makes the run folder, with a folder for each node, so that none can go missing unseen."""
    out = (config.out or new_out()).absolute()
    for rank in ranks:
        make_directory(NodeFolder(out, rank).path)
    extended = extended_run(config, out)
    save_settings(config, out)
    if extended:  # now, so that the progress view starts from the right round
        for folder in NodeFolder.all_in(out):
            folder.keep_records(folder.restart_of(extended))
    return out


def extended_run(config: Config, out: Path) -> Config | None:
    """The stored settings, if these extend them. Refuses a run that cannot be extended."""
    if not config.resume or not config.extends(stored := settings.load(out)):
        return None
    total = stored.total_rounds
    for folder in NodeFolder.all_in(out):
        checkpoints = folder.checkpoints()
        if stored.rounds in checkpoints:
            continue
        if folder.finished and total not in checkpoints:
            raise InputError(f"{folder.path} has no checkpoint of its last round to extend")
        is_short = stored.rounds < config.rounds <= total or config.total_rounds <= total
        if is_short and max(checkpoints, default=0) > stored.rounds:
            raise InputError(
                f"{folder.path} has no checkpoint from before it settled, so those rounds count "
                f"too; to train on, give --rounds above {total}"
            )
    return stored


def save_settings(config: Config, out: Path) -> None:
    """Stores the settings. If they extend the run, its nodes go back to before they settled."""
    if stored := extended_run(config, out):
        for folder in NodeFolder.all_in(out):
            folder.reopen(restart := folder.restart_of(stored))
            folder.drop_checkpoints(after=restart)
    settings.save(config, out)
