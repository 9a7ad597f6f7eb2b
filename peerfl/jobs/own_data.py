"""Data from the user's own function."""

from collections.abc import Sequence

from peerfl.data.samples import Shard
from peerfl.jobs.base import Job
from peerfl.jobs.pretrained import PretrainedJob
from peerfl.learning import own_code


class OwnDataJob(Job):
    def shards(self, ranks: Sequence[int]) -> list[Shard]:
        return [own_code.make_shard(self.config, rank) for rank in ranks]


class PretrainedOwnDataJob(PretrainedJob, OwnDataJob):
    """The user's function tokenizes its examples itself."""
