"""Raw data, parsed once into flat arrays that all the nodes on a host memory-map.

An entry is a folder with a file for each side and column. Its manifest is written last, so an
interrupted build is never taken for a finished one. Entries are only touched under their
dataset's lock, and their files are unlinked rather than rewritten, so a running node's map
stays valid.
"""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from rich.console import Console
from rich.progress import Progress

from peerfl.config.datasets import DATASETS
from peerfl.data.corpus import SIDES, Chunk, Corpus, Source, Split
from peerfl.errors import InputError

# Raise this whenever the same raw files would be stored differently, tokens included.
FORMAT = 2
MANIFEST = "manifest.json"


def cache_folder() -> Path:
    if chosen := os.environ.get("PEERFL_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "peerfl"


def load(dataset: str, source: Source) -> Corpus:
    """Maps the source's entry, after building it if it is missing, damaged or stale."""
    location = str(source.location.resolve())
    fingerprint = _fingerprint(source)
    folder = cache_folder()
    entry = folder / f"peerfl-{dataset}-{_digest(location)}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"peerfl-{dataset}.lock"):
            if _manifest(entry) != _describe(entry, location, fingerprint):
                _remove_stale(dataset, entry)
                _build(dataset, source, entry)
                (entry / MANIFEST).write_text(json.dumps(_describe(entry, location, fingerprint)))
            return Corpus(*(_map(dataset, entry, side) for side in SIDES))
    except OSError as error:
        raise InputError(
            f"cannot keep a cache in {folder}: {error}; set PEERFL_CACHE to another folder"
        ) from error


def _columns(dataset: str) -> dict[str, np.dtype]:
    spec = DATASETS[dataset]
    return {
        "inputs": np.dtype(("<u2" if spec.is_text else "u1", spec.shape)),
        "targets": np.dtype("<i8"),
        "users": np.dtype("<i4"),
    }


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _fingerprint(source: Source) -> str:
    # Hashing the contents would have every node read gigabytes at every start.
    stats = ((path.name, path.stat()) for path in source.files)
    return _digest([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])


def _describe(entry: Path, location: str, fingerprint: str) -> dict:
    """The manifest that the entry has if it is fresh and whole."""
    sizes = {path.name: path.stat().st_size for path in entry.glob("*.bin")}
    return {"format": FORMAT, "source": location, "fingerprint": fingerprint, "sizes": sizes}


def _manifest(entry: Path) -> dict:
    with suppress(OSError, ValueError):
        return dict(json.loads((entry / MANIFEST).read_text()))
    return {}


def _remove_stale(dataset: str, outdated: Path) -> None:
    """Removes that entry, and the dataset's others that are unfinished or have lost their data."""
    for entry in outdated.parent.glob(f"peerfl-{dataset}-{'[0-9a-f]' * 16}"):
        if entry == outdated or not os.path.exists(_manifest(entry).get("source", "")):
            shutil.rmtree(entry)


def _build(dataset: str, source: Source, entry: Path) -> None:
    entry.mkdir()
    try:
        with closing(_with_progress(dataset, source)) as chunks:
            _write(dataset, chunks, entry)
        for side in SIDES:
            if (entry / f"{side}-targets.bin").stat().st_size == 0:
                raise InputError(f"{source.location} holds no {side} samples")
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _with_progress(dataset: str, source: Source) -> Generator[Chunk, None, None]:
    with Progress(
        console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as progress:
        task = progress.add_task(f"Converting {dataset}", total=1)
        try:
            for chunk in source.read():
                yield chunk
                progress.update(task, completed=chunk.done)
        except OSError as error:  # caught here, or the cache folder would get the blame
            raise InputError(f"cannot read {source.location}: {error}") from error


def _write(dataset: str, chunks: Iterator[Chunk], entry: Path) -> None:
    columns = _columns(dataset)
    user_numbers: dict[str, int] = {}
    with ExitStack() as stack:
        files = {
            (side, column): stack.enter_context((entry / f"{side}-{column}.bin").open("wb"))
            for side in SIDES
            for column in columns
        }
        for chunk in chunks:
            users = [user_numbers.setdefault(name, len(user_numbers)) for name in chunk.users]
            values = {"inputs": chunk.inputs, "targets": chunk.targets, "users": users}
            for column, dtype in columns.items():
                files[chunk.side, column].write(np.asarray(values[column], dtype.base).tobytes())
        # After a power cut, the manifest must not vouch for data that never reached the disk.
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())


def _map(dataset: str, entry: Path, side: str) -> Split:
    def column(name: str, dtype: np.dtype) -> np.ndarray:
        path = entry / f"{side}-{name}.bin"
        if path.stat().st_size == 0:  # an empty file cannot be mapped
            return np.empty(0, dtype)
        # A plain view, because np.memmap runs Python code on every index.
        return np.asarray(np.memmap(path, dtype, mode="r"))

    return Split(**{name: column(name, dtype) for name, dtype in _columns(dataset).items()})
