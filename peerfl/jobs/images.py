"""A folder of pictures, with a pretrained model and its image processor."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from peerfl.data.files.description import columns_of
from peerfl.data.files.schema import Schema
from peerfl.data.images.site import SiteFolders
from peerfl.data.samples import Shard
from peerfl.jobs.base import Digest
from peerfl.jobs.pretrained import PretrainedJob
from peerfl.learning.vision import load_image_classifier, load_processor, processor_digest


class ImageJob(PretrainedJob):
    @cached_property
    def folders(self) -> SiteFolders:
        return SiteFolders(self.config)

    @property
    def schema(self) -> Schema:
        return self.folders.schema

    def named_model(self) -> nn.Module:
        classes, lora = self.schema.classes, self.config.lora
        return load_image_classifier(self.base, classes, lora, self._trained())

    def shards(self, ranks: Sequence[int]) -> list[Shard]:
        return self.folders.shards(ranks, load_processor(self.base))

    def describe(self, ranks: Sequence[int], in_full: bool = False) -> list[str]:
        base = f"Base model: {self.config.model}"
        return [*self.folders.describe(ranks), *columns_of(self.schema), base]

    def digest(self) -> Digest:
        classes, processor = self.schema.classes, processor_digest(self.base)
        return super().digest()._replace(classes=classes, tokenizer=processor)

    def export_preprocessing(self, model: Any, folder: Path) -> None:
        self.keep_schema(folder)
        load_processor(self.base).save_pretrained(folder)
