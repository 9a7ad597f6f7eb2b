"""SIGTERM, as Slurm and Docker send it, and a hang-up mean what Ctrl-C does."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def on_stop(handler: Callable[[int, Any], None]) -> Iterator[None]:
    heeded = list(STOPS) if threading.current_thread() is threading.main_thread() else []
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # by nohup
        heeded = heeded[:2]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, each in before.items():
            signal.signal(number, each)


def interrupt_once(number: int, frame: Any) -> None:
    """Schedulers and torchrun each pass a signal on, and the second must not cut a clean-up."""
    for each in STOPS:
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


def was_interrupted() -> bool:
    """By `interrupt_once`, whose exception Python drops if it falls in a fork hook or finalizer."""
    return signal.getsignal(signal.SIGTERM) == signal.SIG_IGN


def is_interrupt(error: BaseException) -> bool:
    """One that falls in the import of a compiled module comes as the cause of an ImportError."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:  # `raise e from e`
        chain.append(cause)
    return any(isinstance(each, KeyboardInterrupt) for each in chain)


@contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """In a user's script, lets `with` blocks and atexit run. A handler of its own is left alone."""
    in_main = threading.current_thread() is threading.main_thread()
    if ours := in_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        if ours and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
