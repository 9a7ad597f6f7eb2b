"""What the jobs on the user's files have in common: a schema, and predictions for raw rows."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

from torch import Tensor

from peerfl.config.jobs import FORMS
from peerfl.data.files import description
from peerfl.data.files.fit import Fit
from peerfl.data.files.schema import Schema
from peerfl.data.files.site import SiteFiles
from peerfl.data.files.table import Table
from peerfl.jobs.base import Digest, Job
from peerfl.results.folder import NodeFolder

Predictor = Callable[[Table, Fit], Iterator[Tensor]]  # gives the outputs, some rows at a time


class FileJob(Job):
    @cached_property
    def files(self) -> SiteFiles:
        return SiteFiles(self.config)

    @property
    def schema(self) -> Schema:
        return self.files.schema

    def describe(self, ranks: Sequence[int], in_full: bool = False) -> list[str]:
        files = list(dict.fromkeys(file for rank in ranks for file in self.files.of_node(rank)))
        lines = [description.rows_of(each.path, len(each.rows), each.left_out) for each in files]
        lines += description.columns_of(self.schema)
        if self.config.epsilon and self.config.schema:
            lines.append("The schema is taken to be public, so --epsilon does not protect it.")
        for file in files:
            found = (each for each in file.disagreements if in_full or each.kind != "new")
            most = None if in_full else description.MOST_WARNINGS
            lines += description.warnings_of(file.path, found, most)
        return lines

    def keep_description(self, folder: NodeFolder) -> None:
        if not self.config.epsilon:  # its counts are exact
            description.notes_on(self.schema, self.files.of_node(folder.rank)).keep(folder)

    def digest(self) -> Digest:
        return super().digest()._replace(classes=self.schema.classes, schema=self.schema.digest())

    @staticmethod
    @abstractmethod
    def reads(schema: Schema) -> bool:
        """Whether an export with this schema came from this kind of job."""

    @staticmethod
    @abstractmethod
    def predictor(folder: Path, schema: Schema, own_model: str | None) -> Predictor:
        """The model that was exported to `folder`."""


def exported_kind(schema: Schema) -> type[FileJob]:
    """The kind of job that an exported schema came from."""
    names = (name for form in FORMS for name in (form.job, form.pretrained_job) if name)
    kinds = map(resolve_name, names)
    return next(kind for kind in kinds if issubclass(kind, FileJob) and kind.reads(schema))
