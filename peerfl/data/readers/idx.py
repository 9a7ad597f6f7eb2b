"""IDX files, gzipped or not: MNIST, Fashion-MNIST and EMNIST."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from peerfl.config.datasets import DATASETS, EMNIST_FOLDERS
from peerfl.data.corpus import SIDES, Chunk, Source
from peerfl.errors import InputError

UNSIGNED_BYTE = 0x08
BLOCK = 10_000  # items read at a time
FILE_NAME = re.compile(
    r"(?:emnist-(?P<variant>\w+)-)?(?P<side>train|test|t10k)-(?P<kind>images|labels)"
    r"[-.]idx[13]-ubyte(?:\.gz)?"
)
TORCHVISION_FOLDERS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}

Files = dict[tuple[str, str], Path]  # by side and kind


def find(dataset: str, data_dir: Path) -> Source | None:
    family, _, split = dataset.partition("-")
    usual = (".", "raw", "gzip", f"{TORCHVISION_FOLDERS.get(dataset)}/raw")
    for place in EMNIST_FOLDERS if family == "emnist" else usual:
        variants = _list_variants(dataset, data_dir / place)
        if family == "emnist" and split:
            variants = {name: files for name, files in variants.items() if name == split}
        if variants:
            files = _choose(variants, data_dir / place)
            return Source(data_dir / place, list(files.values()), partial(_read, dataset, files))
    return None


def _list_variants(dataset: str, folder: Path) -> dict[str, Files]:
    """The files of each of EMNIST's splits. The other datasets have one, with no name."""
    variants: dict[str, Files] = {}
    for path in sorted(folder.glob("*")):  # a plain file sorts before its gzipped twin, and wins
        name = FILE_NAME.fullmatch(path.name)
        if name and path.is_file() and bool(name["variant"]) == dataset.startswith("emnist"):
            side = "train" if name["side"] == "train" else "test"
            variants.setdefault(name["variant"], {}).setdefault((side, name["kind"]), path)
    return variants


def _choose(variants: dict[str, Files], folder: Path) -> Files:
    if len(variants) > 1 and "byclass" not in variants:
        raise InputError(
            f"{folder} holds several EMNIST splits ({', '.join(variants)}); "
            f"name one, as in --dataset emnist-{next(iter(variants))}"
        )
    files = variants.get("byclass") or next(iter(variants.values()))
    for side in SIDES:
        for kind in ("images", "labels"):
            if (side, kind) not in files:
                present = ", ".join(path.name for path in files.values())
                raise InputError(f"{folder} has no IDX file of {side} {kind}, only {present}")
    return files


def _read(dataset: str, files: Files) -> Iterator[Chunk]:
    classes, first = DATASETS[dataset].classes, int(dataset == "emnist-letters")  # a is 1 there
    labels = {side: read_array(files[side, "labels"], ()) for side in SIDES}
    total, done = sum(map(len, labels.values())), 0
    for side, targets in labels.items():
        images_path, labels_path = files[side, "images"], files[side, "labels"]
        if len(wrong := np.flatnonzero((targets < first) | (targets >= first + classes))):
            raise InputError(
                f"{labels_path}: item {wrong[0]} has the label {targets[wrong[0]]}, "
                f"and {dataset} has {first} to {first + classes - 1}"
            )
        targets = targets - first
        count = 0
        for images in _blocks(images_path, (28, 28)):
            if dataset.startswith("emnist"):
                images = images.transpose(0, 2, 1)
            done += len(images)
            yield Chunk(side, images[:, None], targets[count:][: len(images)], (), done / total)
            count += len(images)
        if count != len(targets):
            raise InputError(
                f"{images_path} has {count} images, but {labels_path} has {len(targets)} labels"
            )


def read_array(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    return np.concatenate(list(_blocks(path, item_shape)))


def _blocks(path: Path, item_shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    header = struct.Struct(f">HBBI{len(item_shape)}I")
    item_size = math.prod(item_shape)
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            zero, dtype, axes, count, *shape = header.unpack(file.read(header.size))
            if (zero, dtype, axes, *shape) != (0, UNSIGNED_BYTE, 1 + len(item_shape), *item_shape):
                what = "28×28 images" if item_shape else "labels"
                raise InputError(f"{path} is not an IDX file of {what}")
            if count == 0:
                raise InputError(f"{path} holds no samples")
            for start in range(0, count, BLOCK):
                size = min(BLOCK, count - start) * item_size
                if len(block := file.read(size)) < size:
                    raise EOFError(f"its header promises {count} items")
                yield np.frombuffer(block, np.uint8).reshape(-1, *item_shape)
            if file.read(1):  # reading to the end is also what makes gzip verify its checksum
                raise InputError(f"{path} holds more than the {count} items that its header says")
    except (EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error
