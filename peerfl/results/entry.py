"""Who may write in a run folder. A start that is refused changes nothing in it."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from peerfl.config import Config, settings
from peerfl.errors import InputError
from peerfl.results import privacy
from peerfl.results.folder import (
    RUN_LOCK,
    NodeFolder,
    check_free,
    is_held,
    locked,
    make_directory,
    new_out,
    save_settings,
    still_going,
)
from peerfl.support.files import write_atomically


class Refused(InputError):
    """A node could not start, and is to leave no trace in the run of the others."""


@contextmanager
def _alone_in(out: Path) -> Iterator[None]:
    """Makes looking and then writing one step, for starts that come at the same time."""
    make_directory(out)
    folder = os.open(out, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


@contextmanager
def lock_run(config: Config) -> Iterator[Config]:
    """Holds the folder for a command that runs all the nodes. Yields the config with its `out`."""
    out = (config.out or new_out()).absolute()
    config = config.replace(out=out)
    with ExitStack() as held:
        with _alone_in(out):
            check_free(config)
            held.enter_context(locked(out / RUN_LOCK, still_going(out)))
        yield config


@contextmanager
def enter(config: Config, folder: NodeFolder) -> Iterator[bool]:
    """Holds one node's folder. Yields whether the node is new to a run that others began.

    A resumed node's settings are stored only by `store_resumed_settings`.
    """
    out = folder.path.parent
    with ExitStack() as held:
        with _alone_in(out):
            if is_held(out / RUN_LOCK):
                raise InputError(still_going(out))
            # Others may still be ending the run that we extend, so that is checked once linked.
            begun = not (config.resume and folder.finished) and _joins_others(config, folder)
            guest = begun and not folder.path.exists()
            notes = _notes(folder)
            held.enter_context(folder.claim(config.resume))
            folder.waiting.unlink(missing_ok=True)
            if config.resume and not begun:
                folder.waiting.touch()
                held.callback(_stop_waiting, folder, notes)
            elif not begun:
                save_settings(config, out)
        try:
            yield guest
        except Refused:
            if not (folder.path / privacy.FILE).exists():  # what was spent stays spent
                shutil.rmtree(folder.path)
            raise


def check_resumed_settings(config: Config, folder: NodeFolder) -> None:
    """Refuses what `store_resumed_settings` would, while the folder is still unchanged."""
    if folder.waiting.exists():
        with _alone_in(folder.path.parent):
            _joins_others(config, folder)


def store_resumed_settings(config: Config, folder: NodeFolder) -> None:
    """Stores a resumed node's settings, once a neighbour has shown that they fit."""
    if folder.waiting.exists():
        with _alone_in(folder.path.parent):
            if not _joins_others(config, folder):
                save_settings(config, folder.path.parent)
            folder.waiting.unlink()


def _joins_others(config: Config, folder: NodeFolder) -> bool:
    """Whether others have stored the settings in this folder, which ours must then fit."""
    out = folder.path.parent
    others = [each for each in NodeFolder.all_in(out) if each.rank != folder.rank]
    live = any(each.running and not each.waiting.exists() for each in others)
    if begun := live or (not config.resume and any(each.recorded_bytes for each in others)):
        settings.check_same_run(config, out)
    return begun


def _notes(folder: NodeFolder) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.path.glob("*.json")}


def _stop_waiting(folder: NodeFolder, notes: dict[Path, bytes]) -> None:
    """A finished node whose extension never began is left as it was found."""
    if folder.waiting.exists() and folder.finished:
        for path in _notes(folder).keys() - notes.keys():
            path.unlink()
        for path, content in notes.items():
            write_atomically(path, content)
    folder.waiting.unlink(missing_ok=True)


@contextmanager
def noting_a_stop(folders: Iterable[NodeFolder]) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        for folder in folders:
            folder.mark_stopped()
        raise
