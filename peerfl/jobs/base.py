"""What every kind of job provides."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from torch import nn

from peerfl.config import Config
from peerfl.config.datasets import DATASETS
from peerfl.config.jobs import SCHEMA_FILE
from peerfl.data.files.schema import Schema
from peerfl.data.samples import Shard
from peerfl.jobs.weights import WEIGHTS, read_weights
from peerfl.learning import models, own_code
from peerfl.learning.seeding import seeded
from peerfl.results.folder import NodeFolder
from peerfl.support.plugins import is_reference


class Digest(NamedTuple):
    """What the handshake compares of a job, besides the settings and the weights."""

    classes: Sequence[str]
    schema: object = None
    tokenizer: object = None
    revision: str | None = None  # of a pretrained model


class Job(ABC):
    """A model and its data. Making one reads nothing."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def for_its_data(self) -> "Job":
        """This job, unless its data turns out to call for another kind."""
        return self

    @abstractmethod
    def shards(self, ranks: Sequence[int]) -> list[Shard]:
        """(train, test) for each of `ranks`."""

    @property
    def schema(self) -> Schema | None:
        """How the sites turn a file's rows into tensors, if the job reads files."""
        return None

    def keep_schema(self, out: Path) -> None:
        """Stores the copy that the run's nodes, a resume and an export all read."""
        if self.schema:
            self.schema.save(out / SCHEMA_FILE)

    def describe(self, ranks: Sequence[int], in_full: bool = False) -> list[str]:
        """Lines that say what was understood of these nodes' data."""
        return []

    def keep_description(self, folder: NodeFolder) -> None:  # noqa: B027
        """Stores what was understood of one node's data, for the report."""

    def model(self, rank: int) -> nn.Module:
        """A new model with this node's initial weights."""
        config = self.config
        own_code.import_all(config)
        with seeded(config, "init", rank if config.init == "independent" else 0):
            is_own = is_reference(config.model_name) and not config.pretrained
            return own_code.make_model(config.model_name) if is_own else self.named_model()

    def named_model(self) -> nn.Module:
        """The model that `--model` names, unless that is the user's code."""
        name = self.config.model_name
        # On the user's data, a built-in model has the shape that it has on its own dataset.
        home = {"lstm": "sent140", "celeba": "celeba"}.get(name, "demo")
        return models.build(name, DATASETS.get(self.config.dataset, DATASETS[home]))

    def digest(self) -> Digest:
        return Digest(self.config.class_names)

    def reopened(self, run: Path) -> Self:
        """The job of the stored `run`, after checking what its export needs from outside it."""
        return self

    def export(self, node: NodeFolder, folder: Path, merge: bool) -> str:
        """Writes the node's final model into `folder`, and returns the model's name."""
        read_weights(node.model)  # which refuses a damaged file
        shutil.copyfile(node.model, folder / WEIGHTS)
        self.keep_schema(folder)
        return Path(self.config.model_name).name  # a user's path means nothing elsewhere
