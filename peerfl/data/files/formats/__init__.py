"""The one reader of tables, for `schema`, training and `predict`."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from zlib import error as ZlibError

from peerfl.config.jobs import FILE_KINDS, kind_of
from peerfl.config.reading import Reading
from peerfl.data.files.formats import delimited, lines, parquet, workbook
from peerfl.data.files.table import MAX_ROWS, Source, Table
from peerfl.errors import InputError

# Each takes the names that the job expects, which tell a header from a title above it.
READERS: dict[str, Callable[[Source, Collection[str]], Iterator[Table]]] = {
    ".csv": delimited.read,
    ".tsv": delimited.read,
    ".xlsx": workbook.read,
    ".parquet": parquet.read,
    ".json": lines.read_json,
    ".jsonl": lines.read_jsonl,
    ".txt": lines.read_text,
}


def read_table(path: Path, expected: Collection[str], reading: Reading | None = None) -> Table:
    with within_memory(path):
        return Table.joined(list(read_batches(path, expected, reading or Reading())))


def read_batches(path: Path, expected: Collection[str], reading: Reading) -> Iterator[Table]:
    """The rows in their order, some megabytes at a time. No batch is empty."""
    if not (kind := kind_of(path.name)):
        raise InputError(f"{path} is not a table; expected a {', '.join(FILE_KINDS)} file")
    if reading.columns and kind not in (".csv", ".tsv", ".xlsx"):
        raise InputError(f"{path} names its own columns, so --columns does not apply")
    rows = 0
    try:
        for batch in filter(len, READERS[kind](Source(path, reading), expected)):
            if (rows := rows + len(batch)) > MAX_ROWS:
                raise InputError(f"{path} has more rows than the limit of {MAX_ROWS:,}")
            yield batch
    except (OSError, EOFError, ZlibError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    except UnicodeError:
        raise InputError(
            f"{path} is not {reading.encoding or 'UTF-8'} text; name its encoding, as in "
            "--encoding cp1252 or --encoding utf-16"
        ) from None
    if not rows:
        raise InputError(f"{path} has no rows")


@contextmanager
def within_memory(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(f"{path} does not fit in memory; use fewer rows or columns") from None
