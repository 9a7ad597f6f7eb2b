"""Tries a set-up once before any node starts, so that a mistake is shown once."""

from collections.abc import Callable

from torch import nn

from peerfl.config import Config
from peerfl.data.checksum import DataChecksum
from peerfl.defense import needs
from peerfl.learning import own_code
from peerfl.learning.evaluation import evaluate
from peerfl.learning.learner import Learner
from peerfl.learning.perturbed import PerturbedModel
from peerfl.learning.sources import make_flat, make_model, make_shards
from peerfl.node.member import make_backdoor, make_rule
from peerfl.results.folder import NodeFolder
from peerfl.results.store import NodeStore
from peerfl.results.tensorboard import require_tensorboard
from peerfl.topology import Topology


def preflight(config: Config, make: Callable[[Config, int], nn.Module] = make_model) -> Learner:
    """Loads one node's model and data, and passes one batch through. Builds the data's cache."""
    if config.tensorboard:
        require_tensorboard()
    Topology.of(config)
    own_code.import_all(config)
    needs.check(make_rule(config), config)
    backdoor = make_backdoor(config)
    rank = config.rank or 0
    flat = make_flat(config, make(config, rank), config.device)
    learner = Learner(config, rank, flat, make_shards(config, [rank])[0])
    if backdoor:
        backdoor.check(learner)
    if config.anti_backdoor:
        PerturbedModel.of(learner)  # which refuses a model that it cannot search
    learner.rehearse()
    if config.metrics:
        evaluate(learner, 0)
    return learner


def try_once(config: Config) -> None:
    """For the launcher: on the CPU, and with the checkpoints that a resume will need."""
    preflight(config.replace(device="cpu", backend="gloo"))
    folders = NodeFolder.all_in(config.out) if config.out else []
    DataChecksum(config).check(folders)
    for folder in folders:
        NodeStore(config, folder).latest()
