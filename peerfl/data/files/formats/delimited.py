"""CSV and TSV files. Arrow parses them as text, and what a cell means is decided later.

Arrow takes a block in which each line is one whole row. Any other goes to `csv`, which is strict
about quotes, and tells the row that is at fault.
"""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from peerfl.data.files.formats import layout, text
from peerfl.data.files.table import MAX_CELL, Column, Source, Table
from peerfl.errors import InputError

SEPARATORS = ",;\t|"
CHARACTERS_PER_COLUMN = 4096  # of a block, or a wide table's blocks would have few rows each
SWALLOWED = 12  # separators in lines that look like rows, which no quoted text has by chance


def read(source: Source, expected: Collection[str]) -> Iterator[Table]:
    csv.field_size_limit(MAX_CELL)
    with text.open_text(source) as file:
        head = list(islice(text.lines_of(source, file), 2 * layout.HEAD))
        heads = {separator: _first_rows(head, separator) for separator in SEPARATORS}
        header = layout.find_header(source, heads, expected)
        rows = _reader(lines := iter(head), header.separator)
        list(islice(rows, header.row))
        is_spaced = f"{header.separator} " in head[max(rows.line_num - 1, 0)]
        parser = _Parser(replace(source, separator=header.separator), header, file, is_spaced)
        for batch in layout.data_rows(parser.batches("".join(lines))):
            parser.refuse_short_rows(batch)
            yield batch


def _reader(lines: Iterator[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _first_rows(lines: list[str], separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(islice(_reader(iter(lines), separator), layout.HEAD))
    return rows


class _Parser:
    def __init__(self, source: Source, header: layout.Header, file: TextIO, spaced: bool) -> None:
        self.source, self.names, self.file, self.is_spaced = source, header.names, file, spaced
        self.width, self.separator = len(header.names), source.separator
        self.named = max(place for place, name in enumerate(header.names, 1) if name)
        self.row = header.row  # the number of the last one parsed
        self.short: dict[int, int] = {}  # the cells of rows that lack some, which notes may

    def batches(self, block: str) -> Iterator[Table]:
        size = max(text.BLOCK, CHARACTERS_PER_COLUMN * self.width)
        block += text.read_block(self.source, self.file, size)
        while block:
            first = self.row + 1
            columns = self._regular(block) or self._irregular(block)
            yield Table.of(
                self.source, map(Column, self.names, columns), np.arange(first, self.row + 1)
            )
            block = text.read_block(self.source, self.file, size)

    def _regular(self, block: str) -> list[pa.ChunkedArray] | None:
        quotes = '"' in block and (self.separator == "\t" or f'{self.separator} "' in block)
        # The two differ in small ways, and one row would decide for its whole block.
        if self.is_spaced or quotes or self.source.reading.reads_cells_alone:
            return None
        data, names = block.encode(), list(map(str, range(self.width)))
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=names
                ),
                arrow_csv.ParseOptions(delimiter=self.separator, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        except pa.ArrowInvalid:
            return None
        if '"' in block:  # which may hold several lines together, or be left open in the last
            lines = data.splitlines()
            if len(table) != len(lines) or lines[-1].count(b'"') % 2:
                return None
        self.row += len(table)
        return list(table.columns)

    def _irregular(self, block: str) -> list[pa.ChunkedArray]:
        lines, rows = list(io.StringIO(block, newline="")), []
        # Between tabs a quote is often plain text, so lines that are whole rows are taken as such.
        is_plain = self.separator == "\t" and all(map(self._is_row, filter(str.strip, lines)))
        is_plain &= not self.source.reading.reads_cells_alone
        try:
            for cells in map(self._split, lines) if is_plain else self._records(lines):
                self.row += 1
                rows.append(cells if len(cells) == self.width else self._fitted(cells))
        except csv.Error as error:
            where = f"{self.source.path}, row {self.row + 1}"
            raise InputError(f"{where}: {error}; check its quotes") from None
        columns = ([cell or None for cell in column] for column in zip(*rows, strict=True))
        return [pa.chunked_array([column], pa.string()) for column in columns]

    def _is_row(self, line: str) -> bool:
        return line.count(self.separator) == self.width - 1

    def _split(self, line: str) -> list[str]:
        with suppress(csv.Error):
            return list(next(_reader(iter([line]), self.separator, strict=True)))
        return line.rstrip("\r\n").split(self.separator)

    def _records(self, lines: list[str]) -> Iterator[list[str]]:
        """The last may go on beyond the block."""
        rest = text.lines_of(self.source, self.file)
        reader, done = _reader(chain(lines, rest), self.separator, strict=True), 0
        while done < len(lines):
            cells = next(reader)
            spanned, done = lines[done : reader.line_num], reader.line_num
            is_long = len(spanned) > 1 and len(spanned) * (self.width - 1) >= SWALLOWED
            if is_long and all(map(self._is_row, spanned)):
                raise csv.Error(f"a quote joins {len(spanned):,} lines that look like rows")
            yield cells

    def _fitted(self, cells: list[str]) -> list[str]:
        if "".join(cells[self.width :]).strip():
            raise self._misfit(self.row, len(cells))
        if len(cells) < self.named and "".join(cells).strip():
            self.short[self.row] = len(cells)
        return (cells + [""] * self.width)[: self.width]

    def refuse_short_rows(self, batch: Table) -> None:
        if self.short and (found := np.intersect1d(batch.rows, list(self.short))).size:
            raise self._misfit(found[0], self.short[found[0]])

    def _misfit(self, row: int, cells: int) -> InputError:
        where = f"{self.source.path}, row {row}"
        return InputError(
            f"{where}: {cells} cell{'s' * (cells != 1)}, but the header has {self.named}"
        )
