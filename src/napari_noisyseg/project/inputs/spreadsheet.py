"""Reading the cells of a workbook or a CSV file as the text that a spreadsheet displays."""

__lazy_modules__ = ["openpyxl", "openpyxl.utils"]

import codecs
import csv
import io
import re
import unicodedata
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from openpyxl import load_workbook
from openpyxl.utils import range_boundaries

from napari_noisyseg.errors import NoisysegError

type _Table = list[list[str]]

MAX_ROWS, MAX_COLUMNS, MAX_MEGABYTES, MAX_RANGE_CELLS = 50_000, 200, 25, 100_000
_RANGE_ELEMENT = re.compile(rb"""<(?:\w+:)?(?:mergeCell|hyperlink)\s[^<>]*?\bref=["']([^"'<>]+)""")


class DecimalCell(str):
    """A cell stored as a non-integer number, which has lost any trailing zeros that were typed."""


def read_tables(path: Path) -> list[tuple[str, _Table]]:
    """Return (title, table) for each visible worksheet in `path`, or for each possible delimiter of a text file.

    Raises:
        NoisysegError: If the file is unreadable, or exceeds one of this module's `MAX_` limits.
    """
    try:
        _check_limit(path, path.stat().st_size / 1e6, MAX_MEGABYTES, "MB")
        return _read_worksheets(path) if path.suffix.lower() in (".xlsx", ".xlsm") else _read_text_tables(path)
    except OSError as error:
        raise NoisysegError(f"{path} cannot be read: {error.strerror or error}.") from error
    except (ValueError, KeyError, SyntaxError, csv.Error, BadZipFile) as error:
        raise NoisysegError(f'{path} cannot be read: {error}. Save it as .xlsx or "CSV UTF-8".') from error


def _check_limit(path: Path, amount: float, limit: int, unit: str) -> None:
    if amount > limit:
        raise NoisysegError(
            f"{path.name} has more than {limit:,} {unit}, the limit for a sample sheet. "
            "Copy only the table of images into a new file."
        )


def _read_text_tables(path: Path) -> list[tuple[str, _Table]]:
    content = path.read_bytes()
    is_utf_16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Excel's "Unicode Text".
    # Excel exports a formatted row as bare delimiters.
    text, tables = content.decode("utf-16" if is_utf_16 else "utf-8-sig").rstrip(",;\t\r\n "), []
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows = list(islice(reader, MAX_ROWS + 1))
        _check_limit(path, len(rows), MAX_ROWS, "rows")
        _check_limit(path, max((len(row) for row in rows if any(row[MAX_COLUMNS:])), default=0), MAX_COLUMNS, "columns")
        tables.append(("", [[cell and normalise_text(cell) for cell in row[:MAX_COLUMNS]] for row in rows]))
    return tables


def _check_workbook_size(path: Path, file: IO[bytes]) -> None:
    """Raise before openpyxl expands `file`: it creates an object for each cell of a merged or linked range."""
    with ZipFile(file) as archive:
        members = [member for member in archive.infolist() if "/media/" not in member.filename]
        _check_limit(path, sum(member.file_size for member in members) / 1e6, MAX_MEGABYTES, "MB when unzipped")
        references = [reference for member in members for reference in _RANGE_ELEMENT.findall(archive.read(member))]
    # A whole row or column has None for two of its bounds.
    bounds = [range_boundaries(reference.decode()) for reference in references]
    areas = [MAX_RANGE_CELLS + 1 if None in b else (abs(b[2] - b[0]) + 1) * (abs(b[3] - b[1]) + 1) for b in bounds]
    _check_limit(path, sum(areas), MAX_RANGE_CELLS, "merged or linked cells")


def _read_worksheets(path: Path) -> list[tuple[str, _Table]]:
    with path.open("rb") as file:
        _check_workbook_size(path, file)
        workbook = load_workbook(file, data_only=True)
    tables: list[tuple[str, _Table]] = []
    total_height = 0
    for sheet in (sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"):
        # openpyxl's public iterators create every cell up to the last formatted one.
        cells = {position: text for position, cell in sheet._cells.items() if (text := _format_cell(cell))}
        for merged in sheet.merged_cells.ranges:
            if text := cells.get((merged.min_row, merged.min_col), ""):
                cells |= {(row, merged.min_col): text for row in range(merged.min_row, merged.max_row + 1)}
        height, width = (max((position[axis] for position in cells), default=0) for axis in (0, 1))
        total_height += height
        _check_limit(path, total_height, MAX_ROWS, f'rows (row {height:,} of "{sheet.title}" has a value)')
        _check_limit(path, width, MAX_COLUMNS, "columns")
        table = [[""] * width for _ in range(height)]
        for (row, column), text in cells.items():
            table[row - 1][column - 1] = text
        tables.append((sheet.title, table))
    return tables


def _format_cell(cell: Any) -> str:
    """Return `cell` as Excel displays it: 7.0 is "7", or "007" under the number format `000`."""
    value = cell.value
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if type(value) in (int, float) and (decimals := re.fullmatch(r"0\.(0+)", cell.number_format)):
        return f"{value:.{len(decimals[1])}f}"
    if type(value) is float and value != int(value):
        return DecimalCell(value)
    if type(value) in (int, float) and value == int(value):
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return "" if value is None else normalise_text(str(value))


def normalise_text(text: str) -> str:
    """Return `text` with whitespace collapsed, and in NFC because macOS decomposes accents in file names."""
    return " ".join(unicodedata.normalize("NFC", text).split())
