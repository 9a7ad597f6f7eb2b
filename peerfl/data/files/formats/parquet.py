"""Parquet files, whose values keep their types."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from peerfl.data.files.table import Column, Source, Table
from peerfl.errors import InputError

BATCH = 65536  # rows


def read(source: Source, expected: Collection[str]) -> Iterator[Table]:
    from pyarrow.parquet import ParquetFile

    done = 0
    try:
        with source.path.open("rb") as file:
            for batch in ParquetFile(file, pre_buffer=False).iter_batches(BATCH, use_threads=False):
                plain = (each.cast(_plain(each.type), safe=False) for each in batch.columns)
                columns = map(Column, batch.column_names, (pa.chunked_array([c]) for c in plain))
                yield Table.of(source, columns, done + 1 + np.arange(len(batch)))
                done += len(batch)
    except pa.ArrowMemoryError:
        raise
    except pa.ArrowException as error:
        raise InputError(f"{source.path} is not a Parquet file: {error}") from None


def _plain(kind: pa.DataType) -> pa.DataType:
    """The nearest type that both Arrow's functions and Python's values cover."""
    types = pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.storage_type)
    if types.is_dictionary(kind):
        return _plain(kind.value_type)
    if types.is_timestamp(kind):
        return pa.timestamp("us")
    if types.is_time(kind):
        return pa.time64("us")
    if types.is_duration(kind):
        return pa.int64()
    if types.is_floating(kind):
        return pa.float64()
    if types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    if types.is_binary_view(kind):
        return pa.binary()
    if types.is_map(kind):
        return pa.map_(_plain(kind.key_type), _plain(kind.item_type))
    if types.is_list(kind) or types.is_large_list(kind):
        return pa.large_list(_plain(kind.value_type))
    if types.is_struct(kind):
        return pa.struct([(field.name, _plain(field.type)) for field in kind])
    return pa.string() if kind in (pa.null(), pa.large_string(), pa.string_view()) else kind
