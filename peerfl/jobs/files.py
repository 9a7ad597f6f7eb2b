"""What the jobs on the user's files have in common: a schema, and predictions for raw rows."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from peerfl.data.files.agreement import schema_of
from peerfl.data.files.schema import Schema
from peerfl.data.files.table import Table
from peerfl.jobs.base import Digest, Job

Predictor = Callable[[np.ndarray], Tensor]  # from the numbers of rows to the model's outputs


class FileJob(Job):
    @cached_property
    def schema(self) -> Schema:
        return schema_of(self.config)

    def digest(self) -> Digest:
        return super().digest()._replace(classes=self.schema.classes, schema=self.schema.digest())

    @staticmethod
    @abstractmethod
    def reads(schema: Schema) -> bool:
        """Whether an export with this schema came from this kind of job."""

    @staticmethod
    @abstractmethod
    def predictor(folder: Path, schema: Schema, table: Table, own_model: str | None) -> Predictor:
        """The model that was exported to `folder`, ready to run on the table's rows."""
