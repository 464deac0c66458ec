"""results.xlsx: every table, and a sheet to paste into Prism."""

__lazy_modules__ = ["openpyxl", "openpyxl.cell", "openpyxl.styles", "openpyxl.utils", "openpyxl.writer.excel"]

from collections.abc import Iterable, Sequence
from datetime import datetime
from io import BytesIO
from itertools import zip_longest
from math import isfinite
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter
from openpyxl.writer.excel import ExcelWriter

from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.classes import ClassSchema
from napari_noisyseg.measurements.columns import get_compared_columns
from napari_noisyseg.measurements.groups import GroupKey, group_rows
from napari_noisyseg.report.paragraph import sanitise_xml_text
from napari_noisyseg.report.tables import StudyTables

_FIXED_DATE = datetime(1980, 1, 1)  # The current date would change the file on every run, and add to the run's history.


def write_workbook(path: Path, tables: StudyTables, schema: ClassSchema) -> None:
    """Write `tables` to `path`, one sheet each, with a Prism sheet of the compared columns of `schema`."""
    workbook = Workbook(write_only=True)
    workbook.properties.created = workbook.properties.modified = _FIXED_DATE
    for name, rows in tables.get_nonempty_tables().items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        _add_sheet(workbook, name, [columns], ([row.get(column) for column in columns] for row in rows))
    if tables.groups:
        prism_rows = list(zip_longest(*_build_prism_columns(tables, schema)))
        _add_sheet(workbook, "Prism", prism_rows[:2], prism_rows[2:])
    ExcelWriter(workbook, ZipFile(buffer := BytesIO(), "w")).save()
    with write_atomically(path) as temporary_path, ZipFile(buffer) as dated, ZipFile(temporary_path, "w") as undated:
        for name in dated.namelist():
            undated.writestr(ZipInfo(name), dated.read(name), ZIP_DEFLATED)


def _build_prism_columns(tables: StudyTables, schema: ClassSchema) -> list[list[Any]]:
    """Return a Prism Column table (a column per group, a row per subject) for each region and measure, side by side.

    A subject keeps its row across its group's timepoints, as a paired test in Prism requires.
    """
    headings = {column.name: column.heading for column in get_compared_columns(schema)}
    subjects = group_rows(tables.subjects, "region", "group")
    compared_rows = [row for row in tables.groups if row["measure"] in headings]
    columns: list[list[Any]] = []
    for (region, measure), rows in group_rows(compared_rows, "region", "measure").items():
        columns.append([])  # A blank column separates the tables.
        for index, row in enumerate(rows):
            key, group_subjects = GroupKey.from_row(row), subjects[region, row["group"]]
            values = dict.fromkeys(subject["subject"] for subject in group_subjects)
            values |= {item["subject"]: item[measure] for item in group_subjects if GroupKey.from_row(item) == key}
            columns.append([None if index else f"{headings[measure]} ({region})", key.label, *values.values()])
    return columns[1:]


def _add_sheet(workbook: Any, name: str, header_rows: Sequence[Sequence[Any]], rows: Iterable[Sequence[Any]]) -> None:
    sheet = workbook.create_sheet(name)
    sheet.freeze_panes = f"A{len(header_rows) + 1}"
    for number, heading in enumerate(header_rows[-1], 1):
        sheet.column_dimensions[get_column_letter(number)].width = min(max(len(heading or "") + 3, 14), 40)

    def create_cell(value: Any, *, is_bold: bool = False) -> Any:
        if not isinstance(value, str):
            return value if value is not None and isfinite(value) else None
        cell = WriteOnlyCell(sheet, sanitise_xml_text(value))
        cell.data_type = "s"  # Otherwise text that begins with = would be a formula.
        if is_bold:
            cell.font = Font(bold=True)
        return cell

    for row in header_rows:
        sheet.append([create_cell(value, is_bold=True) for value in row])
    for row in rows:
        sheet.append([None if value == "" else create_cell(value) for value in row])
