"""Hands jobs to worker processes. A worker's death fails only its own job.

The standard pools do not fit. After a death, concurrent.futures fails every job and
multiprocessing.Pool waits forever, and a spawned worker runs the caller's script again.
"""

import json
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from peerfl.sweep.worker import kill_tree

Key = TypeVar("Key")


class Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-c", "from peerfl.sweep.worker import serve; serve()"]
        # In its own session, so that Ctrl-C reaches the sweep alone, which then stops it.
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout
        self.stopped = False

    def send(self, job: dict[str, Any]) -> None:
        with suppress(BrokenPipeError):  # `receive` reports the death
            self.requests.write(json.dumps(job).encode() + b"\n")
            self.requests.flush()

    def receive(self) -> str | None:
        if line := self.replies.readline():
            return json.loads(line)
        self.stop()
        status = self.process.returncode
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return f"the worker process died ({how})"

    def stop(self) -> None:
        if self.stopped:
            return
        kill_tree(self.process.pid)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # the orphans of a worker that died
        self.process.communicate()
        self.stopped = True


def work_through(
    jobs: Iterable[tuple[Key, dict[str, Any]]], size: int
) -> Generator[tuple[Key, str | None], None, None]:
    """Yields each job's key and error as it ends. Closing the generator ends every worker."""
    pending, started = iter(jobs), []
    busy = selectors.DefaultSelector()

    def assign(worker: Worker | None) -> None:
        if (job := next(pending, None)) is None:
            return
        if worker is None or worker.stopped:
            started.append(worker := Worker())
        worker.send(job[1])
        busy.register(worker.replies, selectors.EVENT_READ, (worker, job[0]))

    try:
        for _ in range(size):
            assign(None)
        while busy.get_map():
            for ready, _ in busy.select():
                worker, key = ready.data
                busy.unregister(worker.replies)
                yield key, worker.receive()
                assign(worker)
    finally:
        busy.close()
        for worker in started:
            worker.stop()
