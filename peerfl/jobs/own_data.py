"""Data from the user's own function."""

from collections.abc import Sequence

from peerfl.config import Config
from peerfl.data.samples import Shard
from peerfl.jobs.base import Job
from peerfl.jobs.pretrained import PretrainedJob
from peerfl.learning import own_code
from peerfl.support.plugins import is_reference


class OwnDataJob(Job):
    @staticmethod
    def accepts(config: Config) -> bool:
        return is_reference(config.dataset)

    def shards(self, ranks: Sequence[int]) -> list[Shard]:
        return [own_code.make_shard(self.config, rank) for rank in ranks]


class PretrainedOwnDataJob(PretrainedJob, OwnDataJob):
    """The user's function tokenizes its examples itself."""

    @staticmethod
    def accepts(config: Config) -> bool:
        return bool(config.pretrained) and OwnDataJob.accepts(config)
