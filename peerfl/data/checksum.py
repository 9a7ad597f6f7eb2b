"""Ties a node's run to the samples under --data-dir, wherever that folder lies by now."""

import hashlib
import json
from collections.abc import Sequence

from peerfl.config import Config
from peerfl.config.datasets import DATASETS
from peerfl.config.migrations import FORMAT
from peerfl.data.sources import load_corpus
from peerfl.errors import InputError
from peerfl.results.folder import NodeFolder
from peerfl.support.files import read_text, write_atomically

FILE = "data.json"


class DataChecksum:
    """Of the samples as they were read, so that a stray file beside them changes nothing."""

    def __init__(self, config: Config) -> None:
        self._config, self._content = config, ""
        if config.data_dir and config.dataset in DATASETS and not config.epsilon:
            corpus, digest = load_corpus(config.dataset, config.data_dir), hashlib.sha256()
            for split in (corpus.train, corpus.test):
                for column in (split.inputs, split.targets, split.users):
                    digest.update(column.data)
            self._content = json.dumps({"format": FORMAT, "sha256": digest.hexdigest()}) + "\n"

    def check(self, folders: Sequence[NodeFolder]) -> None:
        for folder in folders if self._config.resume else ():
            if (path := folder.path / FILE).exists() and read_text(path) != self._content:
                raise InputError(
                    f"the samples under --data-dir {self._config.data_dir} are not those with "
                    f"which {folder.path} began; restore them, or start a new run"
                )

    def note(self, folders: Sequence[NodeFolder]) -> None:
        for folder in folders if self._content else ():
            write_atomically(folder.path / FILE, self._content)
