"""Excel's .xlsx files, whose numbers and dates keep their types."""

import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from peerfl.data.files.cells import key
from peerfl.data.files.formats import layout
from peerfl.data.files.table import Column, Source, Table
from peerfl.errors import InputError

MAX_UNPACKED = 2 << 30  # bytes
MAX_AREA = 100_000_000  # cells of a sheet, filled or not, since all are held at once
_EXTENT = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"')


def read(source: Source, expected: Collection[str]) -> Iterator[Table]:
    try:
        _check_size(source.path)
        rows = _sheet(source.path, expected)
    except (zipfile.BadZipFile, CalamineError) as error:
        raise InputError(f"{source.path} is not an .xlsx workbook: {error}") from None
    header = layout.find_header(source, {",": _head(rows)}, expected)
    body = zip(header.names, *rows[header.row :], strict=True)
    columns = [Column.of(name, list(map(_value, values))) for name, *values in body]
    numbers = np.arange(header.row, len(rows)) + 1
    yield from layout.data_rows([Table.of(source, columns, numbers)])


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        is_large = sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED
        for name in archive.namelist():
            with archive.open(name) as part:
                if extent := _EXTENT.search(part.read(4096)):
                    width = sum(26**i * (c - 64) for i, c in enumerate(extent[1][::-1]))
                    is_large |= width * int(extent[2]) > MAX_AREA
    if is_large:
        raise InputError(
            f"{path} is beyond the limit of {MAX_AREA:,} cells in a sheet, or of "
            f"{MAX_UNPACKED >> 30} GiB unpacked; save its data as .csv"
        )


def _sheet(path: Path, expected: Collection[str]) -> list[list[Any]]:
    """The rows of the only visible sheet that has the most expected names."""
    wanted, sheets = set(map(key, expected)), {}
    with CalamineWorkbook.from_path(path) as workbook:
        for each in workbook.sheets_metadata:
            if each.visible == SheetVisibleEnum.Visible:
                sheet = workbook.get_sheet_by_name(each.name, load_merged_cells=False)
                sheets[each.name] = sheet.to_python(skip_empty_area=False)

    def rank(name: str) -> tuple[int, bool]:
        head = _head(sheets[name])
        matches = max((len(wanted.intersection(map(key, row))) for row in head), default=0)
        return matches, sum(sum(map(bool, row)) > 1 for row in head) > 1

    ranks = {name: rank(name) for name in sheets if sheets[name]}
    best = [name for name in ranks if ranks[name] == max(ranks.values())]
    if len(best) > 1 and (ranks[best[0]][0] or not wanted):
        raise InputError(
            f"{path} has a table in each of the sheets {', '.join(map(repr, best))}; "
            "save the one that you mean by itself, or hide the others"
        )
    return sheets[best[0]] if best else []


def _head(rows: list[list[Any]]) -> list[list[str]]:
    return [
        ["" if cell == "" else str(_value(cell)) for cell in row] for row in rows[: layout.HEAD]
    ]


def _value(cell: Any) -> Any:
    """A workbook holds every number as a float, and an empty cell as empty text."""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    return None if cell == "" else cell
