"""FEMNIST, CelebA and Sent140 as LEAF writes them: JSON shards under train/ and test/."""

import json
import reprlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from peerfl.config.datasets import DATASETS
from peerfl.data.corpus import SIDES, Chunk, Source
from peerfl.data.tokens import tokenise
from peerfl.errors import InputError

TEXT_FIELD = 4  # of [id, date, query, user, text, split]

# Turns one user's `x` into stored inputs, or raises ValueError with the reason.
Decoder = Callable[[Any], np.ndarray]


def find(dataset: str, data_dir: Path) -> Source | None:
    for root in (data_dir, data_dir / "data"):
        shards = [
            (side, path) for side in SIDES for path in sorted(root.glob(f"{side}/[!.]*.json"))
        ]
        if shards:
            return _source(dataset, root, shards)
    return None


def _source(dataset: str, root: Path, shards: list[tuple[str, Path]]) -> Source:
    if missing := set(SIDES) - {side for side, _ in shards}:
        raise InputError(
            f"{root} has {shards[0][0]}/*.json but no {missing.pop()}/*.json; "
            "both are needed, and LEAF's preprocess.sh writes them when given -t sample or -t user"
        )
    files = [path for _, path in shards]
    decode: Decoder = _characters if dataset == "femnist" else _tweets
    if dataset == "celeba":
        folder = root / "raw" / "img_align_celeba"
        if not folder.is_dir():
            raise InputError(
                f"{folder} is missing; LEAF's JSON only names the images, so unpack "
                "img_align_celeba.zip from https://mmlab.ie.cuhk.edu.hk/projects/CelebA.html there"
            )
        images = {path.name: path for path in sorted(folder.iterdir())}
        files += images.values()
        decode = partial(_faces, folder, images)
    return Source(root, files, partial(_read, dataset, shards, decode))


def _read(dataset: str, shards: list[tuple[str, Path]], decode: Decoder) -> Iterator[Chunk]:
    for finished, (side, path) in enumerate(shards):
        users = _parse(dataset, path)
        for position, (user, record) in enumerate(users.items(), start=1):
            try:
                targets = _targets(record, DATASETS[dataset].classes)
                if len(targets) == 0:
                    continue
                inputs = decode(record["x"])
            except ValueError as error:
                raise InputError(f"{path}, user {user}: {error}") from error
            done = (finished + position / len(users)) / len(shards)
            yield Chunk(side, inputs, targets, [user] * len(targets), done)
        del users  # or two shards would be in memory while the next is parsed


def _parse(dataset: str, path: Path) -> dict[str, Any]:
    hook = _pack_pixels if dataset == "femnist" else None
    try:
        shard = json.loads(path.read_text(encoding="utf-8-sig"), object_hook=hook)
    except ValueError as error:
        raise InputError(f"{path} is truncated or is not JSON: {error}") from error
    match shard:
        case {"user_data": dict(users)}:
            return users
    raise InputError(f"{path} is not a LEAF file: it has no user_data")


def _pack_pixels(record: dict[str, Any]) -> dict[str, Any]:
    """Runs as each writer is parsed, since Python's floats take eight times the memory."""
    # What does not convert is refused later, where the writer's name is known.
    with suppress(KeyError, TypeError, ValueError, OverflowError), np.errstate(over="ignore"):
        record["x"] = np.array(record["x"], np.float32, ndmin=1)
    return record


def _targets(record: Any, classes: int) -> np.ndarray:
    match record:
        case {"x": list() | np.ndarray() as x, "y": list(y)}:
            if len(x) != len(y):
                raise ValueError(f"there are {len(x)} inputs but {len(y)} labels")
            for label in y:
                if label not in range(classes):  # CelebA's 0.0 and 1.0 are in the range too
                    raise ValueError(f"the label {label!r} is not one of 0 to {classes - 1}")
            return np.array(y, np.int64)
    raise ValueError("expected the lists x and y")


def _characters(x: Any) -> np.ndarray:
    shape = DATASETS["femnist"].shape
    if not (isinstance(x, np.ndarray) and x.shape[1:] == (784,) and x.min() >= 0 and x.max() <= 1):
        raise ValueError("a FEMNIST image must be 784 numbers from 0 to 1")
    # LEAF's paper is white, and a white trigger on it would change nothing.
    return np.rint(255 * (1 - x)).astype(np.uint8).reshape(-1, *shape)


def _tweets(x: list[Any]) -> np.ndarray:
    for tweet in x:
        text = tweet[TEXT_FIELD] if isinstance(tweet, list) and len(tweet) > TEXT_FIELD else None
        if not isinstance(text, str):
            raise ValueError(f"expected [id, date, query, user, text], not {reprlib.repr(tweet)}")
    return tokenise([tweet[TEXT_FIELD] for tweet in x])


def _faces(folder: Path, images: dict[str, Path], x: list[Any]) -> np.ndarray:
    # A name is looked up and never joined to the folder, so it cannot lead out of it.
    for name in x:
        if not isinstance(name, str) or name not in images:
            raise ValueError(f"the image {reprlib.repr(name)} is not in {folder}")
    return np.stack([_face(images[name]) for name in x])


def _face(path: Path) -> np.ndarray:
    _, height, width = DATASETS["celeba"].shape
    try:
        with Image.open(path) as image:
            resized = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error
    return np.asarray(resized).transpose(2, 0, 1)
