"""Which subfolders of a folder are classes, and the pictures in each."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from peerfl.config.jobs import FILE_KINDS
from peerfl.data.files.cells import key
from peerfl.errors import InputError
from peerfl.support.pictures import SUFFIXES, files_in, is_picture, visible
from peerfl.support.text import printable

# Such as train, Testing, seg_val and train2017.
SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|eval|dev)(ing)?(set)?(?![a-z])")
FLAT_SPLIT = re.compile(SPLIT.pattern + r"[ _-]?(set|data|images|\d*)")  # but not "freight train"
MOST_NAMES = 8  # in a line


class Layout:
    def __init__(self, path: Path, named: Collection[str] = ()) -> None:
        """`named` are known to be classes, even if they are called train or test."""
        if not os.path.isdir(path):
            raise InputError(
                f"{path} is no folder of pictures, so it cannot go with one"
                if os.path.exists(path)
                else f"there is no folder {path}; a file of rows ends in {', '.join(FILE_KINDS)}"
            )
        self.path, self._loose, self._strays = path, 0, Counter[str]()
        self.pictures: dict[str, list[str]] = {}  # relative paths, by their class's subfolder
        for name in files_in(path):
            subfolder, is_within, _ = name.partition("/")
            if not is_picture(name):
                self._strays[Path(name).suffix.lower() or "no suffix"] += 1
            elif is_within:
                self.pictures.setdefault(subfolder, []).append(name)
            else:
                self._loose += 1
        if not self.pictures:
            raise InputError(
                f"{path} needs a subfolder for each class, with pictures ({', '.join(SUFFIXES)})"
                + "".join(f"; it has {each}" for each in self._left_out())
            )
        self._refuse_splits(set(map(key, named)))
        self._refuse_twins()

    def _refuse_splits(self, named: set[str]) -> None:
        """A lone `train` beside `car` is a class, unless it has subfolders."""
        nested = {n for n, files in self.pictures.items() if any(f.count("/") > 1 for f in files)}
        splits = sorted(
            name
            for name in self.pictures
            if (SPLIT.search if name in nested else FLAT_SPLIT.fullmatch)(key(name))
            and key(name) not in named
        )
        is_nested = not nested.isdisjoint(splits)
        if 2 * len(splits) >= len(self.pictures) and (splits[1:] or is_nested):
            train, *others = sorted(splits, key=lambda name: "train" not in key(name))
            test = f" --test-data {self.path / others[0]}" if others else ""
            raise InputError(
                f"{self.path} is divided into {_listed(splits)}, not into classes; give "
                f"--dataset {self.path / train}{test}, or if these are classes, --classes"
            )

    def _refuse_twins(self) -> None:
        seen: dict[str, str] = {}
        for name in self.pictures:
            if (first := seen.setdefault(key(name), name)) != name:
                raise InputError(
                    f"{self.path} has the subfolders {first!r} and {name!r}, and names that differ "
                    "only in case or spacing are one class; merge them, or rename one"
                )

    def __str__(self) -> str:
        total = _count(sum(map(len, self.pictures.values())), "picture")
        counts = _listed([f"{name} {len(each):,}" for name, each in self.pictures.items()])
        left_out = ", ".join(self._left_out())
        return f"{self.path.name}: {total} ({counts}){f'; left out {left_out}' * bool(left_out)}"

    def _left_out(self) -> Iterator[str]:
        if self._loose:
            yield f"{_count(self._loose, 'picture')} in no subfolder"
        if self._strays:
            kinds = [suffix for suffix, _ in self._strays.most_common()]
            yield f"{_count(self._strays.total(), 'other file')} ({_listed(kinds)})"
        folders = (each.name for each in visible(self.path) if os.path.isdir(each))
        if empty := [name for name in folders if name not in self.pictures]:
            yield f"{_count(len(empty), 'subfolder')} without pictures ({_listed(empty)})"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMES:,} more" if names[MOST_NAMES:] else ""
    return ", ".join(map(printable, names[:MOST_NAMES])) + more
