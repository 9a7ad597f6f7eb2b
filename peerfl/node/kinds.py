"""Which class a node that trains by itself has."""

from peerfl.config import Config
from peerfl.node.training import TrainingNode
from peerfl.support.extras import require


def node_kind(config: Config, rank: int) -> type[TrainingNode]:
    """A simulated attacker trains as it likes, so its rows are not protected."""
    if not config.epsilon or rank in config.attackers:
        return TrainingNode
    require("--epsilon", "privacy", "opacus")
    from peerfl.node.private import PrivateNode

    return PrivateNode
