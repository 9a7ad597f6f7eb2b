"""The small, torch-free process that torchrun starts. It runs the node as a child.

torchrun ends all its workers when one fails, so a node's death must not be a worker's.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from peerfl.config import Config
from peerfl.errors import InputError, PeerflError, Revoked, describe_bug
from peerfl.launch import joining, processes
from peerfl.launch.control import Launch
from peerfl.launch.processes import Seat
from peerfl.launch.stalls import Stall
from peerfl.network.addresses import Endpoint
from peerfl.results.alone import is_under_way
from peerfl.results.entry import Refused, enter
from peerfl.results.failures import read_failure, record_failure
from peerfl.results.folder import NodeFolder
from peerfl.results.privacy import WITHHELD
from peerfl.support import heartbeat, signals
from peerfl.support.files import write_atomically

log = logging.getLogger("peerfl")
_FORK = multiprocessing.get_context("fork")  # the child inherits the listening socket
POLL_SECONDS = 0.2
BUSY_SECONDS = 0.015  # of CPU time in a poll: more than the one tick that idle threads may show
GOODBYE_SECONDS = 5
_STOPPED, _REVOKED = 130, 131  # a member's exit statuses, which only its supervisor sees
Hook = Callable[[NodeFolder], None]


def supervise(config: Config, under_torchrun: bool, on_stop: Hook, on_poll: Hook) -> NodeFolder:
    """Runs one node until it has finished or is lost."""
    with signals.on_stop(signals.interrupt_once), ExitStack() as held:
        endpoint = joining.join(config, partial(in_a_child, joining.ask_torchrun))
        config = settle_defaults(config).replace(out=(config.out or endpoint.out).absolute())
        folder = NodeFolder(config.out or endpoint.out, endpoint.rank)
        launch = Launch.current()  # which has made the folder ready, and speaks for all its nodes
        guest = held.enter_context(folder.claim(config.resume) if launch else enter(config, folder))
        try:
            on_poll(folder)
            bad_setup = _run_with_restarts(config, endpoint, folder, on_poll)
            processes.dismiss(config, in_a_child)
        except KeyboardInterrupt:
            if launch:  # which knows whether the user stopped us, or torchrun did
                raise
            if is_under_way(folder):
                return folder  # the run is whole, and only --compare-alone is cut short
            if not config.members:
                folder.mark_stopped()
            elif not folder.finished:
                folder.left.touch()
            on_stop(folder)
            raise
        # Under torchrun, a failure here would end the nodes that still run.
        if bad_setup and guest and not under_torchrun:
            raise Refused(read_failure(folder).message)
        if folder.waiting.exists() and folder.finished:
            message, status = read_failure(folder)
            kind = InputError if status == InputError.exit_status else PeerflError
            raise kind(f"{message}\nThe finished run in {config.out} is as it was.")
    return folder


def _run_with_restarts(
    config: Config, endpoint: Endpoint, folder: NodeFolder, on_poll: Hook
) -> bool:
    """Whether the node's set-up was refused before its first round."""
    for restarts_left in reversed(range(config.restarts + 1)):
        with processes.seated(config, endpoint, in_a_child) as seat:
            status = _run_child(config, endpoint, folder, seat, on_poll)
        done = folder.finished and not (folder.error.exists() or folder.waiting.exists())
        if status == 0 or done:
            break
        if not folder.error.exists():
            record_failure(folder, PeerflError(f"the process {describe_end(status)}"))
            log.warning(f"node {endpoint.rank} {describe_end(status)}")
        if status == InputError.exit_status and not folder.recorded_bytes:
            return True
        if status in (None, _REVOKED) or not restarts_left:
            break
        cause = read_failure(folder).message  # of which no other trace stays
        log.warning(f"node {endpoint.rank}: restarting from its last checkpoint, after: {cause}")
        folder.error.unlink(missing_ok=True)
        config = config.replace(resume=True)
    return False


def describe_end(status: int | None) -> str:
    if status is None:
        return "was stuck, and was ended"
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def in_a_child(function: Callable[..., Any], *arguments: object) -> Any:
    """So that the memory which the function takes is given back."""
    try:
        with ProcessPoolExecutor(1, _FORK) as pool:
            return pool.submit(function, *arguments).result()
    except BrokenProcessPool:
        raise PeerflError("the process that sets up the run was killed; is memory short?") from None


def settle_defaults(config: Config) -> Config:
    """With those that depend on the user's model. A fault in it is left for the node to report."""
    with suppress(PeerflError):
        return in_a_child(_with_model_defaults, config) if config.awaits_model_defaults else config
    return config


def _with_model_defaults(config: Config) -> Config:
    from peerfl.node.defaults import with_model_defaults

    return with_model_defaults(config)


def _run_child(
    config: Config, endpoint: Endpoint, folder: NodeFolder, seat: Seat, on_poll: Hook
) -> int | None:
    """The child's exit status, or None if it had to be given up."""
    heartbeat.share()
    child = _FORK.Process(target=_child, args=(config, endpoint, folder, seat))
    child.start()
    try:
        write_atomically(folder.pid, f"{child.pid}\n")
        return _watch(child, config, folder, on_poll)
    except KeyboardInterrupt:
        if config.members:  # so that it says goodbye, and nobody waits for it
            child.terminate()
            child.join(config.timeout + GOODBYE_SECONDS)
        raise
    finally:
        child.kill()
        child.join()
        folder.pid.unlink(missing_ok=True)
        folder.frozen.unlink(missing_ok=True)


def _watch(child: BaseProcess, config: Config, folder: NodeFolder, on_poll: Hook) -> int | None:
    """A stuck node may yet go on, so it is given up only when nobody is left to wait for it."""
    launch, stall, used = Launch.current(), Stall(config), 0.0
    while True:
        child.join(POLL_SECONDS)
        status = child.exitcode
        on_poll(folder)
        if signals.was_interrupted() or (status == _STOPPED and config.members):
            raise KeyboardInterrupt
        if status is not None:
            return status
        if launch and launch.abandoned:
            raise KeyboardInterrupt
        everyone = NodeFolder.all_in(folder.path.parent)
        others = [each for each in everyone if each.rank != folder.rank]

        halted, before, used = is_halted(child.pid), used, _cpu_seconds(child.pid)
        # Time is counted in polls, which stand still if we are frozen too.
        stall.tick(POLL_SECONDS, heartbeat.count(), halted, busy=used - before > BUSY_SECONDS)
        stuck = stall.is_stuck(alone=not others)
        if halted or stuck:
            folder.frozen.touch()
        else:
            folder.frozen.unlink(missing_ok=True)
        if stuck and not any(each.running and not each.frozen.exists() for each in others):
            return None


def _cpu_seconds(pid: int | None) -> float:
    with suppress(psutil.NoSuchProcess):
        return sum(psutil.Process(pid).cpu_times()[:2])
    return 0.0


def is_halted(pid: int | None) -> bool:
    halted = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() in halted
    return False


def _child(config: Config, endpoint: Endpoint, folder: NodeFolder, seat: Seat) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor decides
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signals.interrupt_once if config.members else signal.SIG_DFL)
    leave = partial(folder.pid.unlink, missing_ok=True)
    threading.Thread(target=processes.die_with_parent, args=(leave,), daemon=True).start()
    status = 0
    try:
        from peerfl.launch.worker import work

        work(config, endpoint, folder, seat)
    except BaseException as error:
        if config.members and signals.is_interrupt(error):
            os._exit(_STOPPED)
        failure = error if isinstance(error, PeerflError) else PeerflError(describe_bug())
        if config.epsilon:  # its text may quote a row, and the folder may be sent on
            log.error(f"node {folder.rank}: {failure}")
            failure = type(failure)(WITHHELD)
        record_failure(folder, failure)
        status = _REVOKED if isinstance(error, Revoked) else failure.exit_status
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # after a failure, link threads may still be inside gloo
