"""A job's files, each read once: for the schema if there is none yet, and then as numbers."""

from functools import cached_property
from pathlib import Path

import pyarrow as pa

from peerfl.config import Config
from peerfl.config.jobs import for_rank
from peerfl.data.files.agreement import REGRESSION, schema_of
from peerfl.data.files.cells import key
from peerfl.data.files.checks import check_not_nested
from peerfl.data.files.encoding import EncodedFile
from peerfl.data.files.formats import read_table, within_memory
from peerfl.data.files.formats.lines import TEXT
from peerfl.data.files.inference import infer
from peerfl.data.files.schema import Schema
from peerfl.data.files.table import Table


class SiteFiles:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._tables: dict[Path, Table] = {}  # read for the schema, and not yet encoded
        self._encoded: dict[Path, EncodedFile] = {}

    @cached_property
    def schema(self) -> Schema:
        return schema_of(self.config, self._infer)

    def _infer(self) -> Schema:
        config = self.config
        text = (config.text or TEXT) if config.pretrained else None
        if config.target is None:
            return Schema(text=text)
        ranks = range(config.nodes) if config.rank is None else [config.rank]
        paths = list(dict.fromkeys(for_rank(config.dataset, rank) for rank in ranks))
        # Under torchrun, a host may hold only its own nodes' files.
        present = [path for path in paths if path.is_file()] or paths
        tables = (self._read(path, [config.target]) for path in present)
        regress = config.loss in REGRESSION
        with within_memory(present[0]):
            first, classes = next(tables), config.class_names
            return infer(
                first, config.target, text, classes=classes, regress=regress, others=tables
            )

    def _read(self, path: Path, expected: list[str]) -> Table:
        if path not in self._tables:
            self._tables[path] = read_table(path, expected, self.config)
        return self._tables[path]

    def encoded(self, path: Path) -> EncodedFile:
        if path not in self._encoded:
            schema = self.schema
            table = self._read(
                path, [*([schema.target.name] if schema.target else []), *schema.inputs]
            )
            if not self._encoded:
                self._check_ignored(table)
            if schema.text and not self.config.resume:  # a run that has started may finish
                check_not_nested(table, schema.text)
            with within_memory(path):
                self._encoded[path] = EncodedFile(table, schema, self.config.privacy_unit)
            del self._tables[path], table
            pa.default_memory_pool().release_unused()
        return self._encoded[path]

    def _check_ignored(self, table: Table) -> None:
        """A misspelt name would leave the column in, if the schema has the model read it."""
        described = {key(column.name) for column in self.schema.columns}
        for name in self.config.ignore:
            if key(name) not in described:
                table.column(name)

    def of_node(self, rank: int) -> list[EncodedFile]:
        """Its training file, then any file of test rows."""
        names = filter(None, (self.config.dataset, self.config.test_data))
        return [self.encoded(for_rank(str(name), rank)) for name in names]
