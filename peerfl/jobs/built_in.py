"""A built-in dataset, with a built-in model or the user's own."""

from collections.abc import Sequence

from peerfl.data.samples import Shard
from peerfl.data.shards import load_shards
from peerfl.jobs.base import Job


class BuiltInJob(Job):
    def shards(self, ranks: Sequence[int]) -> list[Shard]:
        config = self.config
        return load_shards(
            config.dataset,
            config.data_dir,
            partition=config.partition,
            nodes=config.nodes,
            ranks=ranks,
            seed=config.seed,
            max_samples=config.max_samples,
        )
