"""A process that does one run after another, so that torch is imported once.

Each line of its input is a job, and it answers each with a line: the error, or null. When its
input ends, for whatever reason the sweep has gone, it ends with all that it started.
"""

import json
import logging
import os
import queue
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import peerfl
from peerfl.config import settings
from peerfl.errors import PeerflError
from peerfl.support.redaction import without_cells


def kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def serve() -> None:
    # The user's code may read and print, so the pipes move out of its way.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    logging.basicConfig(format="%(message)s")
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in requests:
            jobs.put(line)
        kill_tree(os.getpid())

    threading.Thread(target=listen, daemon=True).start()
    while True:
        job = json.loads(jobs.get())
        if (error := _attempt(**job)) and job["options"].get("epsilon"):
            error = "see its log.txt; under --epsilon the results hold no error's text"
        print(json.dumps(error), file=replies, flush=True)


def _attempt(mode: str, options: dict[str, Any]) -> str | None:
    log = Path(options["out"], "log.txt")
    try:
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        if mode == "run":
            return _launch(options, log)
        peerfl.simulate(**options)
        return None
    except PeerflError as error:
        message = without_cells(str(error))
        print(message, file=sys.stderr)
        return message
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"
    finally:
        sys.stdout.flush()


def _launch(options: dict[str, Any], log: Path) -> str | None:
    flags = [flag for key, value in options.items() for flag in _flags(key, value)]
    command = [sys.executable, "-m", "peerfl", "run", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, errors="replace") as run:
        for line in run.stderr or ():
            print(without_cells(line), end="", file=sys.stderr, flush=True)
    if (status := run.returncode) == 0:
        return None
    _, found, message = log.read_text(errors="replace").rpartition("Error: ")
    return message.strip() if found else f"peerfl run ended with status {status}"


def _flags(key: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [settings.flag(key if value else f"no_{key}")]
    values = value if isinstance(value, list | tuple) else [value]
    return [f"{settings.flag(key)}={each}" for each in values if each is not None]
