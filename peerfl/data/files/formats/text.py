"""A text file, plain or gzipped, read in blocks of whole lines."""

import gzip
from collections.abc import Iterator
from typing import TextIO

from peerfl.data.files.table import MAX_CELL, Source
from peerfl.errors import InputError

BLOCK = 4 << 20  # characters


def open_text(source: Source, newline: str = "") -> TextIO:
    opener = gzip.open if source.path.suffix.lower() == ".gz" else open
    return opener(source.path, "rt", encoding=source.reading.codec, newline=newline)


def lines_of(source: Source, file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_CELL + 1):
        if len(line) > MAX_CELL:
            raise InputError(
                f"{source.path} has a line beyond the limit of {MAX_CELL:,} characters"
            )
        yield line


def read_block(source: Source, file: TextIO, size: int) -> str:
    return file.read(size) + next(lines_of(source, file), "")
