"""A worker that is one of a node's several processes."""

from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from peerfl.config import Config
from peerfl.errors import PeerflError
from peerfl.jobs import Job
from peerfl.launch.processes import Seat
from peerfl.learning.economy import economised
from peerfl.node.training import TrainingNode
from peerfl.parallel import wrapping
from peerfl.parallel.learner import SiteLearner
from peerfl.parallel.part import Part
from peerfl.parallel.replica import SiteReplica
from peerfl.parallel.site import ARRIVAL, Site

START_SECONDS = 30  # for importing torch


class SiteNode(TrainingNode):
    learner_kind = SiteLearner


def work_in_site(
    job: Job,
    rank: int,
    seat: Seat,
    device: torch.device,
    lead: Callable[[SiteReplica], None],
    on_loss: Callable[[str], object],
) -> None:
    """The first process calls `lead`, and the others work for it until that returns."""
    config = job.config
    _meet(config, seat, device)
    site = Site()
    # Loading may hold the interpreter for long, and would pass for a freeze.
    site.watchdog.timeout = site.watchdog.max_wait = config.max_wait
    site.watchdog.on_loss = on_loss
    try:
        wrap = wrapping.sharded if config.shard else wrapping.replicated
        site.take(part := Part(wrap(economised(config, job.model(rank)), device)))
        part.on_loaded = lambda: setattr(site.watchdog, "timeout", config.timeout)
        site.together(lambda: lead(SiteReplica(site, part, config.personal)))
    except Exception:
        site.close(failed=True)
        if seat.index and (site.watchdog.loss or site.was_told):
            return  # the first process tells of it
        if site.watchdog.loss:
            on_loss(site.watchdog.loss)
            raise PeerflError(site.watchdog.loss) from None
        raise
    site.close()


def _meet(config: Config, seat: Seat, device: torch.device) -> None:
    store, patience = seat.store(config.processes), config.timeout + START_SECONDS
    store.set(f"arrived/{seat.index}", "")
    try:
        store.wait([f"arrived/{i}" for i in range(config.processes)], timedelta(seconds=patience))
    except RuntimeError:
        raise PeerflError(f"not all of this site's processes started in {patience:g} s") from None
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=seat.index,
        world_size=config.processes,
        timeout=ARRIVAL + timedelta(seconds=config.max_wait),
    )
