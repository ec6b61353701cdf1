"""Reader for Excel workbooks. A worksheet is exported to TSV and parsed by the delimited text reader."""

from __future__ import annotations

import csv
import datetime
import io
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from hierloss.data.options import format_items, format_suggestion
from hierloss.data.table.delimited import MAX_TITLE_ROWS, Format, SchemaHints, Sheet, read_delimited
from hierloss.errors import InputError

_MAX_CELLS = 50_000_000


def read_workbook(
    path: Path, content: bytes, sheet_name: str, file_format: Format, hints: SchemaHints
) -> Sheet:
    """Read the worksheet ``sheet_name``, or by default the one with the most expected columns."""
    import openpyxl  # The import takes 0.1 s, and other formats do not need it.

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # openpyxl warns about styles and extensions that it cannot save.
            workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            for worksheet in workbook.worksheets:
                worksheet.reset_dimensions()  # Some programs store incorrect dimensions.
            rows = _read_rows(path, _select_worksheet(path, workbook.worksheets, sheet_name, hints))
    except InputError:
        raise
    except Exception as error:  # Corrupt XML raises many exception types.
        raise InputError(
            f"{path} cannot be read as an Excel workbook: {error}. Save it as CSV, or name an archive .zip."
        ) from None
    columns = [
        _format_column([row[index] if index < len(row) else None for row in rows])
        for index in range(max(map(len, rows), default=0))
    ]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="\t").writerows(zip(*columns, strict=True))
    export_format = replace(file_format, separator="\t", encoding="utf-8")
    return read_delimited(path, buffer.getvalue().encode(), export_format, hints)


def _select_worksheet(path: Path, worksheets: list[Any], sheet_name: str, hints: SchemaHints) -> Any:
    if sheet_name:
        worksheets_by_title = {worksheet.title: worksheet for worksheet in worksheets}
        if sheet_name not in worksheets_by_title:
            raise InputError(
                f"{path.parent} has no sheet {sheet_name!r}. "
                f"{format_suggestion(sheet_name, worksheets_by_title)}"
            )
        return worksheets_by_title[sheet_name]

    def score_worksheet(worksheet: Any) -> tuple[bool, int]:
        head = worksheet.iter_rows(max_row=MAX_TITLE_ROWS, values_only=True)
        rows = [{str(cell).strip().casefold() for cell in row if cell is not None} for row in head]
        has_visible_content = worksheet.sheet_state == "visible" and any(rows)
        return has_visible_content, max((len(row & hints.expected_columns) for row in rows), default=0)

    scores = {worksheet: score_worksheet(worksheet) for worksheet in worksheets}
    candidates = [worksheet for worksheet in worksheets if scores[worksheet] == max(scores.values())]
    if len(candidates) > 1 and scores[candidates[0]][0]:
        raise InputError(
            f"{path} could mean any of the sheets "
            f"{format_items(worksheet.title for worksheet in candidates)}. "
            f"Name one as {path / candidates[0].title}, or list several."
        )
    return candidates[0]


def _read_rows(path: Path, worksheet: Any) -> list[list[object]]:
    """Return the cell values of ``worksheet``, without trailing empty cells and rows."""
    rows = []
    width = 0
    for row_number, row in enumerate(map(list, worksheet.iter_rows(values_only=True)), 1):
        while row and row[-1] is None:
            row.pop()
        rows.append(row)
        width = max(width, len(row))
        if row and row_number * width > _MAX_CELLS:
            raise InputError(
                f"{path}, row {row_number}: a sheet may span at most {_MAX_CELLS:,} cells. "
                "Delete cells outside the table, or save it as CSV."
            )
    while rows and not rows[-1]:
        rows.pop()
    return rows


def _format_column(column: list[object]) -> list[str]:
    """Format the values of ``column`` as unambiguous text."""
    # Timestamps computed by a formula are off by milliseconds, which can change their date.
    half_second = datetime.timedelta(seconds=0.5)
    rounded = {
        cell: (cell + half_second).replace(microsecond=0)
        for cell in column
        if type(cell) is datetime.datetime
    }
    if len(set(rounded.values())) == len(rounded):
        is_daily = not any(time.hour or time.minute or time.second for time in rounded.values())
        replacements: dict[object, object] = {
            cell: time.date() if is_daily else time for cell, time in rounded.items()
        }
        column = [replacements.get(cell, cell) for cell in column]
    return [_format_cell(cell) for cell in column]


def _format_cell(cell: object) -> str:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):  # Write 1.234 as 1.2340, so that the point cannot be a thousands separator.
        return re.sub(r"^-?[1-9]\d{0,2}\.\d{3}$", r"\g<0>0", str(cell))
    return "" if cell is None else " ".join(str(cell).splitlines())
