"""A folder's pictures as numbered rows with a class each, and as samples that are read lazily."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from peerfl.data import units
from peerfl.data.files.cells import key
from peerfl.data.images.decoding import in_workers, read_picture, refusal
from peerfl.data.images.layout import Layout
from peerfl.errors import InputError, unknown

MOST_FAULTS = 10  # pictures that one error names


class PictureFolder:
    def __init__(self, layout: Layout, classes: Sequence[str]) -> None:
        self.path, self._names = layout.path, list[str]()
        numbers, labels = {key(name): i for i, name in enumerate(classes)}, list[int]()
        for name, pictures in layout.pictures.items():
            if key(name) not in numbers:
                raise InputError(
                    f"{self.path}: {unknown('class', name, classes)} "
                    "(--classes lists those of all sites and of --test-data)"
                )
            self._names += pictures
            labels += [numbers[key(name)]] * len(pictures)
        self.rows, self.classes = np.arange(len(labels)), np.array(labels, np.int64)
        self._checked = np.zeros(len(labels), bool)

    def paths(self, rows: np.ndarray) -> Iterator[Path]:
        return (self.path / self._names[row] for row in rows)

    def check(self, rows: np.ndarray) -> None:
        """Decodes each picture once, since a header does not show that a file was cut short."""
        unchecked = self.paths(np.sort(rows[~self._checked[rows]]))
        if faults := list(filter(None, in_workers(_fault, unchecked))):
            more = f"\nand {len(faults) - MOST_FAULTS:,} more" if faults[MOST_FAULTS:] else ""
            raise InputError("\n".join(faults[:MOST_FAULTS]) + more)
        self._checked[rows] = True

    @cached_property
    def units(self) -> np.ndarray:
        """For `--epsilon`: keys that follow from a picture's bytes and class, not from its name."""
        contents = units.hashed(in_workers(_digest, self.paths(self.rows)))
        return units.each_its_own(units.mixed(contents, self.classes))


def _fault(path: Path) -> str | None:
    try:
        read_picture(path, draft=True)
    except InputError as error:
        return str(error)
    return None


def _digest(path: Path) -> bytes:
    try:
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise refusal(path, f"cannot be read ({error.strerror})") from None
    return b""  # which `check` refuses


class PictureSamples:
    """Some rows of a folder. Only a batch of them is ever in memory."""

    target_scaling = None
    units: np.ndarray | None = None  # under --epsilon, each sample's key

    def __init__(self, folder: PictureFolder, rows: np.ndarray, processor: Any) -> None:
        self._folder, self._rows, self._processor = folder, rows, processor
        self.targets = folder.classes[rows]

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, indices: np.ndarray) -> tuple[dict[str, Tensor], Tensor]:
        paths = self._folder.paths(self._rows[indices])
        return model_inputs(self._processor, paths), torch.from_numpy(self.targets[indices])


def model_inputs(processor: Any, paths: Iterable[Path]) -> dict[str, Tensor]:
    """Each picture is processed by itself, so that a worker holds only one at its full size."""
    rows = list(in_workers(lambda path: processor(read_picture(path), return_tensors="pt"), paths))
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
