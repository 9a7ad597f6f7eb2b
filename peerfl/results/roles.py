"""What a run folder can tell of who is honest."""

from pathlib import Path

from peerfl.config import Config
from peerfl.results.folder import RUN_LOCK


def attackers_are_known(config: Config, out: Path) -> bool:
    """Whether one command started every node, as `run`, `simulate` and `sweep` do.

    Only then are the nodes outside `config.attackers` known to be honest. Nodes that are started
    one by one each have their own settings and code. Such a command leaves its lock file behind.
    """
    return not config.members and (out / RUN_LOCK).exists()
