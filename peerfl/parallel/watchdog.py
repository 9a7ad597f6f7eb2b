"""Ends this process when another of its site has died, frozen or fallen behind for good.

Nothing else could: a process that waits in one of torch's collectives cannot be interrupted.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

log = logging.getLogger("peerfl")
BEAT_SECONDS = 0.2
GRACE_SECONDS = 2.0  # in which a process may raise an error of its own, which says more
RUNNING, CLOSED, FAILED = range(3)


class Watchdog:
    def __init__(self, group: Any, position: Callable[[], int]) -> None:
        """`position` counts the steps that all the processes take together."""
        self.timeout, self.max_wait = 30.0, 600.0
        self.loss: str | None = None  # what became of another process
        self.on_loss: Callable[[str], object] = log.error
        self._group, self._position, self._state = group, position, RUNNING
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="peerfl-watchdog", daemon=True)
        self._thread.start()

    def close(self, failed: bool) -> None:
        if not self._closing.is_set():
            self._state = FAILED if failed else CLOSED
            self._closing.set()
            self._thread.join()

    def _watch(self) -> None:
        if cause := self._await_loss():
            self.loss = f"one of this site's processes {cause}, which ends them all"
            if not self._closing.wait(GRACE_SECONDS):
                self.on_loss(self.loss)
                os._exit(1)

    def _await_loss(self) -> str | None:
        apart, since = None, time.monotonic()
        while True:
            self._closing.wait(BEAT_SECONDS)
            ours, position = self._state, self._position()
            try:
                state, ahead, behind = self._greatest([ours, position, -position])
            except RuntimeError:
                return "died or froze"
            if state != RUNNING:
                return "failed" if state == FAILED and ours == RUNNING else None
            if ahead == -behind or apart != (ahead, behind):
                apart, since = (ahead, behind), time.monotonic()
            elif time.monotonic() - since > self.max_wait:
                return f"kept the others waiting for {self.max_wait:g} s (--max-wait)"

    def _greatest(self, numbers: list[int]) -> list[int]:
        options, values = dist.AllreduceOptions(), torch.tensor(numbers, device="cpu")
        options.reduceOp, options.timeout = dist.ReduceOp.MAX, timedelta(seconds=self.timeout)  # type: ignore[assignment]
        self._group.allreduce([values], options).wait()
        return values.tolist()
