"""Tries a set-up once before any node starts, so that a mistake is shown once."""

from collections.abc import Callable

from torch import nn

from peerfl.build import make_backdoor, make_rule
from peerfl.config import Config
from peerfl.data.checksum import DataChecksum
from peerfl.data.files.schema import Schema
from peerfl.defense import capabilities
from peerfl.jobs import Job, make_job
from peerfl.learning import own_code
from peerfl.learning.evaluation import evaluate
from peerfl.learning.learner import Learner
from peerfl.learning.replica import make_replica
from peerfl.learning.triggered import TriggeredModel
from peerfl.node.kinds import node_kind
from peerfl.results.folder import NodeFolder
from peerfl.results.store import NodeStore
from peerfl.results.tensorboard import require_tensorboard
from peerfl.topology import Topology


def preflight(job: Job, make: Callable[[int], nn.Module] | None = None) -> Learner:
    """Loads one node's model and data, and passes one batch through. Builds the data's cache."""
    config, make = job.config, make or job.model
    if config.tensorboard:
        require_tensorboard()
    Topology.of(config)
    own_code.import_all(config)
    capabilities.check(make_rule(config), config)
    backdoor = make_backdoor(config)
    rank = config.rank or 0
    replica = make_replica(config, make(rank), config.device)
    learner = node_kind(config, config.nodes).learner_kind(
        config, rank, replica, job.shards([rank])[0]
    )
    if backdoor:
        backdoor.check(learner)
    if config.anti_backdoor:
        TriggeredModel.of(learner)  # which refuses a model that it cannot search
    learner.dry_run()
    if config.metrics:
        evaluate(learner, 0)
    return learner


def try_once(config: Config) -> Schema | None:
    """For the launcher: on the CPU, and with the checkpoints that a resume will need."""
    preflight(job := make_job(config.replace(device="cpu", backend="gloo")))
    folders = NodeFolder.all_in(config.out) if config.out else []
    DataChecksum(config).check(folders)
    for folder in folders:
        NodeStore(config, folder).latest()
    return job.schema
