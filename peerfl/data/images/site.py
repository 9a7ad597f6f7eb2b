"""A job's folders, each listed once: their classes, and each node's pictures."""

import os
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from peerfl.config import Config
from peerfl.config.jobs import SCHEMA_FILE, for_rank, kept_schema
from peerfl.data.files.cells import key
from peerfl.data.files.kinds import in_order
from peerfl.data.files.schema import Classes, Schema
from peerfl.data.files.shards import split_files
from peerfl.data.images.folder import PictureFolder, PictureSamples
from peerfl.data.images.layout import Layout
from peerfl.data.samples import Shard
from peerfl.errors import InputError
from peerfl.support.files import refuse_to_replace
from peerfl.support.text import printable


class SiteFolders:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.layout = cache(lambda path: Layout(path, config.class_names))
        self._folder = cache(lambda path: PictureFolder(self.layout(path), self.schema.classes))

    @cached_property
    def schema(self) -> Schema:
        """A run that has started keeps its classes, so its export needs no folder."""
        config = self.config
        if kept := kept_schema(config):
            schema = Schema.load(kept)
            if config.classes and [*map(key, config.class_names)] != [*map(key, schema.classes)]:
                stated = ",".join(schema.classes)
                raise InputError(f"--classes is {config.classes}, but {kept} has {stated}")
            return schema
        classes = config.class_names or self._classes_found()
        if len(set(map(key, classes))) < len(classes):
            raise InputError(f"--classes {config.classes} names a class twice, in some letter case")
        schema = Schema(target=Classes(name="class", classes=classes), images=True)
        if config.out:
            refuse_to_replace(config.out / SCHEMA_FILE, schema.is_in, "choose another --out")
        return schema

    def _classes_found(self) -> tuple[str, ...]:
        """Each in the spelling of the first folder that has it."""
        names: dict[str, str] = {}
        for path in (paths := self._here(self.config.dataset)):
            for name in self.layout(path).pictures:
                if name.encode(errors="replace").decode() != name:
                    raise InputError(f"{path}: the name {printable(name)} is not UTF-8; rename it")
                names.setdefault(key(name), name)
        if len(names) < 2:
            raise InputError(
                f"{paths[0]} has only the class {names.popitem()[1]!r}; give the folder that holds "
                "a subfolder for each class, or all sites' classes with --classes"
            )
        return in_order(names.values())

    def _here(self, name: str | Path) -> list[Path]:
        """Under torchrun, a host may hold only its own nodes' folders."""
        config = self.config
        ranks = range(config.nodes) if config.rank is None else [config.rank]
        paths = list(dict.fromkeys(for_rank(name, rank) for rank in ranks))
        return list(filter(os.path.isdir, paths)) or paths

    @property
    def _names(self) -> list[str]:
        return [str(each) for each in (self.config.dataset, self.config.test_data) if each]

    def shards(self, ranks: Sequence[int], processor: Any) -> list[Shard]:
        """A new run checks all the pictures here at once. Later, a node checks only its own."""
        if not kept_schema(self.config):
            for path in (path for name in self._names for path in self._here(name)):
                self._folder(path).check(self._folder(path).rows)

        def samples(folder: PictureFolder, rows: np.ndarray) -> PictureSamples:
            if not len(rows):
                raise InputError(f"{folder.path} has too few pictures to train and test every node")
            folder.check(rows)
            chosen = PictureSamples(folder, rows, processor)
            chosen.units = folder.units[rows] if self.config.epsilon else None
            return chosen

        return split_files(self.config, ranks, self._folder, samples)

    def describe(self, ranks: Sequence[int]) -> Iterator[str]:
        paths = (for_rank(name, rank) for name in self._names for rank in ranks)
        return (str(self.layout(path)) for path in dict.fromkeys(paths))
